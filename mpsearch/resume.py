"""Which earlier trials a run may build on."""

import itertools
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

import yaml

from mpsearch.errors import InputError
from mpsearch.files import OWN, digest
from mpsearch.model.network import Network
from mpsearch.plan import Plan
from mpsearch.quantize.rules import Rules
from mpsearch.report.folder import STUDY, RunFolder
from mpsearch.report.summary import SUMMARY
from mpsearch.search.study import DamagedStudyError, Study, server_url
from mpsearch.targets.base import RuntimeInfo
from mpsearch.targets.processor import lacks_vnni
from mpsearch.task import Task

Identity = Mapping[str, str]


def identify(task: Task, network: Network, runtime: RuntimeInfo, rules: Rules, pins: Plan) -> dict[str, str]:
    """Trials can be compared only if all of this is the same. The budget and the limits are not in it."""
    experiment = task.experiment
    shapes = [entry.shape.model_dump() for entry in network.inputs]
    calibration = task.calibration and task.calibration.identity(range(len(task.calibration)))
    return {
        "model": digest(task.sha256, sorted(network.nodes), shapes),
        "data": digest(task.data_digest, calibration),
        "runtime": str(runtime),
        "seed": str(experiment.search.seed),  # it decides which images are held out
        "settings": digest(
            experiment.target.model_dump(include={"workspace_mb", "optimization_level", "precision_api"}),
            experiment.calibration.model_dump(exclude={"tensorrt_cache"}),
            [task.known.ranges, rules.fp16, _forms_key(rules, runtime)],
            [dict(pins), sorted({"fp32", *experiment.precisions})],
        ),
    }


def _forms_key(rules: Rules, runtime: RuntimeInfo) -> list[str]:
    """Stored studies are found by this very text. Its weight limits are those that version 0.1 gave the processor."""
    narrow = ("conv", "matmul") if lacks_vnni(runtime.device) else ()
    return sorted(
        f"(({precision!r}, {kind!r}), Form(float_type={form.float_type!r}, per_channel={form.per_channel}, "
        f"weight_limit={63 if kind in narrow else 127}))"
        for (precision, kind), form in rules.forms.items()
    )


def _identity_in(folder: Path) -> Identity:
    """Version 0.1 kept the seed only in the summary."""
    with closing(Study(folder / STUDY)) as study:
        identity = study.identity or {}
    if identity and "seed" not in identity:
        experiment = yaml.safe_load(RunFolder(folder).summary.get("experiment", "{}"))
        return identity | {"seed": str(experiment.get("search", {}).get("seed", 0))}
    return identity


def is_finished(folder: RunFolder, identity: Identity, request: str) -> bool:
    if folder.summary.get("request") != request or not folder.is_intact() or not (folder.path / STUDY).is_file():
        return False
    with suppress(DamagedStudyError):
        return _identity_in(folder.path) == identity
    return False


class StoredStudy:
    """The study that a run works in. While the folder holds a result that measured something else, that stays as it
    is, and the study lies elsewhere until `take_over`."""

    def __init__(self, folder: RunFolder, task: Task, identity: Identity) -> None:
        experiment, self._folder, self._file = task.experiment, folder, folder.path / STUDY
        self._identity, self._earlier = identity, None
        if experiment.study and not experiment.storage:
            raise InputError("`study` names a study on a shared server. Add `storage`, or remove it.")
        if experiment.storage:
            self.study = Study(server_url(experiment.storage.get_secret_value()), experiment.study or task.name)
            self.study.adopt(identity, task.metric.name)
            self._identity = self.study.identity_of_copy
        try:
            self._earlier = _identity_in(folder.path) if self._file.is_file() else None
        except DamagedStudyError:
            folder.keep(STUDY, "damaged")
        if not experiment.storage:
            self._file = self._find()
            if not self._file.exists():  # made aside, so that a kill never leaves half a database
                with closing(Study(folder.scratch / STUDY)) as fresh:
                    fresh.adopt(identity, task.metric.name)
                self._file.parent.mkdir(exist_ok=True)
                (folder.scratch / STUDY).replace(self._file)
            self.study = Study(self._file)

    def _find(self) -> Path:
        if self._earlier == self._identity:
            return self._file
        for file in sorted(self._folder.path.glob(f"previous/*/{STUDY}"), reverse=True):
            with suppress(InputError):
                if _identity_in(file.parent) == self._identity:
                    return file
        if self._earlier is None and not self._folder.summary:
            return self._file
        return self._folder.path / OWN / digest(self._identity)[:12] / STUDY

    def take_over(self) -> None:
        """Moves the earlier run into previous/, and this study into its place."""
        folder = self._folder
        if self.study.shared:
            self._file = folder.scratch / STUDY
            self.study.copy_to(self._file)
        self.close()
        if self._earlier is not None and self._earlier != self._identity:
            stem = digest(self._earlier)[:12]
            places = (folder.path / "previous" / (f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
            place = next(p for p in places if not (p / STUDY).exists() and not (p / SUMMARY).exists())
            folder.move_result(place)
            folder.progress.say(f"The model, data, runtime or settings have changed. The earlier run is now in {place}")
        self._file.replace(folder.path / STUDY)

    def close(self) -> None:
        self.study.close()
