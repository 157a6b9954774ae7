"""Which earlier trials a run may build on."""

from collections.abc import Callable, Mapping

from mpsearch.errors import InputError
from mpsearch.files import digest
from mpsearch.model.network import Network
from mpsearch.plan import Plan
from mpsearch.quantize.rules import Rules
from mpsearch.report.folder import STUDY, RunFolder
from mpsearch.report.summary import SUMMARY, read_summary
from mpsearch.search.study import Study, server_url
from mpsearch.targets.base import RuntimeInfo
from mpsearch.targets.processor import lacks_vnni
from mpsearch.task import Task


def identify(task: Task, network: Network, runtime: RuntimeInfo, rules: Rules, pins: Plan) -> dict[str, str]:
    """Trials can be compared only if all of this is the same. The budget and the limits are not in it."""
    experiment = task.experiment
    shapes = [entry.shape.model_dump() for entry in network.inputs]
    calibration = task.calibration and task.calibration.identity(range(len(task.calibration)))
    return {
        "model": digest(task.sha256, sorted(network.nodes), shapes),
        "data": digest(task.data_digest, calibration),
        "runtime": str(runtime),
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


def is_finished(folder: RunFolder, request: str) -> bool:
    summary = read_summary(folder.path) if (folder.path / SUMMARY).is_file() else {}
    names = (*summary.get("files", ()), STUDY)
    return summary.get("request") == request and all((folder.path / name).is_file() for name in names)


def open_study(folder: RunFolder, task: Task, identity: Mapping[str, str], say: Callable[[str], None]) -> Study:
    experiment, shared = task.experiment, None
    if experiment.storage:
        shared = Study(server_url(experiment.storage.get_secret_value()), experiment.study or task.name)
        shared.adopt(identity, task.metric.name)
    elif experiment.study:
        raise InputError("`study` names a study on a shared server. Add `storage`, or remove it.")
    if moved := folder.make_room(shared.identity_of_copy if shared else identity, restore=not shared):
        say(f"The model, data, runtime or settings have changed. The earlier run is now in {moved}")
    return shared or folder.local_study(identity, task.metric.name)
