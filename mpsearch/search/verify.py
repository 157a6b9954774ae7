"""The last word: a short list, fixed beforehand, is timed again and checked on images that the search never saw."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from mpsearch.data.metrics import AGAINST_FP32, MeanIoU
from mpsearch.data.score import Loss
from mpsearch.data.split import Split
from mpsearch.errors import BuildError, InputError
from mpsearch.model.inputs import batch_size, ends, resample
from mpsearch.model.prepare import relative_error, run_fp32
from mpsearch.plan import UNIFORM, Plan, Precision
from mpsearch.quantize.placement import Layout
from mpsearch.search.budget import Budget
from mpsearch.search.judge import Judge
from mpsearch.search.trial import Trial, measured
from mpsearch.targets import jobs
from mpsearch.targets.base import Kernel
from mpsearch.targets.bench import Built, Latency

FINAL_ROUNDS = 11
SHORT_LIST = 3
NEAR_TIE = 1.05  # a trial is timed too briefly to tell plans this close apart
MIN_GAIN = 0.01  # over a plain build, below which the plain one is taken
WORST_IMAGES = 4


@dataclass(frozen=True)
class Candidate:
    name: str
    layout: Layout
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
    tallies: np.ndarray | None = None
    files: Mapping[str, bytes | str] = field(default_factory=dict)  # the engine, and what goes with it
    kernels: Sequence[Kernel] = ()
    range_errors: Mapping[str, float] = field(default_factory=dict)
    worst_masks: Mapping[tuple[int, int], np.ndarray] = field(default_factory=dict)  # by image and output

    @property
    def losses(self) -> list[Loss]:
        """All that the budget holds for."""
        return [loss for loss in (self.loss, self.held_out, *self.at_ends.values()) if loss]


@dataclass(frozen=True)
class Outcome:
    winner: Checked
    plain: Mapping[Precision, Checked]
    rejected: Sequence[Checked] = ()

    @property
    def failed_trials(self) -> list[Checked]:
        """Plans that ran in the search and not in the check. Something else went wrong, so it is worth repeating."""
        return [result for result in self.rejected if result.error and result.candidate.trial is not None]


def short_list(trials: Sequence[Trial], layout: Layout, budget: Budget) -> list[Candidate]:
    """The fastest plan within the budget and any that may be as fast, then ones that are clearly safer, and last the
    fastest without 8 bits."""
    passing = [(trial, m.latency.ms, budget.used(m.loss)) for trial, m in measured(trials) if trial.passes(budget)]
    chosen = [trial for trial, ms, _ in passing[:SHORT_LIST] if ms <= NEAR_TIE * passing[0][1]]
    safer: list[Trial] = []
    ceiling = np.inf
    for trial, _, used in passing:
        if used < ceiling and len(safer) < SHORT_LIST:
            safer.append(trial)
            ceiling = used - 0.08
    # Among floats, a layer is not moved to FP32 for a gain that may be noise.
    ranked = sorted(passing, key=lambda row: row[1] * (1 - 2 * MIN_GAIN * (row[0].purpose in UNIFORM.values())))
    floats = [trial for trial, *_ in ranked if not trial.plan.has_eight_bits]
    last = floats[:1] or [trial for trial, *_ in sorted(passing, key=lambda row: row[2])[:1]]
    if not passing:  # as pins may have it: the nearest is exported, and called over the budget
        last = [trial for trial, _ in sorted(measured(trials), key=lambda pair: budget.used(pair[1].loss))[:1]]
    listed = {trial.number: trial for trial in (*(t for t in chosen + safer if t not in floats), *last)}
    return [Candidate(f"trial {trial.number}", layout, trial.plan, trial.number) for trial in listed.values()]


def verify(
    judge: Judge,
    candidates: Sequence[Candidate],
    eligible: Collection[Precision],
    *,
    split: Split,
    budget: Budget | None,
    fp16: bool,
) -> Outcome:
    """Picks the fastest that passes, among the candidates and those plain builds that are `eligible`, or else the
    one that comes nearest. Without a budget, any that runs passes."""
    task = judge.task
    precisions: list[Precision] = ["fp32", "fp16"] if fp16 else ["fp32"]
    plains = {p: Candidate(f"plain {p.upper()}", *judge.plain(p)) for p in precisions}
    with ExitStack() as stack:
        engines: dict[str, Built] = {}
        results: dict[str, Checked] = {}
        for candidate in (*plains.values(), *candidates):
            engine = (
                judge.anchor
                if candidate is plains["fp32"]
                else stack.enter_context(judge.build(candidate.layout, candidate.plan, candidate.name))
            )
            try:
                engine.do(jobs.kernels, task.feed)
                engines[candidate.name] = engine
            except BuildError as error:
                results[candidate.name] = Checked(candidate, error=str(error))
        times = dict(zip(engines, judge.bench.time(list(engines.values()), task.feed, FINAL_ROUNDS), strict=True))

        def check(candidate: Candidate) -> Checked:
            if candidate.name not in results:
                results[candidate.name] = _score(
                    judge, candidate, engines[candidate.name], Latency.of(times[candidate.name]), split
                )
            return results[candidate.name]

        runners = [*candidates, *(candidate for p, candidate in plains.items() if p in eligible)]
        runners = [candidate for candidate in runners if candidate.name in engines]
        runners.sort(
            key=lambda c: np.median(times[c.name] / times["plain FP32"]) * (1 - MIN_GAIN * (c not in candidates))
        )
        rejected = [result for result in results.values() if result.candidate in candidates]
        for candidate in runners:
            result = check(candidate)
            if result.losses and (budget is None or all(budget.used(loss, margin=0) <= 1 for loss in result.losses)):
                result = _examine(judge, result, engines[candidate.name])
                if not result.error:
                    return Outcome(result, {p: check(c) for p, c in plains.items()}, rejected)
            rejected.append(result)
        if budget and (scored := [result for result in rejected if result.losses and not result.error]):
            nearest = min(scored, key=lambda result: max(budget.used(loss, margin=0) for loss in result.losses))
            result = _examine(judge, nearest, engines[nearest.candidate.name])
            rejected = [other for other in rejected if other is not nearest]
            if not result.error:
                return Outcome(result, {p: check(c) for p, c in plains.items()}, rejected)
            rejected.append(result)
    if failure := next((result.error for result in rejected if result.error), None):
        raise BuildError(f"The plan failed on {judge.bench.info}: {failure}")
    raise InputError("No plan with these pins could be measured. Pin fewer layers, or raise search.trials.")


def _score(judge: Judge, candidate: Candidate, engine: Built, latency: Latency, split: Split) -> Checked:
    metric, everything = judge.task.metric, range(len(judge.task.samples))
    reference = judge.reference(everything)
    try:
        tallies = reference if engine is judge.truth else judge.tallies(engine, everything)
        at_ends = {name: end.loss(engine, split.held_out or everything) for name, end in judge.ends.items()}
    except BuildError as error:
        return Checked(candidate, latency, error=str(error))
    held_out = metric.loss(split.held_out, tallies[split.held_out]) if split.held_out else None
    return Checked(candidate, latency, metric.loss(everything, tallies), held_out, at_ends, tallies=tallies)


def _examine(judge: Judge, result: Checked, engine: Built) -> Checked:
    """Runs a dynamic model at both ends of its range, and gathers what the report shows of a winner."""
    task, metric = judge.task, judge.task.metric
    errors, masks = {}, {}
    try:
        for end, shapes in ends(task.plain.inputs).items() if len(ends(task.plain.inputs)) > 1 else ():
            feed = resample(task.feed, shapes)
            found, expected = engine.do(jobs.run, feed), run_fp32(task.plain, feed)
            errors[end] = max(relative_error(found[name], values) for name, values in expected.items())
    except BuildError as error:
        return replace(result, error=str(error))
    if isinstance(metric, MeanIoU) and result.tallies is not None:
        both, truth, _ = result.tallies[:, :, AGAINST_FP32].sum(-1).transpose(2, 0, 1)
        changed = (truth - both) / np.maximum(truth, 1)
        for image, output in zip(
            *np.unravel_index(np.argsort(-changed, axis=None)[:WORST_IMAGES], changed.shape), strict=True
        ):
            values = engine.do(jobs.run, task.samples.feed([image]))[metric.outputs[output].name]
            masks[int(image), int(output)] = metric.outputs[output].labels(
                values[0] if values.ndim > 2 and batch_size(task.plain.inputs) > 1 else values
            )
    kernels = engine.do(jobs.kernels, task.feed)
    return replace(result, files=engine.do(jobs.files), kernels=kernels, range_errors=errors, worst_masks=masks)
