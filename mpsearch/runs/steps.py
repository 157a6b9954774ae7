"""The steps of `pipeline.search`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial

from mpsearch.config.plan import Plan, Precision, match
from mpsearch.data.split import Split
from mpsearch.evaluate.budget import Budget
from mpsearch.evaluate.choose import more_workers
from mpsearch.evaluate.evaluator import Evaluator
from mpsearch.evaluate.probe import find_capabilities
from mpsearch.evaluate.task import Task, load_task
from mpsearch.evaluate.worker import DeviceWorker
from mpsearch.files import digest
from mpsearch.graph.network import Network
from mpsearch.graph.rewrite import form_with, forms
from mpsearch.graph.source import load_source
from mpsearch.quantize.capabilities import Capabilities
from mpsearch.quantize.context import QuantizationContext
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.table import CalibrationTable
from mpsearch.report.describe import Evidence, Searched
from mpsearch.runs.export import export
from mpsearch.runs.job import Job
from mpsearch.runs.resume import Identity, StoredStudy, identify, is_finished
from mpsearch.search import interrupts
from mpsearch.search.analyzer import SensitivityAnalyzer
from mpsearch.search.loop import Loop
from mpsearch.search.short_list import short_list
from mpsearch.search.space import make_space
from mpsearch.search.states import Stop
from mpsearch.search.study import Study
from mpsearch.search.tuning import tune_options
from mpsearch.search.verify import Outcome, verify


@dataclass(frozen=True)
class Problem:
    task: Task
    networks: Sequence[Network]  # the forms of the rewritten model, the best first
    pins: Plan
    capabilities: Capabilities
    budget: Budget
    identity: Identity

    @property
    def request(self) -> str:
        experiment = self.task.experiment
        return digest(self.identity, asdict(self.budget), experiment.search.model_dump(), experiment.data.class_names)


def other_workers(job: Job, workers: int) -> list[DeviceWorker]:
    return [job.stack.enter_context(closing(other)) for other in more_workers(job.worker, workers)]


def prepare(job: Job) -> tuple[Task, list[Network], Plan]:
    task = load_task(job.experiment, load_source(job.experiment.model), job.folder.scratch)
    network, pins = task.prepared, match(job.experiment.pin, task.prepared.nodes, task.prepared.layers)
    networks = forms(network, pins, task.feed, task.dataset.fp32) if job.experiment.search.rewrite else [network]
    return task, networks, pins


def probe(job: Job, task: Task, networks: Sequence[Network], pins: Plan) -> Problem:
    capabilities = find_capabilities(job.worker, networks[0], {*job.experiment.precisions, *pins.values()})
    budget = task.metric.budget(job.experiment)
    limits = [
        f"{n:g} {what}" for n, what in ((budget.loss, task.metric.name), (budget.latency_ms, "ms")) if n is not None
    ]
    job.say(f"{len(networks[0].layers)} layers, {len(task.samples)} images. Budget: {' and '.join(limits)}")
    identity = identify(task, networks[-1], job.worker.info, capabilities, pins)
    return Problem(task, networks, pins, capabilities, budget, identity)


def has_finished(job: Job, problem: Problem) -> bool:
    if finished := not job.experiment.storage and is_finished(job.folder, problem.identity, problem.request):
        job.say("This search has finished, and nothing has changed since.")
    return finished


def run_reference(job: Job, problem: Problem) -> tuple[Evaluator, StoredStudy, Split]:
    """The study is opened only once FP32 has shown that the data makes sense."""
    task, first = problem.task, problem.task.split()
    evaluator = job.evaluator(task, first.search)
    stored = job.stack.enter_context(closing(StoredStudy(job.folder, task, problem.identity, problem.budget)))
    sides = stored.study.once_json("split", lambda: {"search": first.search, "held_out": first.held_out})
    split = task.unseen(Split(sides["search"], sides["held_out"]))
    for own in (evaluator, *(evaluator.ends[end] for end in task.resized_ends)):  # before any worker needs it
        own.reference(split.search)
    return evaluator, stored, split


def calibrate(job: Job, problem: Problem, study: Study, split: Split) -> tuple[QuantizationContext, bytes]:
    job.say(f"Resuming with {done} finished trials" if (done := len(study.trials())) else "Calibrating")
    make = partial(job.table, problem.task, split)
    content = study.once("table", partial(make, problem.networks[0]))
    table = CalibrationTable.parse(content, "The study's calibration table")
    network = form_with(table.weight_levels, problem.networks)
    if job.worker.backend.scheme.bounded_pairs and table.saturates:  # a study of version 0.1
        table = CalibrationTable.parse(content := make(network), "The calibration table")
    return job.context(equalize(network, table.gains), table, problem.capabilities, problem.pins), content


def time_options(
    job: Job, problem: Problem, study: Study, split: Split, evaluator: Evaluator, context: QuantizationContext
) -> SensitivityAnalyzer:
    space = make_space(context, job.experiment.precisions, problem.pins)
    tune = partial(tune_options, evaluator, context, space, problem.budget, split.search, job.say)
    options = study.once_json("options", tune)
    return SensitivityAnalyzer(study, evaluator, context.with_options(options), space, split.search, job.say)


def run_trials(
    job: Job,
    problem: Problem,
    study: Study,
    analyzer: SensitivityAnalyzer,
    evaluator: Evaluator,
    others: Sequence[DeviceWorker],
) -> Searched:
    baseline_ms = study.once_json("anchor", evaluator.baseline_ms)  # the name that stored studies have for it
    loop = Loop(study, analyzer, problem.budget, job.experiment.search, baseline_ms, job.started, job.say)
    stopped = loop.run([evaluator, *map(evaluator.sibling, others)])
    job.stack.enter_context(interrupts.put_off(job.say))
    options = sorted(analyzer.context.capabilities.options)
    return Searched(study.trials(), analyzer.measured, baseline_ms, problem.pins, stopped, options)


def check_short_list(
    job: Job, problem: Problem, split: Split, evaluator: Evaluator, context: QuantizationContext, searched: Searched
) -> Outcome:
    job.say(f"Search ended: {searched.stopped}. Checking the short list on {len(split.held_out)} held-out images")
    floats: list[Precision] = ["fp32"]
    if "fp16" in job.experiment.precisions and not context.overflowing:
        floats.append("fp16")
    eligible = [precision for precision in floats if set(problem.pins.values()) <= {precision}]
    candidates = short_list(searched.trials, context, problem.budget)
    return verify(evaluator, candidates, eligible, split=split, budget=problem.budget, fp16=problem.capabilities.fp16)


def publish(
    job: Job, problem: Problem, stored: StoredStudy, split: Split, searched: Searched, outcome: Outcome, table: bytes
) -> None:
    task = problem.task
    if outcome.winner.candidate.trial is None:  # a plain build won, and its plan needs a table of its own
        table = job.table(task, split, task.prepared, equalize=False)
    if searched.stopped in (Stop.CONVERGED, Stop.TRIAL_LIMIT) and not outcome.failed_trials:
        searched = replace(searched, request=problem.request)
    files = export(job, Evidence(task.name, task.sha256, outcome, task, split, problem.budget, searched), table)
    stored.take_over()
    job.folder.publish(files)
