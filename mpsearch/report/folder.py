"""A run's folder: owning it, and setting aside what an earlier, different run left in it."""

import itertools
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import optuna
from filelock import FileLock, Timeout

from mpsearch.errors import InputError
from mpsearch.files import OWN, digest, write_whole
from mpsearch.report.summary import SUMMARY, read_summary
from mpsearch.search.study import LOCAL_NAME, Study, sqlite_url

STUDY, PLAN, PREPARED, TABLE = "study.db", "plan.yaml", "prepared.onnx", "calibration.npz"
EXPORTS = (
    *(SUMMARY, "best.onnx", "best.engine", PLAN, "experiment.yaml", PREPARED, TABLE),
    *("trials.csv", "report.html", "calibration.cache", "timing.cache", "trtexec.sh"),
)
LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", ".gitignore", ".ipynb_checkpoints")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def scratch(self) -> Path:
        return self.path / OWN / "scratch"

    def keep_edited_plan(self) -> None:
        """Users edit plan.yaml in place, and the next export must not lose that."""
        plan, written = self.path / PLAN, self.path / OWN / PLAN
        if plan.is_file() and not (written.is_file() and written.read_bytes() == plan.read_bytes()):
            write_whole(self.path / f"plan.edited-{digest(plan.read_bytes())[:8]}.yaml", plan.read_bytes())

    def publish(self, files: Mapping[str, bytes | str]) -> None:
        """All is written before anything is replaced. The summary goes first and comes last, so that a folder with a
        summary always holds the files that it describes."""
        staged = self.scratch / "export"
        for name, content in files.items():
            write_whole(staged / name, content)
        self.keep_edited_plan()
        for name in EXPORTS:
            if name not in files or name in (SUMMARY, PLAN):
                (self.path / name).unlink(missing_ok=True)
        write_whole(self.path / OWN / PLAN, files[PLAN])
        for name in sorted(files, key=lambda name: name == SUMMARY):
            (staged / name).replace(self.path / name)

    def make_room(self, identity: Mapping[str, str], *, restore: bool) -> Path | None:
        """Moves a run that measured something else into previous/, and returns where. With `restore`, a study of
        this identity that is already there comes back."""
        current, moved = self.path / STUDY, None
        if current.is_file():
            with closing(Study(sqlite_url(current))) as study:
                old = study.identity
            if old != identity:
                stem = digest(old)[:12]
                names = (self.path / "previous" / f"{stem}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
                moved = next(
                    folder for folder in names if not (folder / STUDY).exists() and not (folder / SUMMARY).exists()
                )
                moved.mkdir(parents=True, exist_ok=True)
                for name in (*EXPORTS, STUDY):
                    if (self.path / name).exists():
                        (self.path / name).replace(moved / name)
        earlier = sorted(self.path.glob(f"previous/{digest(identity)[:12]}*/{STUDY}"))
        if restore and earlier and not current.exists():
            earlier[-1].replace(current)
        return moved

    def local_study(self, identity: Mapping[str, str], loss_name: str) -> Study:
        if not (self.path / STUDY).exists():  # made aside, so that a kill never leaves half a database
            with closing(Study(sqlite_url(self.scratch / STUDY))) as fresh:
                fresh.adopt(identity, loss_name)
            (self.scratch / STUDY).replace(self.path / STUDY)
        return Study(sqlite_url(self.path / STUDY))

    def copy_study(self, study: Study) -> None:
        """A shared study's trials, so that the folder is whole without the server."""
        with closing(Study(sqlite_url(self.scratch / STUDY), "empty")) as copy:
            optuna.copy_study(
                from_study_name=study.name,
                from_storage=study.storage,
                to_storage=copy.storage,
                to_study_name=LOCAL_NAME,
            )
            optuna.load_study(study_name=LOCAL_NAME, storage=copy.storage).set_user_attr(
                "identity", study.identity_of_copy
            )
            optuna.delete_study(study_name="empty", storage=copy.storage)
        (self.scratch / STUDY).replace(self.path / STUDY)


@contextmanager
def claim(path: Path) -> Iterator[RunFolder]:
    if any(place.is_file() for place in (path, *path.parents)):
        raise InputError(f"The output {path} is a file, or inside one. Name a folder.")
    found = sorted(entry.name for entry in path.iterdir() if entry.name not in LITTER) if path.is_dir() else []
    if found and OWN not in found and not _has_our_summary(path):
        raise InputError(
            f"The output folder {path} holds files that are not from mpsearch, such as {found[0]}. "
            "Name an empty or new one."
        )
    if (path / SUMMARY).is_file():
        read_summary(path)  # refuses a newer format before anything is touched
    (path / OWN).mkdir(parents=True, exist_ok=True)
    lock, folder = FileLock(path / OWN / "lock", blocking=False), RunFolder(path)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another mpsearch is working in {path}. Wait for it, or name another output folder."
        ) from None
    try:
        shutil.rmtree(folder.scratch, ignore_errors=True)
        folder.scratch.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder.scratch, ignore_errors=True)
        if [entry.name for entry in path.iterdir() if entry.name not in LITTER] == [OWN]:
            shutil.rmtree(path / OWN)  # nothing came of it, so the folder is not ours
        lock.release()


def _has_our_summary(path: Path) -> bool:
    """Hidden folders get lost when a run is copied."""
    return (path / SUMMARY).is_file() and b'"mpsearch_version"' in (path / SUMMARY).read_bytes()[:200]
