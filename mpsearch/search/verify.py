"""The last word: the short list is timed again and checked on images that the search never saw."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from mpsearch.backends.interface import Kernel
from mpsearch.config.plan import Precision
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
from mpsearch.search.short_list import WORTH_LEAVING_PLAIN, Candidate

FINAL_ROUNDS = 11


@dataclass(frozen=True)
class Checked:
    """A candidate with its measurements. The fields from `files` on are filled for the winner alone."""

    candidate: Candidate
    latency: Latency | None = None
    loss: Loss | None = None  # on all images, unless the held-out ones have ruled it out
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

    def accurate_enough(self, budget: Budget) -> bool:
        return all(budget.used(loss, margin=0) <= 1 for loss in self.losses)

    def meets(self, budget: Budget) -> bool:
        fast = self.latency is None or budget.fast_enough(self.latency.ms)
        return fast and self.accurate_enough(budget)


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
    with ExitStack() as stack:
        final = _Final(evaluator, stack, split, ["fp32", "fp16"] if fp16 else ["fp32"])
        plains = [candidate for precision, candidate in final.plains.items() if precision in eligible]
        first = [candidate for candidate in candidates if not candidate.reserve]
        if len(first) < len(candidates):  # a reserve may still beat a plain build, so none of those wins yet
            ahead = takewhile(lambda candidate: candidate not in plains, final.ranked([*first, *plains], budget))
            if outcome := final.first_to_pass(ahead, budget):
                return outcome
        if outcome := final.first_to_pass(final.ranked([*candidates, *plains], budget), budget):
            return outcome
        if budget and (outcome := final.nearest(budget)):
            return outcome
    if failure := next((result.error for result in final.rejected.values() if result.error), None):
        raise BuildError(f"The plan failed on {evaluator.worker.info}: {failure}")
    raise InputError("No plan with these pins could be measured. Pin fewer layers, or raise search.trials.")


class _Final:
    """The engines of the last check, and what is known of each. All are by the candidate's name."""

    def __init__(self, evaluator: Evaluator, stack: ExitStack, split: Split, floats: Sequence[Precision]) -> None:
        self._evaluator, self._stack, self._split = evaluator, stack, split
        self.plains = {p: Candidate(f"plain {p.upper()}", *evaluator.plain(p)) for p in floats}
        self.rejected: dict[str, Checked] = {}
        self._engines: dict[str, EngineHandle] = {}
        self._results: dict[str, Checked] = {}
        self._times: dict[str, np.ndarray] = {}

    def _load(self, candidate: Candidate) -> None:
        engine = self._evaluator.baseline
        if candidate is not self.plains["fp32"]:
            engine = self._stack.enter_context(self._evaluator.build(candidate.context, candidate.plan, candidate.name))
        try:
            engine.do(jobs.kernels, self._evaluator.task.feed)
            self._engines[candidate.name] = engine
        except BuildError as error:
            self._results[candidate.name] = Checked(candidate, error=str(error))
            if candidate not in self.plains.values():
                self.rejected[candidate.name] = self._results[candidate.name]

    def ranked(self, candidates: Sequence[Candidate], budget: Budget | None) -> list[Candidate]:
        """Those that are still in the running, the best first, after timing them together with the plain builds."""
        for candidate in (*self.plains.values(), *candidates):
            if candidate.name not in self._engines and candidate.name not in self._results:
                self._load(candidate)
        engines = {name: engine for name, engine in self._engines.items() if name not in self.rejected}
        rounds = self._evaluator.worker.time(list(engines.values()), self._evaluator.task.feed, FINAL_ROUNDS)
        times = self._times = dict(zip(engines, rounds, strict=True))
        runners = [candidate for candidate in candidates if candidate.name in engines]
        accurate = sorted(runners, key=lambda c: (c.plan.has_eight_bits, c is not self.plains["fp32"]))
        head_start = {candidate.name: 1 - WORTH_LEAVING_PLAIN for candidate in self.plains.values()}
        runners.sort(key=lambda c: np.median(times[c.name] / times["plain FP32"]) * head_start.get(c.name, 1))
        if budget and budget.latency_ms:
            fast = [candidate for candidate in accurate if budget.fast_enough(float(np.median(times[candidate.name])))]
            return fast + [candidate for candidate in runners if candidate not in fast]
        return runners

    def first_to_pass(self, ranked: Iterable[Candidate], budget: Budget | None) -> Outcome | None:
        for candidate in ranked:
            self._evaluator.worker.progress.say(f"Scoring {candidate.name}")
            result = self._check(candidate, budget)
            if not result.losses or (budget and not result.accurate_enough(budget)):
                self.rejected[candidate.name] = result
            elif outcome := self._crown(result):
                return outcome
        return None

    def nearest(self, budget: Budget) -> Outcome | None:
        """Of those that miss the budget."""
        results = [self._check(result.candidate) for result in self.rejected.values() if not result.error]
        if not (scored := [result for result in results if result.losses]):
            return None
        return self._crown(min(scored, key=lambda result: max(budget.used(loss, margin=0) for loss in result.losses)))

    def _check(self, candidate: Candidate, budget: Budget | None = None) -> Checked:
        """The held-out images come first. If they miss this budget, the others are not run."""
        evaluator, name = self._evaluator, candidate.name
        if (result := self._results.get(name)) is None:
            timed = Checked(candidate, Latency.of(self._times[name]))
            result = _scored(_on_held_out, evaluator, timed, self._engines[name], self._split)
        if not (result.error or result.loss) and (budget is None or result.accurate_enough(budget)):
            result = _scored(_on_all, evaluator, result, self._engines[name], self._split)
        self._results[name] = result
        return result

    def _crown(self, result: Checked) -> Outcome | None:
        """Rejects it instead if it fails as it is examined."""
        evaluator, name = self._evaluator, result.candidate.name
        for other, engine in self._engines.items():  # a CPU builds the same again, should one be needed after all
            if other != name and engine is not evaluator.baseline and not evaluator.worker.provider.on_gpu:
                evaluator.worker.unload(engine.number)
        result = _examine(evaluator, result, self._engines[name])
        self.rejected.pop(name, None)
        if result.error:
            self.rejected[name] = result
            return None
        plain = {precision: self._check(candidate) for precision, candidate in self.plains.items()}
        return Outcome(
            result, plain, [*self.rejected.values()], evaluator.reference(range(len(evaluator.task.samples)))
        )


def _on_held_out(evaluator: Evaluator, result: Checked, engine: EngineHandle, split: Split) -> Checked:
    unseen = split.held_out or range(len(evaluator.task.samples))
    records = evaluator.records(engine, split.held_out) if split.held_out else []
    at_ends = {name: end.loss(unseen, end.records(engine, unseen)) for name, end in evaluator.ends.items()}
    held_out = evaluator.loss(unseen, records) if split.held_out else None
    return replace(result, held_out=held_out, at_ends=at_ends, records=records)


def _on_all(evaluator: Evaluator, result: Checked, engine: EngineHandle, split: Split) -> Checked:
    everything, known = range(len(evaluator.task.samples)), dict(zip(split.held_out, result.records, strict=True))
    if rest := [index for index in everything if index not in known]:
        known.update(zip(rest, evaluator.records(engine, rest), strict=True))
    records = [known[index] for index in everything]
    return replace(result, loss=evaluator.loss(everything, records), records=records)


def _scored(
    step: Callable[..., Checked], evaluator: Evaluator, result: Checked, engine: EngineHandle, split: Split
) -> Checked:
    try:
        result = step(evaluator, result, engine, split)
    except BuildError as error:
        return Checked(result.candidate, result.latency, error=str(error))
    finite = all(loss.is_finite for loss in result.losses)
    return result if finite else Checked(result.candidate, result.latency, error=NOT_A_NUMBER)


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
