"""Says why: why a layer is not INT8, and why 8 bits did not pay."""

from collections.abc import Mapping, Sequence
from typing import Any

from mpsearch.config.plan import EIGHT_BIT, PRECISIONS, Plan, Precision
from mpsearch.errors import first_few
from mpsearch.evaluate.budget import Budget, Loss
from mpsearch.evaluate.evaluator import Measurement
from mpsearch.search.predict import CostGraph, LatencyModel, fit_noise
from mpsearch.search.states import Purpose
from mpsearch.search.trial import Trial, measured

NOISY = 0.3  # of the budget: above this, noise is the reason whatever the speed


class LayerReasons:
    def __init__(
        self,
        cost_graph: CostGraph | None,
        trials: Sequence[Trial],
        budget: Budget | None,
        pins: Mapping[str, Precision],
        plan: Plan,
    ) -> None:
        self._cost_graph, self._pins, self._plan = cost_graph, pins, plan
        self._by_latency = bool(budget and budget.latency_ms and budget.loss is None)
        if cost_graph and budget:
            known = measured(trials)
            self._latency = LatencyModel(cost_graph, [(trial.plan, measurement) for trial, measurement in known])
            self._noise = fit_noise(
                cost_graph, [(trial.plan, budget.used(measurement.loss)) for trial, measurement in known]
            )
            self._total = sum(cost_graph.sensitivity.values()) or 1

    def of(self, name: str) -> dict[str, Any]:
        """The layer's share of all INT8 noise, and the reason for its precision."""
        cost_graph, plan = self._cost_graph, self._plan
        if cost_graph is None or name not in cost_graph.space:
            return {"sensitivity": None, "reason": None}
        share = sum(cost_graph.sensitivity[source] for source in cost_graph.sources[name]) / self._total
        return {
            "sensitivity": share,
            "reason": "pinned" if name in self._pins else self._reason(cost_graph, name, plan[name]),
        }

    def savings(self) -> dict[str, float]:
        """For each layer that could be INT8 and is not: the milliseconds that INT8 would save in the layer itself."""
        space = self._cost_graph.space if self._cost_graph else {}
        return {
            name: self._latency.cost(name, precision) - self._latency.cost(name, "int8")
            for name, precision in self._plan.items()
            if precision != "int8" and "int8" in space.get(name, ())
        }

    def _reason(self, cost_graph: CostGraph, name: str, precision: Precision) -> str | None:
        context = cost_graph.context
        if precision == "int8":
            return None
        if precision == "fp32" and context.capabilities.fp16 and name in context.overflowing:
            return context.obstacle(name, "fp16")
        if "int8" not in cost_graph.space[name]:
            return context.obstacle(name, "int8") or "INT8 is not in `precisions`"
        share = sum(self._noise[term] for term in cost_graph.terms[name, "int8"]) ** 0.5
        saving = self._latency.cost(name, precision) - self._latency.cost(name, "int8")
        edges = [edge for edge in cost_graph.edges if name in (edge.source, *edge.readers)]
        converting = sum(map(self._latency.conversion, edges))
        share = 0 if self._by_latency else share
        if share < NOISY and saving <= 0:
            return "INT8 is no faster for it"
        if share < NOISY and saving <= converting:
            return "converting to and from INT8 would cost more than it saves"
        if self._by_latency:
            return "the plan is fast enough without its noise"
        return f"too noisy for what it would save: alone it takes about {share:.0%} of the budget"


def findings(
    cost_graph: CostGraph | None,
    trials: Sequence[Trial],
    budget: Budget | None,
    plan: Plan,
    built: Mapping[str, Precision],
) -> list[str]:
    found = []
    if differing := [name for name in plan if built[name] != plan[name]]:
        shown = ", ".join(f"{name} ({plan[name]} -> {built[name]})" for name in differing[:3])
        found.append(
            f"The runtime built {len(differing)} of {len(plan)} layers in another precision than asked: {shown}."
        )
    if cost_graph is None or budget is None:
        return found
    context = cost_graph.context
    if wide := [name for name in cost_graph.space if context.capabilities.fp16 and name in context.overflowing]:
        found.append(f"Kept out of FP16, since their values are outside its range: {first_few(wide, 6)}.")
    if not any("int8" in choices for choices in cost_graph.space.values()):
        found.append(
            "INT8 was not tried: "
            f"{context.obstacle(next(iter(cost_graph.space)), 'int8') or 'pins or `precisions` rule it out'}."
        )
    uniform = {p: trial for trial in trials for p in PRECISIONS if trial.purpose == Purpose.uniform(p)}
    results = {p: trial.measurement for p, trial in uniform.items() if trial.measurement}
    base: Precision = "fp16" if "fp16" in results else "fp32"
    for precision in EIGHT_BIT:
        name = precision.upper()
        if precision in uniform and uniform[precision].error:
            found.append(f"The all-{name} plan failed: {uniform[precision].error}")
        if not ((low := results.get(precision)) and (high := results.get(base))):
            continue
        if (excess := low.latency.ms / high.latency.ms - 1) > 0:
            found.append(f"{name} everywhere is {excess:.0%} slower than {base.upper()} here. {_why_slower(low, high)}")
        elif budget.used(low.loss) > 1 and not plan.has_eight_bits:
            found.append(
                f"{name} everywhere is faster but {_excess(budget, low.loss)}, and no mix within the budget was faster."
            )
    return found


def _excess(budget: Budget, loss: Loss) -> str:
    """What is furthest over its limit."""
    shares = budget.shares(loss)
    return {
        "loss": f"loses {loss.value:.3g}",
        "class_loss": f"one class loses {max(loss.any_class, loss.worst_class):.3g}",
        "class_share": f"one class loses {max(loss.class_share, loss.worst_class):.0%} of its IoU",
        "values": f"its values are off by {loss.values:.3g}",
    }[max(shares, key=shares.__getitem__)]


def _why_slower(low: Measurement, high: Measurement) -> str:
    extra = {name: ms - high.profile.ms.get(name, 0) for name, ms in low.profile.ms.items()}
    slower = sorted((name for name in extra if extra[name] > 0), key=extra.__getitem__, reverse=True)
    worst = ", ".join(f"{name} (+{extra[name]:.2g} ms)" for name in slower[:3])
    return (
        f"Its conversions take {low.profile.conversions_ms:.3g} ms against {high.profile.conversions_ms:.3g} ms, "
        f"and {len(slower)} layers are slower by {sum(extra[name] for name in slower):.3g} ms in all"
        + (f", most of all {worst}." if worst else ".")
    )
