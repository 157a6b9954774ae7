"""The last word: a short list, fixed beforehand, is timed again and checked on images that the search never saw."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from mpsearch.backends.interface import Kernel
from mpsearch.config.plan import Plan, Precision
from mpsearch.data.split import Split
from mpsearch.errors import BuildError, InputError
from mpsearch.evaluate import jobs
from mpsearch.evaluate.budget import Budget, Loss
from mpsearch.evaluate.evaluator import NOT_A_NUMBER, Evaluator
from mpsearch.evaluate.metrics.interface import Change, Records
from mpsearch.evaluate.trip import Trip, measure_trip
from mpsearch.evaluate.worker import EngineHandle, Latency
from mpsearch.graph.inputs import batch_size, ends, one_image, resample
from mpsearch.graph.prepare import relative_error, run_fp32
from mpsearch.quantize.context import QuantizationContext
from mpsearch.search.states import Goal
from mpsearch.search.trial import Trial, measured

FINAL_ROUNDS = 11
SHORT_LIST = 3
NEAR_TIE = 1.05  # a trial is timed too briefly to tell plans this close apart
WORTH_LEAVING_PLAIN = 0.01  # the gain over a plain build, below which that is taken


@dataclass(frozen=True)
class Candidate:
    name: str
    context: QuantizationContext
    plan: Plan
    trial: int | None = None


@dataclass(frozen=True)
class Checked:
    """A candidate with its measurements. The fields from `files` on are filled for the winner alone."""

    candidate: Candidate
    latency: Latency | None = None
    loss: Loss | None = None  # on all images
    held_out: Loss | None = None
    at_ends: Mapping[str, Loss] = field(default_factory=dict)  # of a shape range, on held-out images
    error: str | None = None
    records: Records = ()
    files: Mapping[str, bytes | str] = field(default_factory=dict)  # the graph, the engine, and what goes with them
    kernels: Sequence[Kernel] = ()
    range_errors: Mapping[str, float] = field(default_factory=dict)
    changes: Sequence[Change] = ()
    trip: Trip | None = None  # on a GPU

    @property
    def losses(self) -> list[Loss]:
        """All that the budget holds for."""
        return [loss for loss in (self.loss, self.held_out, *self.at_ends.values()) if loss]

    def meets(self, budget: Budget) -> bool:
        fast = self.latency is None or budget.fast_enough(self.latency.ms)
        return fast and all(budget.used(loss, margin=0) <= 1 for loss in self.losses)


@dataclass(frozen=True)
class Outcome:
    winner: Checked
    plain: Mapping[Precision, Checked]
    rejected: Sequence[Checked] = ()
    reference: Records = ()  # FP32's, of all images

    @property
    def failed_trials(self) -> list[Checked]:
        """Plans that ran in the search and not in the check. Something else went wrong, so it is worth repeating."""
        return [result for result in self.rejected if result.error and result.candidate.trial is not None]


def short_list(trials: Sequence[Trial], context: QuantizationContext, budget: Budget) -> list[Candidate]:
    """The fastest plan within the budget and any that may be as fast, then ones that are clearly safer, and last the
    fastest without 8 bits. For a latency, the most accurate ones that are that fast come first."""
    passing = [(trial, m.latency.ms, budget.used(m.loss)) for trial, m in measured(trials) if trial.passes(budget)]
    chosen = [trial for trial, ms, _ in passing[:SHORT_LIST] if ms <= NEAR_TIE * passing[0][1]]
    safer: list[Trial] = []
    ceiling = np.inf
    for trial, _, used in passing:
        if used < ceiling and len(safer) < SHORT_LIST:
            safer.append(trial)
            ceiling = used - 0.08
    # Among floats, a layer is not moved to FP32 for a gain that may be noise.
    bonus = {Goal.UNIFORM: 2 * WORTH_LEAVING_PLAIN}
    ranked = sorted(passing, key=lambda row: row[1] * (1 - bonus.get(row[0].purpose.goal, 0)))
    floats = [trial for trial, *_ in ranked if not trial.plan.has_eight_bits]
    last = floats[:1] or [trial for trial, *_ in sorted(passing, key=lambda row: row[2])[:1]]
    if not passing:  # as pins may have it: the nearest is exported, and called over the budget
        last = [trial for trial, _ in sorted(measured(trials), key=lambda pair: budget.used(pair[1].loss))[:1]]
    others = [*(trial for trial in chosen + safer if trial not in floats), *last]
    accurate = _most_accurate(trials, budget)
    listed = {trial.number: trial for trial in (*accurate, *(others[:1] + last if accurate else others))}
    return [Candidate(f"trial {trial.number}", context, trial.plan, trial.number) for trial in listed.values()]


def _most_accurate(trials: Sequence[Trial], budget: Budget) -> list[Trial]:
    """For a latency: the most accurate plan that may be that fast, then ever faster ones."""
    chosen, ceiling = [], NEAR_TIE * (budget.latency_ms or 0)
    for trial, found in sorted(measured(trials), key=lambda pair: pair[1].loss.risk):
        if trial.passes(budget) and found.latency.ms <= ceiling:
            chosen.append(trial)
            ceiling = found.latency.ms
    return chosen[: SHORT_LIST + 1]


def verify(
    evaluator: Evaluator,
    candidates: Sequence[Candidate],
    eligible: Collection[Precision],
    *,
    split: Split,
    budget: Budget | None,
    fp16: bool,
) -> Outcome:
    """Picks the fastest that passes, among the candidates and those plain builds that are `eligible`, or else the
    one that comes nearest. For a latency, the first in the order of accuracy that meets it goes before them.
    Without a budget, any that runs passes."""
    task = evaluator.task
    precisions: list[Precision] = ["fp32", "fp16"] if fp16 else ["fp32"]
    plains = {p: Candidate(f"plain {p.upper()}", *evaluator.plain(p)) for p in precisions}
    with ExitStack() as stack:
        engines: dict[str, EngineHandle] = {}
        results: dict[str, Checked] = {}
        for candidate in (*plains.values(), *candidates):
            engine = evaluator.baseline
            if candidate is not plains["fp32"]:
                engine = stack.enter_context(evaluator.build(candidate.context, candidate.plan, candidate.name))
            try:
                engine.do(jobs.kernels, task.feed)
                engines[candidate.name] = engine
            except BuildError as error:
                results[candidate.name] = Checked(candidate, error=str(error))
        times = dict(zip(engines, evaluator.worker.time(list(engines.values()), task.feed, FINAL_ROUNDS), strict=True))

        def check(candidate: Candidate) -> Checked:
            if candidate.name not in results:
                results[candidate.name] = _score(
                    evaluator, candidate, engines[candidate.name], Latency.of(times[candidate.name]), split
                )
            return results[candidate.name]

        def won_by(winner: Checked) -> Outcome:
            reference = evaluator.reference(range(len(task.samples)))
            return Outcome(winner, {p: check(candidate) for p, candidate in plains.items()}, rejected, reference)

        runners = [*candidates, *(candidate for p, candidate in plains.items() if p in eligible)]
        runners = [candidate for candidate in runners if candidate.name in engines]
        accurate = sorted(runners, key=lambda c: (c.plan.has_eight_bits, c is not plains["fp32"]))
        head_start = {candidate.name: 1 - WORTH_LEAVING_PLAIN for candidate in plains.values()}
        runners.sort(key=lambda c: np.median(times[c.name] / times["plain FP32"]) * head_start.get(c.name, 1))
        if budget and budget.latency_ms:
            fast = [candidate for candidate in accurate if budget.fast_enough(float(np.median(times[candidate.name])))]
            runners = fast + [candidate for candidate in runners if candidate not in fast]
        rejected = [result for result in results.values() if result.candidate in candidates]
        for candidate in runners:
            result = check(candidate)
            if result.losses and (budget is None or all(budget.used(loss, margin=0) <= 1 for loss in result.losses)):
                result = _examine(evaluator, result, engines[candidate.name])
                if not result.error:
                    return won_by(result)
            rejected.append(result)
        if budget and (scored := [result for result in rejected if result.losses and not result.error]):
            nearest = min(scored, key=lambda result: max(budget.used(loss, margin=0) for loss in result.losses))
            result = _examine(evaluator, nearest, engines[nearest.candidate.name])
            rejected = [other for other in rejected if other is not nearest]
            if not result.error:
                return won_by(result)
            rejected.append(result)
    if failure := next((result.error for result in rejected if result.error), None):
        raise BuildError(f"The plan failed on {evaluator.worker.info}: {failure}")
    raise InputError("No plan with these pins could be measured. Pin fewer layers, or raise search.trials.")


def _score(evaluator: Evaluator, candidate: Candidate, engine: EngineHandle, latency: Latency, split: Split) -> Checked:
    everything = range(len(evaluator.task.samples))
    unseen = split.held_out or everything
    try:
        records = evaluator.records(engine, everything)
        at_ends = {name: end.loss(unseen, end.records(engine, unseen)) for name, end in evaluator.ends.items()}
    except BuildError as error:
        return Checked(candidate, latency, error=str(error))
    held_out = evaluator.loss(unseen, [records[index] for index in unseen]) if split.held_out else None
    result = Checked(candidate, latency, evaluator.loss(everything, records), held_out, at_ends, records=records)
    return result if all(loss.is_finite for loss in result.losses) else Checked(candidate, latency, error=NOT_A_NUMBER)


def _examine(evaluator: Evaluator, result: Checked, engine: EngineHandle) -> Checked:
    """Runs a dynamic model at both ends of its range, and gathers what the report shows of a winner."""
    task, errors = evaluator.task, {}
    try:
        for end, shapes in ends(task.prepared.inputs).items() if len(ends(task.prepared.inputs)) > 1 else ():
            feed = resample(task.feed, shapes)
            found, expected = engine.do(jobs.run, feed), run_fp32(task.prepared, feed)
            errors[end] = max(relative_error(found[name], values) for name, values in expected.items())
    except BuildError as error:
        return replace(result, error=str(error))

    def run(image: int) -> Mapping[str, np.ndarray]:
        return one_image(engine.do(jobs.run, task.samples.feed([image])), 0, batch_size(task.prepared.inputs))

    changes, kernels = task.metric.most_changed(result.records, run), engine.do(jobs.kernels, task.feed)
    trip = measure_trip(task, engine) if evaluator.worker.provider.on_gpu else None
    return replace(result, files=engine.files(), kernels=kernels, range_errors=errors, changes=changes, trip=trip)
