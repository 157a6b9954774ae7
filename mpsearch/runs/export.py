"""Makes the files of a run."""

import json
from pathlib import Path
from typing import Any

import yaml

from mpsearch import memory
from mpsearch.config.experiment import PICTURE_KEYS, Experiment
from mpsearch.files import EXPERIMENT, PLAN, PREPARED, REPORT, SUMMARY, TABLE, TRIALS, as_bytes, digest
from mpsearch.graph.network import Network
from mpsearch.report.describe import Evidence, describe
from mpsearch.report.html import render
from mpsearch.runs.job import Job
from mpsearch.runs.planfile import PlanFile
from mpsearch.runs.trialsfile import trials_csv


def export(job: Job, evidence: Evidence, table: bytes) -> dict[str, bytes | str]:
    """The files, by name. `table` is the calibration table of the winner's network."""
    winner, experiment, folder = evidence.outcome.winner, job.experiment, job.folder
    context, plan = winner.candidate.context, winner.candidate.plan
    memory.release()
    prepared = context.network.serialize()
    saved = PlanFile(
        model_sha256=evidence.model_sha256,
        prepared_sha256=digest(prepared, table),
        run=as_bytes(str(folder.path)).decode(),
        target=job.worker.info.target,
        options=tuple(sorted(context.capabilities.options)),
        layers={**plan, **dict.fromkeys(sorted(context.held), "fp32")},
    )
    summary = describe(evidence, job.worker, job.why_target, job.started)
    summary.experiment = experiment_text(experiment, context.network)
    summary.plugins = [str(plugin) for plugin in experiment.target.plugins]
    files: dict[str, bytes | str] = {PLAN: saved.text(), PREPARED: prepared, TABLE: table, **winner.files}
    if evidence.searched.stopped:
        files[TRIALS] = trials_csv(summary.trials, [trial.plan for trial in evidence.searched.trials])
    if not folder.is_input(EXPERIMENT):  # the user's own stays, and the summary has the one that was resolved
        files[EXPERIMENT] = summary.experiment
    summary.files = sorted([*files, REPORT])
    files[REPORT] = render(summary)
    summary.checksums = {name: digest(as_bytes(content)) for name, content in files.items()}
    return files | {SUMMARY: json.dumps(summary.model_dump(by_alias=True), indent=1, ensure_ascii=False)}


def experiment_text(experiment: Experiment, network: Network) -> str:
    """The experiment with absolute paths and the inputs as resolved. It leaves out the database's URL, and whatever
    was given as an object."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: kept for key, item in value.items() if (kept := plain(item)) is not None} or None
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Path) else value if isinstance(value, str | int | float) else None

    objects = {"model": experiment.model, "metric": experiment.metric}
    sources = {key: getattr(experiment.data, key) for key in ("images", "masks", "calibration")}
    left_out = {"preprocess", *(PICTURE_KEYS if experiment.preprocess else ())}
    inputs = tuple(
        entry.settings.model_dump(exclude=left_out) | {"name": entry.name, "shape": entry.shape.model_dump()}
        for entry in (entry.source or entry for entry in network.inputs)
    )
    inputs[0]["preprocess"] = experiment.preprocess
    data = experiment.data.model_dump(exclude=set(sources), exclude_unset=True)
    given = experiment.model_dump(exclude={*objects, "data", "input", "storage", "study"}, exclude_unset=True)
    sources = {key: None if isinstance(value, tuple) else value for key, value in sources.items()}
    content = plain(objects | {"input": inputs, "data": sources | data} | given | {"output": "."})
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
