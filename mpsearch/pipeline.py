"""The whole job, top to bottom."""

import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

from mpsearch import interrupts
from mpsearch.data.split import Split
from mpsearch.experiment import Experiment
from mpsearch.files import digest
from mpsearch.model.rewrite import rewrite
from mpsearch.model.source import load_source
from mpsearch.plan import Precision, match
from mpsearch.progress import Progress
from mpsearch.quantize.calibrate import cached_table
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import Table
from mpsearch.report.describe import Record, Searched
from mpsearch.report.export import export
from mpsearch.report.folder import claim
from mpsearch.resume import StoredStudy, identify, is_finished
from mpsearch.search.budget import Budget
from mpsearch.search.guide import Guide
from mpsearch.search.judge import Judge
from mpsearch.search.loop import UNFINISHED, Loop
from mpsearch.search.space import make_space
from mpsearch.search.study import storage_errors
from mpsearch.search.tuning import tune_options
from mpsearch.search.verify import short_list, verify
from mpsearch.targets.choose import more_benches, open_bench
from mpsearch.targets.probe import find_rules
from mpsearch.task import load_task


def search(experiment: Experiment, output: Path, *, file: Path | None, workers: int, progress: Progress) -> None:
    started, say = time.monotonic(), progress.say
    with (
        storage_errors(),
        claim(output, [*experiment.files, *filter(None, [file])], progress) as folder,
        ExitStack() as stack,
    ):
        source = load_source(experiment.model)
        bench, why_target = open_bench(experiment.target, progress=progress)
        stack.enter_context(closing(bench))
        others = [stack.enter_context(closing(other)) for other in more_benches(bench, workers)]
        say(f"Target: {bench.info}, {why_target}")

        task = load_task(experiment, source, folder.scratch)
        del source  # a copy of the weights
        pins = match(experiment.pin, task.plain.nodes, task.plain.layers)
        network = rewrite(task.plain, pins, task.feed, task.fp32) if experiment.search.rewrite else task.plain
        rules = find_rules(bench, network, {*experiment.precisions, *pins.values()})
        budget = Budget.of(experiment, task.metric)
        say(f"{len(network.layers)} layers, {len(task.samples)} images. Budget: {budget.loss:g} {task.metric.name}")

        identity = identify(task, network, bench.info, rules, pins)
        request = digest(identity, asdict(budget), experiment.search.model_dump())
        if not experiment.storage and is_finished(folder, identity, request):
            say("This search has finished, and nothing has changed since.")
            return
        first_split = task.split()

        say("Running the FP32 reference")
        judge = Judge(bench, task)
        judge.check_fp32(first_split.search)
        stored_study = stack.enter_context(closing(StoredStudy(folder, task, identity)))
        study = stored_study.study
        study.recover(budget)
        split = task.unseen(Split(**study.once_json("split", lambda: asdict(first_split))))
        reference = judge.reference(split.search)
        for end in task.resized_ends:  # before any worker scores a trial there
            judge.ends[end].reference(split.search)

        say(f"Resuming with {done} finished trials" if (done := len(study.trials())) else "Calibrating")
        samples, indices = task.calibration_set(split)
        settings = experiment.calibration
        calibrate = partial(cached_table, samples=samples, indices=indices, known=task.known, paired=rules.unsigned)
        stored = study.once("table", partial(calibrate, network, settings=settings))
        table = Table.parse(stored, "The study's calibration table")
        if rules.unsigned and table.saturates:  # a study of version 0.1
            stored = calibrate(network, settings=settings)
            table = Table.parse(stored, "The calibration table")
        scales = Scales(equalize(network, table.gains), table, settings, unsigned=rules.unsigned)
        layout = Layout(scales, rules, held=pins.keys() - network.layers.keys())
        space = make_space(layout, experiment.precisions, pins)
        layout = layout.with_options(study.once_json("options", partial(tune_options, judge, layout, space, say)))

        guide = Guide(study, judge, layout, space, split.search, reference, say)
        anchor_ms = study.once_json("anchor", judge.anchor_ms)
        loop = Loop(study, guide, budget, experiment.search, anchor_ms, started, partial(progress.trial, budget=budget))
        stopped = loop.run([judge, *(Judge(other, task) for other in others)])
        stack.enter_context(interrupts.put_off(say))
        trials = study.trials()

        say(f"Search ended: {stopped}. Checking the short list on {len(split.held_out)} held-out images")
        floats: list[Precision] = (
            ["fp32", "fp16"] if "fp16" in experiment.precisions and not layout.overflowing else ["fp32"]
        )
        eligible = [precision for precision in floats if set(pins.values()) <= {precision}]
        candidates = short_list(trials, layout, budget)
        outcome = verify(judge, candidates, eligible, split=split, budget=budget, fp16=rules.fp16)
        if outcome.winner.candidate.trial is None:  # a plain build won, and its plan needs a table of its own
            stored = calibrate(task.plain, settings=settings.model_copy(update={"equalize": False}))

        finished = None if stopped in UNFINISHED or outcome.failed_trials else request
        searched = Searched(trials, guide.measured, anchor_ms, pins, stopped, finished)
        record = Record(task.name, task.sha256, bench.info, why_target, outcome, started, task, split, budget, searched)
        files = export(folder, record, experiment, stored)
        stored_study.take_over()
        folder.publish(files)
