"""Makes the files of a run."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import yaml

from mpsearch.experiment import Experiment
from mpsearch.files import as_bytes, digest
from mpsearch.model.network import Network
from mpsearch.report.describe import Record, describe
from mpsearch.report.folder import EXPERIMENT, PLAN, PREPARED, REPORT, TABLE, RunFolder
from mpsearch.report.html import render
from mpsearch.report.planfile import PlanFile
from mpsearch.report.summary import SUMMARY, Summary
from mpsearch.targets.blueprint import make_blueprint

COLUMNS = (
    *("number", "purpose", "latency_ms", "miou_loss", "label_free_loss", "loss_with_masks", "worst_class_loss"),
    *("images", "within_budget", "on_front", "stopped_early", "fell_back", "seconds"),
)


def export(folder: RunFolder, record: Record, experiment: Experiment, table: bytes) -> dict[str, bytes | str]:
    """The files, by name. `table` is the calibration table of the winner's network."""
    winner = record.outcome.winner
    layout, plan = winner.candidate.layout, winner.candidate.plan
    prepared = layout.network.serialize()
    saved = PlanFile(
        model_sha256=record.model_sha256,
        prepared_sha256=digest(prepared, table),
        run=as_bytes(str(folder.path)).decode(),
        target=record.runtime.target,  # type: ignore[arg-type]
        options=tuple(sorted(layout.rules.options)),
        layers={**plan, **dict.fromkeys(sorted(layout.held), "fp32")},
    )
    files: dict[str, bytes | str] = {
        "best.onnx": make_blueprint(layout, plan).model,
        PLAN: saved.text(),
        PREPARED: prepared,
        TABLE: table,
        EXPERIMENT: experiment_text(experiment, layout.network),
        **winner.files,
    }
    summary = describe(record) | {"experiment": files[EXPERIMENT]}
    summary["bounded_weights"] = layout.rules.unsigned
    summary["plugins"] = [str(plugin) for plugin in experiment.target.plugins]
    if record.searched.stopped:
        files["trials.csv"] = _trials_csv(record, summary)
    if folder.is_input(EXPERIMENT):  # the user's own stays, and the summary has the one that was resolved
        del files[EXPERIMENT]
    summary["files"] = sorted([*files, REPORT])
    files[REPORT] = render(summary)
    summary["checksums"] = {name: digest(as_bytes(content)) for name, content in files.items()}
    return files | {SUMMARY: json.dumps(summary, indent=1, ensure_ascii=False)}


def experiment_text(experiment: Experiment, network: Network) -> str:
    """The experiment with absolute paths and the inputs as resolved. It leaves out the database's URL, and whatever
    was given as an object."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: item for key, item in ((key, plain(item)) for key, item in value.items()) if item is not None
            } or None
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Path) else value if isinstance(value, str | int | float) else None

    objects = {"model": experiment.model, "metric": experiment.metric}
    sources = {key: getattr(experiment.data, key) for key in ("images", "masks", "calibration")}
    inputs = tuple(e.settings.model_dump() | {"name": e.name, "shape": e.shape.model_dump()} for e in network.inputs)
    data = experiment.data.model_dump(exclude=set(sources), exclude_unset=True)
    given = experiment.model_dump(exclude={*objects, "data", "input", "storage", "study"}, exclude_unset=True)
    sources = {key: None if isinstance(value, tuple) else value for key, value in sources.items()}
    content = plain(objects | {"input": inputs, "data": sources | data} | given | {"output": "."})
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def _trials_csv(record: Record, summary: Summary) -> bytes:
    """No cell starts with the user's text, so that no spreadsheet takes one for a formula."""
    text = io.StringIO()
    layers = list(record.searched.trials[0].plan) if record.searched.trials else []
    writer = csv.writer(text)
    writer.writerow([*COLUMNS, "error", *(f"layer {name}" for name in layers)])
    for trial, row in zip(record.searched.trials, summary["trials"], strict=True):
        writer.writerow(
            [*map(row.get, COLUMNS), trial.error and f"failed: {trial.error}", *map(trial.plan.get, layers)]
        )
    return as_bytes(text.getvalue())
