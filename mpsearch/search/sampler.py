"""The default sampler: the uniform plans, then the integer program's, until it expects no more gain."""

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from mpsearch.config.plan import Plan
from mpsearch.errors import BuildError
from mpsearch.evaluate.budget import MARGIN, Budget, Loss
from mpsearch.search.analyzer import SensitivityAnalyzer
from mpsearch.search.predict import LatencyModel, fit_noise
from mpsearch.search.program import solve
from mpsearch.search.short_list import NEAR_TIE
from mpsearch.search.space import uniform_plans
from mpsearch.search.states import Goal, Purpose
from mpsearch.search.trial import Trial, measured, parameter

# The predicted gain, as a share of the best latency. It grows by as much with each aimed trial after the second.
WORTH_A_TRIAL = 0.005
PATIENCE = 5  # trials in a row that bring no faster plan within the budget
AIM = 0.985  # of the budget
LATENCY_AIMS = (0.99, 0.9)  # of max_latency_ms
FRONT = (0.8, 0.55, 1.5)  # further aims: two safer plans to fall back on, and one that shows what more budget buys


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    purpose: Purpose


class GuidedSampler(optuna.samplers.BaseSampler):
    """Optuna cannot be told that a sampler has run out of ideas, so set `proposal` from `propose` before each trial."""

    def __init__(self, analyzer: SensitivityAnalyzer, budget: Budget, *, screens: bool) -> None:
        """With `screens`, an INT8 plan is scored on the gated graph before it is proposed."""
        self._analyzer, self._budget = analyzer, budget
        self._screen = analyzer.gated.loss if analyzer.gated and screens else None
        self._screened: dict[Plan, float] = {}
        self.proposal: Proposal | None = None

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {parameter(name): CategoricalDistribution(choices) for name, choices in self._analyzer.space.items()}

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, Any]) -> dict[str, Any]:
        return {parameter(name): precision for name, precision in self.proposal.plan.items()} if self.proposal else {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> Any:
        return param_distribution.choices[0]

    def next_uniform(self, trials: Sequence[Trial], running: Sequence[Plan]) -> Proposal | None:
        """Every sampler begins with the uniform plans. FP32's is not worth a slow build once FP16's passes."""
        plans, seen = uniform_plans(self._analyzer.space), {trial.plan for trial in trials} | set(running)
        if self._analyzer.slow_builds and any(t.plan == plans.get("fp16") and t.passes(self._budget) for t in trials):
            plans.pop("fp32", None)
        return next((Proposal(plan, Purpose.uniform(p)) for p, plan in plans.items() if plan not in seen), None)

    def propose(self, trials: Sequence[Trial], running: Sequence[Plan]) -> Proposal | None:
        budget, known = self._budget, measured(trials)
        if self.next_uniform(trials, ()) or not known:
            return None  # another worker is still measuring what the models are fitted on
        latency = LatencyModel(self._analyzer.cost_graph(), [(trial.plan, measurement) for trial, measurement in known])
        if budget.latency_ms is not None:
            proposal = self._for_latency(budget.latency_ms, latency, trials, running)
            if proposal or any(trial.meets(budget) for trial in trials):
                return proposal
        return self._for_loss(latency, trials, running)  # which is also the nearest to a latency that cannot be met

    def _for_latency(
        self, limit: float, latency: LatencyModel, trials: Sequence[Trial], running: Sequence[Plan]
    ) -> Proposal | None:
        """The least noisy plan that is fast enough, and then a faster one, in case the last timing is less kind."""
        known, graph = measured(trials), self._analyzer.cost_graph()
        if any(set(t.plan.values()) == {"fp32"} and m.latency.ms <= LATENCY_AIMS[-1] * limit for t, m in known):
            return None
        scale = Budget(max(m.loss.risk[0] for _, m in known) / 2 or 1)
        noise = fit_noise(graph, [(trial.plan, scale.used(m.loss)) for trial, m in known])
        nearest, at = min(known, key=lambda pair: abs(pair[1].latency.ms - limit))
        offset, times = at.latency.ms - latency.predict(nearest.plan), {t.plan: m.latency.ms for t, m in known}
        failed = [trial.plan for trial in trials if trial.error]
        for share in LATENCY_AIMS:
            purpose = Purpose(Goal.BUDGET, f"{share * limit:.4g} ms")
            tried = [times.get(trial.plan, math.inf) for trial in trials if trial.purpose == purpose]
            if len(tried) >= PATIENCE or (share != LATENCY_AIMS[0] and min(tried, default=math.inf) <= limit):
                continue
            for aim in share * limit * 0.97 ** np.arange(6):
                plan = solve(graph, latency, noise, 1, taken=running, failed=failed, max_ms=aim - offset)
                if plan is None or times.get(plan, math.inf) <= limit:
                    break
                if plan not in times:
                    return Proposal(plan, purpose)
        return None

    def _for_loss(self, latency: LatencyModel, trials: Sequence[Trial], running: Sequence[Plan]) -> Proposal | None:
        budget, known = self._budget, measured(trials)
        passing = [(trial, measurement) for trial, measurement in known if trial.passes(budget)]
        best = next(iter(passing), None)
        # The fastest of these may owe its place to a lucky timing, so a new plan has to promise more than any of them.
        ties = [latency.predict(t.plan) for t, m in passing if m.latency.ms <= NEAR_TIE * passing[0][1].latency.ms]
        purpose = Purpose(Goal.BUDGET, str(budget))
        misses = [t for t in trials if t.purpose == purpose and (best is None or t.number > best[0].number)]
        settled = {trial.plan: trial for trial in trials if not self._worth_finishing(trial)}

        aim = AIM * 0.975 ** sum(not trial.passes(budget) for trial in misses)
        worth = WORTH_A_TRIAL * max(1, sum(trial.purpose == purpose for trial in trials) - 1)
        for _ in range(8 if len(misses) < PATIENCE else 0):
            plan = self._solve(latency, trials, running, aim)
            if plan is None or (best and min(ties) - latency.predict(plan) < worth * best[1].latency.ms):
                break
            if plan not in settled and self._survives_screen(plan, trials):
                return Proposal(plan, purpose)
            if plan in settled and settled[plan].passes(budget):
                break
            aim *= 0.95 if plan in settled else 1
        if budget.latency_ms or (best and best[0] is known[0][0] and not best[0].plan.has_eight_bits):
            return None  # where 8 bits do not pay there is no front to draw
        for share in FRONT[:1] if self._analyzer.slow_builds else FRONT:
            label = Purpose(Goal.EXPLORE, f"{share:.0%} of {budget.loss:g}")
            if not any(trial.purpose == label for trial in trials):
                plan = self._solve(latency, trials, (), share)
                if plan is not None and plan not in settled and plan not in running:
                    return Proposal(plan, label)
        return None

    def _worth_finishing(self, trial: Trial) -> bool:
        """Whether it stopped early under another budget, and this one leaves its fate open."""
        if not (found := trial.measurement) or trial.passes(self._budget):
            return False
        partial = found.stopped_early or found.loss.images < len(self._analyzer.images)
        return partial and not self._budget.hopeless(found.loss)

    def _solve(
        self, latency: LatencyModel, trials: Sequence[Trial], running: Sequence[Plan], aim: float
    ) -> Plan | None:
        observed = self._screened | {trial.plan: self._expected(m.loss) for trial, m in measured(trials)}
        graph, failed = self._analyzer.cost_graph(), [trial.plan for trial in trials if trial.error]
        return solve(graph, latency, fit_noise(graph, list(observed.items())), aim**2, taken=running, failed=failed)

    def _expected(self, loss: Loss) -> float:
        """The share of the budget that it would use, with the narrower margin that all images give."""
        return self._budget.used(loss, MARGIN * math.sqrt(loss.images / len(self._analyzer.images)))

    def _survives_screen(self, plan: Plan, trials: Sequence[Trial]) -> bool:
        """Screening ends if it turns out to take longer than a trial."""
        if self._screen and plan not in self._screened and "int8" in plan.values() and "fp8" not in plan.values():
            started = time.monotonic()
            with suppress(BuildError):
                self._screened[plan] = self._budget.used(self._screen(plan))
            usual = statistics.median(trial.times.get("measuring_seconds", 0) for trial in trials)
            if len(self._screened) > 1 and time.monotonic() - started > usual:  # the first one builds the graph
                self._screen = None
        return self._screened.get(plan, 0) <= 1
