"""A run's folder. Only what mpsearch wrote there, and nobody has changed, is ever replaced or deleted."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from mpsearch import files as names
from mpsearch.errors import InputError
from mpsearch.files import OWN, PLAN, REPORT, STUDY, SUMMARY, as_bytes, checksum, digest, write_whole
from mpsearch.progress import QUIET, Progress
from mpsearch.report.summary import Summary, read_summary

ALWAYS_WRITTEN = (SUMMARY, names.MODEL, PLAN, names.PREPARED, names.TABLE, REPORT, names.TRIALS, STUDY, names.LOG)
EDITABLE = (PLAN, names.EXPERIMENT, REPORT, names.SCRIPT, names.TIMINGS)  # the result stands if one of these changes
LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", ".gitignore", ".ipynb_checkpoints")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    inputs: Collection[Path] = ()  # what the command reads, which may lie in here
    progress: Progress = QUIET

    @property
    def scratch(self) -> Path:
        return self.path / OWN / "scratch"

    @property
    def summary(self) -> Summary | None:
        return read_summary(self.path) if (self.path / SUMMARY).is_file() else None

    def is_input(self, name: str) -> bool:
        return (self.path / name).exists() and any(p.exists() and p.samefile(self.path / name) for p in self.inputs)

    def _written(self) -> dict[str, list[str]]:
        """The checksums that each of our files may have. The summary's survive a copy that drops hidden folders."""
        ledger = self.path / OWN / "written.json"
        known = json.loads(ledger.read_bytes()) if ledger.is_file() else {}
        checksums = summary.checksums if (summary := self.summary) else {}
        return {name: [value] for name, value in checksums.items()} | known

    def _listed(self) -> list[str]:
        return summary.files if (summary := self.summary) else []

    def _note(self, written: Mapping[str, list[str]]) -> None:
        write_whole(self.path / OWN / "written.json", json.dumps(written))

    def is_intact(self) -> bool:
        """Whether all that the summary lists is there, and what its verdict rests on is as it was written."""
        written = self._written()
        if SUMMARY in written and checksum(self.path / SUMMARY) not in written[SUMMARY]:
            return False
        return all(
            (self.path / name).is_file() if name in EDITABLE else checksum(self.path / name) in written.get(name, ())
            for name in self._listed()
        )

    def keep(self, name: str, why: str) -> None:
        """Gives a file another name, out of the way."""
        file = self.path / name
        kept = file.with_stem(f"{file.stem}.{why}-{(checksum(file) or digest(file.lstat().st_ino))[:8]}")
        file.replace(kept)
        self.progress.say(f"The {why} {name} is kept as {kept}")

    def publish(self, files: Mapping[str, bytes | str]) -> None:
        """All is written before anything is replaced. A new summary replaces the whole result: the old one goes first
        and the new one comes last, so that a folder with a summary always holds the files that it describes."""
        staged, written = self.scratch / "export", self._written()
        for name, content in files.items():
            if self.is_input(name):
                raise _overwrites(self.path, name)
            write_whole(staged / name, content)
        new = {name: [digest(as_bytes(content))] for name, content in files.items()}
        old = written if SUMMARY in files else {}
        self._note(written | {name: [*written.get(name, ()), *new[name]] for name in new})
        for name in sorted({*old, *files}, key=lambda name: name != SUMMARY):
            file = self.path / name
            if file.parent != self.path or self.is_input(name):
                continue
            if name == SUMMARY or checksum(file) in (*written.get(name, ()), *new.get(name, ())):
                file.unlink(missing_ok=True)
            elif name in files and file.exists():
                self.keep(name, "edited")
        for name in sorted(files, key=lambda name: name == SUMMARY):
            (staged / name).replace(self.path / name)
        self._note({name: sums for name, sums in written.items() if name not in old} | new)

    def move_result(self, to: Path) -> None:
        """The summary, the files that it lists and the study go to another folder."""
        to.mkdir(parents=True, exist_ok=True)
        for name in (SUMMARY, *self._listed(), STUDY):
            if (file := self.path / name).parent == self.path and file.exists() and not self.is_input(name):
                file.replace(to / name)


def _overwrites(folder: Path, name: str) -> InputError:
    return InputError(
        f"{folder / name} is an input, and the result would be written over it. Name another output folder."
    )


@contextmanager
def claim(path: Path, inputs: Collection[Path] = (), progress: Progress = QUIET) -> Iterator[RunFolder]:
    if any(place.is_file() for place in (path, *path.parents)):
        raise InputError(f"The output {path} is a file, or inside one. Name a folder.")
    found = sorted(entry.name for entry in path.iterdir() if entry.name not in LITTER) if path.is_dir() else []
    if found and OWN not in found and not _has_our_summary(path):
        raise InputError(
            f"The output folder {path} holds files that are not from mpsearch, such as {found[0]}. "
            "Name an empty or new one."
        )
    lock, folder = FileLock(path / OWN / "lock", blocking=False), RunFolder(path, inputs, progress)
    if (path / SUMMARY).is_file():
        read_summary(path)  # refuses a newer format before anything is touched
    if name := next(filter(folder.is_input, ALWAYS_WRITTEN), None):
        raise _overwrites(path, name)
    (path / OWN).mkdir(parents=True, exist_ok=True)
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
