"""Which trials go into the last check. The list is fixed before any held-out image is scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpsearch.config.plan import Plan
from mpsearch.evaluate.budget import Budget
from mpsearch.quantize.context import QuantizationContext
from mpsearch.search.states import Goal
from mpsearch.search.trial import Trial, measured

SHORT_LIST = 3
NEAR_TIE = 1.05  # a trial is timed too briefly to tell plans this close apart
WORTH_LEAVING_PLAIN = 0.01  # the gain over a plain build, below which that is taken


@dataclass(frozen=True)
class Candidate:
    name: str
    context: QuantizationContext
    plan: Plan
    trial: int | None = None
    reserve: bool = False  # it is clearly slower than another, and is built only if no faster one wins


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
    slower = {trial.number for trial, ms, _ in passing if ms > NEAR_TIE * passing[0][1] and not budget.latency_ms}
    return [Candidate(f"trial {n}", context, trial.plan, n, reserve=n in slower) for n, trial in listed.items()]


def _most_accurate(trials: Sequence[Trial], budget: Budget) -> list[Trial]:
    """For a latency: the most accurate plan that may be that fast, then ever faster ones."""
    chosen, ceiling = [], NEAR_TIE * (budget.latency_ms or 0)
    for trial, found in sorted(measured(trials), key=lambda pair: pair[1].loss.risk):
        if trial.passes(budget) and found.latency.ms <= ceiling:
            chosen.append(trial)
            ceiling = found.latency.ms
    return chosen[: SHORT_LIST + 1]
