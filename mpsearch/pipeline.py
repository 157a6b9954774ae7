"""The whole job, top to bottom."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from mpsearch.data.metrics import MeanIoU
from mpsearch.data.split import Split, split_images
from mpsearch.errors import BuildError, InputError
from mpsearch.experiment import Experiment
from mpsearch.files import digest
from mpsearch.model.network import Network
from mpsearch.model.rewrite import rewrite
from mpsearch.model.source import load_source
from mpsearch.plan import PRECISIONS, Plan, Precision, match
from mpsearch.progress import Progress
from mpsearch.quantize.calibrate import cached_table
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.placement import Layout, Site
from mpsearch.quantize.rules import Rules
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import Table
from mpsearch.report.describe import Record
from mpsearch.report.export import export
from mpsearch.report.folder import RunFolder, claim
from mpsearch.report.summary import SUMMARY, read_summary
from mpsearch.search.budget import Budget
from mpsearch.search.gated import GatedScorer
from mpsearch.search.judge import Judge
from mpsearch.search.loop import Loop
from mpsearch.search.predict import Structure
from mpsearch.search.probe_cpu import probe_on_cpu
from mpsearch.search.sensitivity import Probe, measure_sensitivity
from mpsearch.search.space import make_space, uniform_plans
from mpsearch.search.study import Study, server_url
from mpsearch.search.tuning import tune_options, with_options
from mpsearch.search.verify import short_list, verify
from mpsearch.targets.base import RuntimeInfo
from mpsearch.targets.bench import device_lock
from mpsearch.targets.choose import more_benches, open_bench
from mpsearch.targets.probe import find_rules
from mpsearch.task import Task, load_task


def search(experiment: Experiment, output: Path, *, workers: int, progress: Progress) -> None:
    started, say = time.monotonic(), progress.say
    with claim(output) as folder, ExitStack() as stack:
        source = load_source(experiment.model)
        bench, why_target = open_bench(experiment.target)
        benches = [stack.enter_context(closing(each)) for each in (bench, *more_benches(bench, workers))]
        say(f"Target: {bench.info}, {why_target}")

        task = load_task(experiment, source, folder.scratch)
        pins = match(experiment.pin, task.plain.nodes, task.plain.layers)
        network = rewrite(task.plain, pins, task.feed, task.fp32) if experiment.search.rewrite else task.plain
        allowed = PRECISIONS if experiment.precisions is None else experiment.precisions
        rules = find_rules(bench, network, {*allowed, *pins.values()})
        budget = Budget.of(experiment, task.metric)
        say(
            f"{source.name}: {len(network.layers)} searchable layers, {len(task.samples)} images. Budget: {budget.loss:g} {task.metric.name}"
        )

        identity = _identity(task, network, bench.info, rules, pins)
        request = digest(identity, asdict(budget), experiment.search.model_dump())
        if not experiment.storage and _finished(folder, request):
            say("This search has finished, and nothing has changed since.")
            return
        calibration = task.calibration.digests if task.calibration else ()
        split = split_images(task.samples.digests, calibration, experiment.search.seed)
        judge = Judge.on(bench, task)
        say("Running the FP32 reference")
        reference = judge.take_reference()

        study, folder_identity = _open_study(folder, task, identity, say)
        stack.enter_context(closing(study)).recover(budget)
        split = Split(**study.once_json("split", lambda: asdict(split)))

        say("Calibrating")
        samples, indices = task.calibration_set(split)
        with device_lock("cpu"):
            stored = study.once(
                "table", lambda: cached_table(network, samples, indices, experiment.calibration, task.known)
            )
        table = Table.parse(stored, "The study's calibration table")
        scales = Scales(equalize(network, table.gains), table, experiment.calibration, unsigned=rules.unsigned)
        layout = Layout(scales, rules, held=[name for name in pins if name not in network.layers])
        space = make_space(layout, allowed, pins)

        say("Timing the ways to write layers without weights")
        uniform = uniform_plans(space)
        likely = next(
            uniform[p]
            for p in (("int8", "fp16", "fp32") if rules.unsigned else ("fp16", "int8", "fp32"))
            if p in uniform
        )
        layout = with_options(
            layout, frozenset(study.once_json("options", lambda: tune_options(judge, layout, likely)))
        )

        say("Measuring each layer's sensitivity")
        on_gpu = bench.info.target == "tensorrt" and experiment.target.precision_api == "graph"
        gated = (
            GatedScorer(bench, layout, task.metric, split.search, reference)
            if isinstance(task.metric, MeanIoU) and on_gpu
            else None
        )
        probe = partial(_probe, gated, partial(probe_on_cpu, layout, task.metric, split.search))
        rows = study.once_json("sensitivity", lambda: list(measure_sensitivity(layout, probe).items()))
        structure = Structure(layout, space, {Site(*site): noise for site, noise in rows})

        anchor_ms = study.once_json("anchor", judge.anchor_ms)
        if done := len(study.trials()):
            say(f"Resuming with {done} finished trials")
        on_trial = partial(progress.trial, budget=budget)
        loop = Loop(
            study,
            structure,
            budget,
            experiment.search,
            split.search,
            anchor_ms,
            started,
            gated and gated.loss,
            on_trial,
        )
        stopped = loop.run([judge, *(Judge.on(other, task) for other in benches[1:])])
        trials = study.trials()

        say(
            f"Search ended: {stopped}. Timing the short list again, and checking it on {len(split.held_out)} held-out images"
        )

        def eligible(precision: Precision) -> bool:
            return (precision == "fp32" or (precision in allowed and not layout.overflowing)) and set(
                pins.values()
            ) <= {precision}

        outcome = verify(
            judge,
            short_list(trials, layout, budget),
            split=split,
            reference=reference,
            budget=budget,
            fp16=rules.fp16,
            eligible=eligible,
        )
        if outcome.winner.candidate.trial is None:  # a plain build won, and its plan needs a table of its own
            settings = experiment.calibration.model_copy(update={"equalize": False})
            stored = cached_table(task.plain, samples, indices, settings, task.known)

        if study.shared:
            folder.copy_study(study, folder_identity)
        ended = stopped not in ("interrupted", "the time limit was reached")
        notes = {"stopped": stopped, "request": request if ended else None}
        record = Record(source.name, source.sha256, bench.info, why_target, outcome, started, task, split, budget)
        export(
            folder,
            replace(record, structure=structure, trials=trials, anchor_ms=anchor_ms, pins=pins, notes=notes),
            experiment,
            stored,
        )


def _identity(task: Task, network: Network, runtime: RuntimeInfo, rules: Rules, pins: Plan) -> dict[str, str]:
    """Trials can be compared only if all of this is the same."""
    experiment = task.experiment
    calibration = task.calibration and task.calibration.identity(range(len(task.calibration)))
    return {
        "model": digest(
            task.source.sha256, list(network.nodes), [entry.shape.model_dump() for entry in network.inputs]
        ),
        "data": digest(task.data_digest, calibration),
        "runtime": str(runtime),
        "settings": digest(
            experiment.target.model_dump(include={"workspace_mb", "optimization_level", "precision_api"}),
            experiment.calibration.model_dump(exclude={"tensorrt_cache"}),
            [task.known.ranges, rules.fp16, sorted(map(str, rules.forms.items()))],
            [dict(pins), sorted({"fp32", *(PRECISIONS if experiment.precisions is None else experiment.precisions)})],
        ),
    }


def _finished(folder: RunFolder, request: str) -> bool:
    summary = read_summary(folder.path) if (folder.path / SUMMARY).is_file() else {}
    names = (*summary.get("files", ()), "report.html", "study.db", "trials.csv")
    return summary.get("request") == request and all((folder.path / name).is_file() for name in names)


def _open_study(
    folder: RunFolder, task: Task, identity: Mapping[str, str], say: Callable[[str], None]
) -> tuple[Study, dict[str, str]]:
    """The study, and the identity of the folder's study.db: for a shared study that is a copy, not one to resume."""
    experiment, own = task.experiment, dict(identity)
    shared = experiment.storage and Study(
        server_url(experiment.storage.get_secret_value()), experiment.study or task.source.name
    )
    if shared:
        shared.adopt(identity, task.metric.name)
        own["copy of"] = shared.name
    elif experiment.study:
        raise InputError("`study` names a study on a shared server. Add `storage`, or remove it.")
    if moved := folder.make_room(own, restore=not shared):
        say(f"The model, data, runtime or settings have changed. The earlier run is now in {moved}")
    return shared or folder.local_study(identity, task.metric.name), own


def _probe(gated: GatedScorer | None, on_cpu: Probe, groups: Sequence[Sequence[Site]]) -> Sequence[float]:
    if gated:
        with suppress(BuildError):
            return gated.probe(groups)
    with device_lock("cpu"):
        return on_cpu(groups)
