"""Builds a saved or edited plan, another trial, or the same plan for new weights, and measures it where it can."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from mpsearch.config.plan import Plan, Precision, match
from mpsearch.data.split import Split
from mpsearch.errors import BuildError, InputError, suggest
from mpsearch.evaluate import jobs
from mpsearch.evaluate.choose import engine_target
from mpsearch.evaluate.probe import find_capabilities
from mpsearch.evaluate.task import Task, load_task
from mpsearch.evaluate.worker import DeviceWorker, Latency
from mpsearch.files import STUDY, TABLE
from mpsearch.graph.inputs import declared, random_feed, resolve_inputs
from mpsearch.graph.matching import counterparts, differences
from mpsearch.graph.network import Network, annotate
from mpsearch.graph.pixel_input import as_pixels, source_signature
from mpsearch.graph.prepare import run_fp32
from mpsearch.graph.prequantized import KnownScales
from mpsearch.graph.rewrite import form_with, forms
from mpsearch.graph.source import load_source
from mpsearch.progress import Progress
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.table import CalibrationTable
from mpsearch.report.describe import Evidence
from mpsearch.runs.export import export
from mpsearch.runs.job import Job, open_job
from mpsearch.runs.saved import Saved
from mpsearch.runs.trialsfile import read_plan
from mpsearch.search.short_list import Candidate
from mpsearch.search.space import check_possible
from mpsearch.search.verify import FINAL_ROUNDS, Checked, Outcome, verify

Layers = dict[str, Precision]


def rebuild(
    plan_path: Path,
    output: Path,
    *,
    given: Mapping[str, Any],
    progress: Progress,
    changes: Mapping[str, Precision] = {},
    trial: int | None = None,
    retrained: Any = None,
    target: str | None = None,
    gpu: str | None = None,
) -> None:
    """`changes` go on top of the plan's layers. `given` replaces the run's model, metric, images or masks."""
    saved = Saved.read(plan_path)
    if (output / STUDY).exists() or output.resolve() == saved.home.resolve():
        raise InputError(f"{output} holds a run, which a build would overwrite. Name another folder with --output.")
    tried = {} if trial is None else read_plan(saved.home, trial)
    # Where a plain build won, the saved graph is not the rewritten one that the trials ran.
    plain_won = bool(tried and saved.summary and saved.summary.best.trial is None)
    target, calibrates = target or (engine_target() if gpu else saved.plan.target), plain_won or retrained is not None
    given = given if retrained is None else {**given, "model": retrained}
    same_runtime = target == saved.plan.target and not gpu
    experiment, missing, notes = saved.experiment(given, target, same_runtime=same_runtime, calibrates=calibrates)
    if calibrates and missing:
        raise InputError(f"The plan has to be calibrated anew, but {missing}.")
    source = saved.source(experiment.model) if retrained is None else load_source(experiment.model)
    with open_job(experiment, output, plan_path, progress, gpu) as job:
        worker = job.worker
        unchecked = missing if worker.info.can_run else f"it was built for {worker.info.device}, and not run"
        task = load_task(experiment, source, job.folder.scratch) if calibrates or not unchecked else None
        split, network = _split(saved, task), _saved_network(job, saved, task, renamed=calibrates)
        if plain_won:
            pins = match(experiment.pin, network.nodes, network.layers)
            if experiment.search.rewrite:
                feed = random_feed(network.inputs)
                network = form_with(tried, forms(network, pins, feed, run_fp32(network, feed)))
        wanted: Layers = {}
        for patterns in (pins if plain_won else saved.plan.layers, tried, changes):
            wanted |= match(patterns, network.nodes, network.layers)
        if left_out := [name for name in network.layers if name not in wanted]:
            raise InputError(
                f"{plan_path} gives no precision for layer '{left_out[0]}'. Add it, or a glob such as \"*\": fp32."
            )
        if task and calibrates:
            network, wanted = _counterpart(network, wanted, task)
            split = split if split.search and split.held_out else task.split()
            job.say("Calibrating")
            table = CalibrationTable.parse(stored := job.table(task, split, network), "The calibration table")
            network = equalize(network, table.gains)
        else:
            table, stored = _saved_table(job, saved, network, task, split)
        plan = Plan({name: wanted[name] for name in network.layers})
        capabilities = find_capabilities(worker, network, set(plan.values()))
        options = saved.summary.trial_options if plain_won and saved.summary else saved.plan.options
        if worker.info.target == saved.plan.target and options is not None:
            offered = worker.backend.options
            if unknown := [option for option in options if option not in offered]:
                raise InputError(f"{plan_path}: '{unknown[0]}' is not an option. {suggest(unknown[0], offered)}")
            capabilities = replace(capabilities, options=frozenset(options))
        candidate = Candidate("this plan", job.context(network, table, capabilities, wanted), plan)
        check_possible(candidate.context, plan)
        job.say(f"Building {plan!r}")
        if task is None or unchecked:
            task, outcome, budget = None, Outcome(_without_images(worker, candidate), {}), None
        else:
            evaluator, budget = job.evaluator(task, range(len(task.samples))), task.metric.budget(experiment)
            outcome = verify(evaluator, [candidate], (), split=split, budget=None, fp16=capabilities.fp16)
        if retrained is not None and saved.summary and (was := saved.summary.baseline.score) and outcome.winner.loss:
            notes.append(f"FP32 itself now scores {outcome.winner.loss.fp32_score or 0:.4f}, and in the run {was:.4f}.")
        evidence = Evidence(source.name, source.sha256, outcome, task, split, budget)
        job.folder.publish(export(job, replace(evidence, unchecked=unchecked, notes=notes), stored))


def _split(saved: Saved, task: Task | None) -> Split:
    """The images that the run held out stay so."""
    held_out = set(saved.summary.held_out_images if saved.summary else ())
    unseen = [image in held_out for image in task.samples.digests] if task else []
    return Split(*([index for index, kept in enumerate(unseen) if kept == side] for side in (False, True)))


def _saved_network(job: Job, saved: Saved, task: Task | None, *, renamed: bool) -> Network:
    """With `renamed`, the task's model may have other inputs, so its batch is not used."""
    model, inputs = onnx.load_from_string(saved.prepared), job.experiment.input
    if renamed:
        inputs = tuple(entry for entry in inputs if entry.name is None or entry.name in declared(model))
    signature = source_signature(model) if job.experiment.export.input == "uint8" else None
    resolved = as_pixels(resolve_inputs(signature, inputs)) if signature else resolve_inputs(model, inputs)
    return annotate(gs.import_onnx(model), resolved, task.feed if task and not renamed else None)


def _saved_table(
    job: Job, saved: Saved, network: Network, task: Task | None, split: Split
) -> tuple[CalibrationTable, bytes]:
    table = CalibrationTable.parse(stored := saved.table, saved.home / TABLE)
    if task and split.search and job.worker.backend.scheme.bounded_pairs and table.saturates:
        job.say("Rounding the weights again, for this target")
        known = KnownScales({name: tuple(span.tolist()) for name, span in table.known_ranges.items()})
        stored = job.table(replace(task, known=known), split, network, equalize=False)  # the saved model already is
        table = replace(CalibrationTable.parse(stored, "The calibration table"), gains=table.gains)
        stored = table.serialize()
    return table, stored


def _counterpart(old: Network, wanted: Layers, task: Task) -> tuple[Network, Layers]:
    """The task's model in the form that the plan is for, and the plan under its names."""
    nearest = None
    for new in _forms(task):
        if names := counterparts(old, new):
            same = {name: name for name in wanted.keys() - names.keys() if name in new.nodes.keys() - new.layers.keys()}
            return new, {own: wanted[name] for name, own in (same | names).items() if name in wanted}
        nearest = min(nearest or new, new, key=lambda form: abs(len(form.nodes) - len(old.nodes)))
    raise InputError(
        f"{task.name} has another architecture than the plan's model: {differences(old, nearest or task.prepared)}. "
        "Run the search for it."
    )


def _forms(task: Task) -> Iterator[Network]:
    """Rewritten as a search would, with its pins if they still name the same layers, and last as it is."""
    prepared, kept = task.prepared, [Plan({})]
    with suppress(InputError):
        kept.insert(0, match(task.experiment.pin, prepared.nodes, prepared.layers))
    for pins in dict.fromkeys(kept) if task.experiment.search.rewrite else ():
        yield from forms(prepared, pins, task.feed, task.dataset.fp32)
    yield prepared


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
