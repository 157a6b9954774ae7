"""Which earlier trials a run may build on."""

import itertools
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

import yaml
from optuna.trial import TrialState

from mpsearch.backends.interface import RuntimeInfo
from mpsearch.config.plan import Plan
from mpsearch.config.released import had_narrow_weights
from mpsearch.errors import InputError
from mpsearch.evaluate.budget import Budget
from mpsearch.evaluate.task import Task
from mpsearch.files import OWN, STUDY, SUMMARY, digest
from mpsearch.graph.network import Network
from mpsearch.quantize.capabilities import Capabilities
from mpsearch.runs.folder import RunFolder
from mpsearch.search.study import DamagedStudyError, Study, limits, server_url

Identity = Mapping[str, str]


def identify(
    task: Task, network: Network, runtime: RuntimeInfo, capabilities: Capabilities, pins: Plan
) -> dict[str, str]:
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
            experiment.target.build_settings,
            experiment.calibration.model_dump(exclude={"tensorrt_cache"}),
            [task.known.ranges, capabilities.fp16, _configs_key(capabilities, runtime)],
            [dict(pins), sorted({"fp32", *experiment.precisions})],
        ),
    }


def _configs_key(capabilities: Capabilities, runtime: RuntimeInfo) -> list[str]:
    """Stored studies are found by this very text. Its weight limits are those that version 0.1 gave the processor."""
    narrow = ("conv", "matmul") if had_narrow_weights(runtime.device) else ()
    return sorted(
        f"(({precision!r}, {kind!r}), Form(float_type={config.float_type!r}, per_channel={config.per_channel}, "
        f"weight_limit={63 if kind in narrow else 127}))"
        for (precision, kind), config in capabilities.configs.items()
    )


def _identity_in(folder: Path) -> Identity:
    """Version 0.1 kept the seed only in the summary."""
    with closing(Study(folder / STUDY)) as study:
        identity = study.identity or {}
    if identity and "seed" not in identity:
        experiment = yaml.safe_load(summary.experiment) if (summary := RunFolder(folder).summary) else {}
        return identity | {"seed": str(experiment.get("search", {}).get("seed", 0))}
    return identity


def is_finished(folder: RunFolder, identity: Identity, request: str) -> bool:
    summary = folder.summary
    if not (summary and summary.request == request and folder.is_intact()) or not (folder.path / STUDY).is_file():
        return False
    with suppress(DamagedStudyError):
        return _identity_in(folder.path) == identity
    return False


class StoredStudy:
    """The study that a run works in. While the folder holds a result that measured something else, that stays as it
    is, and the study lies elsewhere until `take_over`."""

    def __init__(self, folder: RunFolder, task: Task, identity: Identity, budget: Budget) -> None:
        experiment, self._folder, self._file = task.experiment, folder, folder.path / STUDY
        self._identity, self._earlier, self._budget = identity, None, budget
        if experiment.study and not experiment.storage:
            raise InputError("`study` names a study on a shared server. Add `storage`, or remove it.")
        if experiment.storage:
            self.study = Study(server_url(experiment.storage.get_secret_value()), experiment.study or task.name)
            self.study.adopt(identity, task.metric.name, budget)
            self._identity = self.study.identity_of_copy
        try:
            self._earlier = _identity_in(folder.path) if self._file.is_file() else None
        except DamagedStudyError:
            folder.keep(STUDY, "damaged")
        if not experiment.storage:
            self._file = self._find()
            if not self._file.exists():  # made aside, so that a kill never leaves half a database
                with closing(Study(folder.scratch / STUDY)) as fresh:
                    fresh.adopt(identity, task.metric.name, budget)
                self._file.parent.mkdir(exist_ok=True)
                (folder.scratch / STUDY).replace(self._file)
            self.study = Study(self._file)
            self._recover()

    def _recover(self) -> None:
        """Gives up what a killed run left unfinished, and restates the constraint if the budget has changed."""
        for trial in self.study.optuna.get_trials(deepcopy=False, states=(TrialState.RUNNING,)):
            self.study.optuna.tell(trial.number, state=TrialState.FAIL)
        if self.study.optuna.user_attrs.get("budget") != limits(self._budget):
            with closing(self.study):
                self.study.copy_to(self._folder.scratch / STUDY, self._budget)
            self.study = Study((self._folder.scratch / STUDY).replace(self._file))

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
            self.study.copy_to(self._file, self._budget)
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
