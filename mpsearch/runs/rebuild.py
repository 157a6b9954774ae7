"""Builds a saved or edited plan, and measures it where that is possible."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs
import yaml

from mpsearch.config import yamlfile
from mpsearch.config.experiment import ONE_RUNTIME_ONLY, Experiment
from mpsearch.config.plan import Plan, Precision, match
from mpsearch.data.discover import find_images
from mpsearch.data.split import Split
from mpsearch.errors import BuildError, InputError, suggest
from mpsearch.evaluate import jobs
from mpsearch.evaluate.choose import engine_target
from mpsearch.evaluate.probe import find_capabilities
from mpsearch.evaluate.task import load_task
from mpsearch.evaluate.worker import DeviceWorker, Latency
from mpsearch.files import EXPERIMENT, PREPARED, STUDY, SUMMARY, TABLE, digest
from mpsearch.graph.inputs import random_feed, resolve_inputs
from mpsearch.graph.network import annotate
from mpsearch.graph.prequantized import KnownScales
from mpsearch.graph.source import Source, load_source
from mpsearch.progress import Progress
from mpsearch.quantize.calibrate import cached_table
from mpsearch.quantize.table import CalibrationTable
from mpsearch.report.describe import Evidence
from mpsearch.report.summary import Summary, read_summary
from mpsearch.runs.export import export
from mpsearch.runs.job import open_job
from mpsearch.runs.planfile import PlanFile
from mpsearch.search.space import check_possible
from mpsearch.search.verify import FINAL_ROUNDS, Candidate, Checked, Outcome, verify


def rebuild(
    plan_path: Path,
    output: Path,
    *,
    changes: Mapping[str, Precision],
    target: str | None = None,
    gpu: str | None = None,
    given: Mapping[str, Any],
    progress: Progress,
) -> None:
    """`changes` go on top of the plan's layers. `given` replaces the run's model, metric, images or masks."""
    saved = yamlfile.load(plan_path, PlanFile)
    home = saved.home(plan_path, PREPARED)
    for name in (PREPARED, TABLE):
        if not (home / name).is_file():
            raise InputError(f"{name} is missing beside {plan_path}. Copy the run's whole folder, not only the plan.")
    prepared, stored = (home / PREPARED).read_bytes(), (home / TABLE).read_bytes()
    table = CalibrationTable.parse(stored, home / TABLE)
    if digest(prepared, stored) != saved.prepared_sha256:
        raise InputError(
            f"{plan_path} belongs to another run than the {PREPARED} and {TABLE} in {home}. "
            "Keep a run's files together."
        )
    if (output / STUDY).exists() or output.resolve() == home.resolve():
        raise InputError(f"{output} holds a run, which a build would overwrite. Name another folder with --output.")
    summary = read_summary(home) if (home / SUMMARY).is_file() else None
    target = target or (engine_target() if gpu else saved.target)
    experiment, missing, notes = _experiment(
        home, given, target, summary, same_runtime=target == saved.target and not gpu
    )
    source = _source(experiment, saved, prepared, summary.model if summary else "model")
    with open_job(experiment, output, plan_path, progress, gpu) as job:
        worker = job.worker
        unchecked = missing if worker.info.can_run else f"it was built for {worker.info.device}, and not run"
        task = None if unchecked else load_task(experiment, source, job.folder.scratch)
        model = onnx.load_from_string(prepared)
        network = annotate(gs.import_onnx(model), resolve_inputs(model, experiment.input), task.feed if task else None)
        wanted = {**match(saved.layers, network.nodes, network.layers), **match(changes, network.nodes, network.layers)}
        if left_out := [name for name in network.layers if name not in wanted]:
            raise InputError(
                f"{plan_path} gives no precision for layer '{left_out[0]}'. Add it, or a glob such as \"*\": fp32."
            )
        plan = Plan({name: wanted[name] for name in network.layers})
        capabilities = find_capabilities(worker, network, set(plan.values()))
        if worker.info.target == saved.target:
            offered = worker.backend.options
            if unknown := [option for option in saved.options if option not in offered]:
                raise InputError(f"{plan_path}: '{unknown[0]}' is not an option. {suggest(unknown[0], offered)}")
            capabilities = replace(capabilities, options=frozenset(saved.options))
        held_out = set(summary.held_out_images if summary else ())
        unseen = [image in held_out for image in task.samples.digests] if task else []
        split = Split(*([index for index, kept in enumerate(unseen) if kept == side] for side in (False, True)))
        if task and split.search and worker.backend.scheme.bounded_pairs and table.saturates:
            job.say("Rounding the weights again, for this target")
            settings = experiment.calibration.model_copy(update={"equalize": False})  # the prepared model already is
            known = KnownScales({name: tuple(span.tolist()) for name, span in table.known_ranges.items()})
            stored = cached_table(network, *task.calibration_set(split), settings, known, paired=True)
            table = CalibrationTable.parse(stored, "The calibration table")
        candidate = Candidate("this plan", job.context(network, table, capabilities, wanted), plan)
        check_possible(candidate.context, plan)
        job.say(f"Building {plan!r}")
        if task is None:
            outcome, budget = Outcome(_without_images(worker, candidate), {}), None
        else:
            evaluator, budget = job.evaluator(task, range(len(task.samples))), task.metric.budget(experiment)
            outcome = verify(evaluator, [candidate], (), split=split, budget=None, fp16=capabilities.fp16)
        evidence = Evidence(source.name, saved.model_sha256, outcome, task, split, budget)
        job.folder.publish(export(job, replace(evidence, unchecked=unchecked, notes=notes), stored))


def _experiment(
    home: Path, given: Mapping[str, Any], target: str, summary: Summary | None, *, same_runtime: bool
) -> tuple[Experiment, str | None, list[str]]:
    """The run's experiment as it applies here, why it cannot be scored if it cannot, and what else to tell."""
    if summary and EXPERIMENT not in summary.files:
        settings = yaml.safe_load(summary.experiment)
    elif (home / EXPERIMENT).is_file():
        settings, _ = yamlfile.read(home / EXPERIMENT)
    else:
        raise InputError(f"{EXPERIMENT} is missing in {home}. Copy the run's whole folder, not only the plan.")
    data = settings.setdefault("data", {})
    data.pop("calibration", None)
    settings.get("calibration", {}).pop("tensorrt_cache", None)
    if given.get("images") is not None:
        data.pop("masks", None)
    for key, value in given.items():
        if value is not None:
            (data if key in ("images", "masks") else settings)[key] = value
    builder = settings.get("target", {}) | {"name": target}
    builder = {key: value for key, value in builder.items() if same_runtime or key not in ONE_RUNTIME_ONLY}
    missing, notes = None, []
    masks = data.get("masks", {})
    paths = [data.get("images"), *(masks.values() if isinstance(masks, dict) else [masks])]
    if "images" not in data or "metric" not in settings:
        missing = "the run's images or metric were given as objects, which are not stored"
    elif lost := [path for path in paths if isinstance(path, str) and not (home / path).exists()]:
        missing = f"{lost[0]} is not here; name images to check it on with --images"
    elif summary and summary.budget and summary.best.loss_with_masks is not None and not _has_masks(data):
        settings.setdefault("max_miou_loss", summary.budget.loss)
        notes.append(
            "The run's budget was for the loss against masks. Without masks it is held against the label-free loss, "
            "which is larger: give --masks for the run's own measure."
        )
    defaults = {"model": PREPARED, "metric": "similarity" if "max_loss" in settings else "miou"}
    settings = defaults | settings | {"target": builder, "data": {"images": "."} | data}
    return yamlfile.validate(settings, Experiment, base=home, where=str(home / EXPERIMENT)), missing, notes


def _has_masks(data: Mapping[str, Any]) -> bool:
    is_list = isinstance(images := data["images"], str | Path) and Path(images).is_file()
    return "masks" in data or (is_list and bool(find_images(Path(images), "images")[1]))


def _source(experiment: Experiment, saved: PlanFile, prepared: bytes, name: str) -> Source:
    """The user's model is the reference while it is here. The prepared one, which equals it, stands in elsewhere."""
    model = experiment.model
    if isinstance(model, Path) and (not model.is_file() or model.suffix != ".onnx" or model.name == PREPARED):
        return Source(name, onnx.load_from_string(prepared), saved.model_sha256)
    source = load_source(model)
    if source.sha256 != saved.model_sha256:
        raise InputError(
            f"The model {source.name} has changed since this plan was made, and its scales no longer fit. "
            "Run the search again."
        )
    return source


def _without_images(worker: DeviceWorker, candidate: Candidate) -> Checked:
    with worker.build(worker.backend.lower(candidate.context, candidate.plan), candidate.name) as engine:
        try:
            result = Checked(candidate, files=engine.files())
        except BuildError as error:
            raise BuildError(f"{worker.info} could not build the plan: {error}") from None
        if not worker.info.can_run:
            return result
        feed = random_feed(candidate.context.network.inputs)
        kernels = engine.do(jobs.kernels, feed)
        return replace(result, kernels=kernels, latency=Latency.of(worker.time([engine], feed, FINAL_ROUNDS)[0]))
