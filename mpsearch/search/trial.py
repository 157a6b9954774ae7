"""A finished trial, as it is stored in Optuna and read back."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optuna.trial import FrozenTrial

from mpsearch.config.plan import Plan, describe
from mpsearch.evaluate.attribution import Profile
from mpsearch.evaluate.budget import Budget, Loss, shown
from mpsearch.evaluate.evaluator import Measurement
from mpsearch.evaluate.worker import Latency
from mpsearch.files import digest
from mpsearch.search.states import Purpose

MAX_PARAMETER = 512  # characters in Optuna's column
# The keys of a stored measurement. Renaming a field must not rename these.
STORED = {
    "latency": ("ms", "low", "high"),
    "profile": ("built", "ms", "conversions_ms", "crossing_ms", "shortest_ms"),
    "loss": (
        *("value", "low", "high", "error", "images", "outputs", "label_free", "with_masks", "score", "fp32_score"),
        *(key + end for key in ("worst_class", "any_class", "class_share", "values") for end in ("", "_error")),
    ),
}


def parameter(layer: str) -> str:
    """The name under which Optuna stores this layer's precision."""
    return layer if len(layer) <= MAX_PARAMETER else f"{layer[: MAX_PARAMETER - 32]}...{digest(layer)[:16]}"


def plan_of(trial: FrozenTrial) -> Plan:
    long_names = trial.user_attrs.get("long_names", {})
    return Plan({long_names.get(name, name): precision for name, precision in trial.params.items()})


def stored(measurement: Measurement) -> dict[str, Any]:
    parts = {part: {key: getattr(getattr(measurement, part), key) for key in keys} for part, keys in STORED.items()}
    return parts | {"stopped_early": measurement.stopped_early}


@dataclass(frozen=True)
class Trial:
    number: int
    plan: Plan
    purpose: Purpose
    measurement: Measurement | None
    error: str | None
    # `seconds` from the start of its command to its end, and its own `planning_seconds` and `measuring_seconds`
    times: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def parse(cls, trial: FrozenTrial) -> "Trial":
        notes, measurement = trial.user_attrs, None
        if trial.values:
            own = notes["measurement"]
            parts = Latency(**own["latency"]), Loss(**own["loss"]), Profile(**own["profile"])
            measurement = Measurement(*parts, own["stopped_early"])
        purpose = Purpose.parse(notes.get("purpose", ""))
        return cls(trial.number, plan_of(trial), purpose, measurement, notes.get("error"), notes.get("times", {}))

    def passes(self, budget: Budget) -> bool:
        found = self.measurement
        return found is not None and not found.stopped_early and budget.used(found.loss) <= 1

    def meets(self, budget: Budget) -> bool:
        """Whether it passes, and is as fast as was asked."""
        return self.passes(budget) and self.measurement is not None and budget.fast_enough(self.measurement.latency.ms)

    def line(self, budget: Budget) -> str:
        result = f"failed: {self.error}"
        if found := self.measurement:
            verdict = "ok" if self.passes(budget) else "over" if budget.used(found.loss, 0) > 1 else "too close"
            verdict = f"over after {found.loss.images} images" if found.stopped_early else verdict
            verdict = verdict if budget.fast_enough(found.latency.ms) else f"{verdict}, too slow".removeprefix("ok, ")
            result = f"{found.latency.ms:8.3f} ms  loss {shown(found.loss.value):>7}  {verdict}"
        return f"Trial {self.number:<3} {describe(self.plan.counts()):<26} {result}"


def excess(measurement: Measurement, budget: Budget) -> float:
    """Optuna's constraint, which holds at 0 and below."""
    return max(budget.used(measurement.loss), measurement.latency.ms / (budget.latency_ms or math.inf)) - 1


def measured(trials: Iterable[Trial]) -> list[tuple[Trial, Measurement]]:
    """Fastest first."""
    return sorted(((t, t.measurement) for t in trials if t.measurement), key=lambda pair: pair[1].latency.ms)


def front(trials: Iterable[Trial]) -> list[Trial]:
    """The trials that no other beats in both latency and loss, fastest first."""
    best, lowest = [], float("inf")
    for trial, measurement in measured(trials):
        if measurement.loss.value < lowest and not measurement.stopped_early:
            best.append(trial)
            lowest = measurement.loss.value
    return best
