"""A finished trial, as it is stored in Optuna and read back."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from optuna.trial import FrozenTrial

from mpsearch.data.score import Loss
from mpsearch.files import digest
from mpsearch.plan import Plan
from mpsearch.search.budget import Budget
from mpsearch.targets.attribution import Profile
from mpsearch.targets.bench import Latency

MAX_PARAMETER = 512  # characters in Optuna's column


def parameter(layer: str) -> str:
    """The name under which Optuna stores this layer's precision."""
    return layer if len(layer) <= MAX_PARAMETER else f"{layer[: MAX_PARAMETER - 32]}...{digest(layer)[:16]}"


def plan_of(trial: FrozenTrial) -> Plan:
    long_names = trial.user_attrs.get("long_names", {})
    return Plan({long_names.get(name, name): precision for name, precision in trial.params.items()})


@dataclass(frozen=True)
class Measurement:
    latency: Latency
    loss: Loss
    profile: Profile
    stopped_early: bool = False

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> "Measurement":
        return cls(
            Latency(**stored["latency"]), Loss(**stored["loss"]), Profile(**stored["profile"]), stored["stopped_early"]
        )


@dataclass(frozen=True)
class Trial:
    number: int
    plan: Plan
    purpose: str
    measurement: Measurement | None
    error: str | None
    # `seconds` from the start of its command to its end, and its own `planning_seconds` and `measuring_seconds`
    times: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def parse(cls, trial: FrozenTrial) -> "Trial":
        notes = trial.user_attrs
        measurement = Measurement.parse(notes["measurement"]) if trial.values else None
        return cls(
            trial.number,
            plan_of(trial),
            notes.get("purpose", ""),
            measurement,
            notes.get("error"),
            notes.get("times", {}),
        )

    def passes(self, budget: Budget) -> bool:
        return (
            self.measurement is not None
            and not self.measurement.stopped_early
            and budget.used(self.measurement.loss) <= 1
        )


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
