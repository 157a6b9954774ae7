"""How much accuracy a plan loses, and how much it may."""

import math
from dataclasses import dataclass, field

# While searching, a loss counts as this many standard errors more than was measured. Other images will give another
# figure, and the plan that just passes is more often a lucky one.
MARGIN = 1.5
MAX_LOSS = 0.05


def shown(loss: float | None, sign: str = "") -> str:
    """To four places, with no minus on a zero."""
    return "-" if loss is None else f"{round(loss, 4) + 0:{sign}.4f}"


@dataclass(frozen=True)
class Loss:
    """The worst output's loss. `low` and `high` bound 95% of a block bootstrap, and `error` is its deviation."""

    value: float
    low: float
    high: float
    error: float
    images: int
    outputs: dict[str, float] = field(default_factory=dict)
    label_free: float | None = None
    with_masks: float | None = None
    worst_class: float = 0.0  # among the scored classes
    worst_class_error: float = 0.0
    any_class: float = 0.0  # the worst among all that occur, however rare
    any_class_error: float = 0.0
    class_share: float = 0.0  # the largest share of its FP32 IoU that a scored class loses
    class_share_error: float = 0.0
    values: float = 0.0  # the relative error of outputs that are numbers, in a model that also has masks
    values_error: float = 0.0
    score: float | None = None  # the metric's own value, where there are labels
    fp32_score: float | None = None

    @property
    def risk(self) -> tuple[float, float]:
        """Orders plans by accuracy. A lucky loss below 0 is no better than none."""
        return max(self.value + MARGIN * self.error, 0), self.label_free or 0

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value + self.error)


@dataclass(frozen=True)
class Budget:
    loss: float | None
    class_loss: float | None = None  # for any class, however rare
    class_share: float | None = None  # of its FP32 IoU, for any scored class
    values: float | None = None  # for outputs that are numbers, beside masks
    latency_ms: float | None = None

    @classmethod
    def of(cls, loss: float | None, default: float, latency_ms: float | None) -> "Budget":
        """Where a latency is asked for, a loss is limited only if the user says so."""
        return cls(default if loss is None and latency_ms is None else loss, latency_ms=latency_ms)

    def __str__(self) -> str:
        limits = ((self.loss, "{:g}"), (self.class_loss, "{:g} a class"), (self.latency_ms, "{:g} ms"))
        return " and ".join(text.format(limit) for limit, text in limits if limit is not None)

    def fast_enough(self, ms: float) -> bool:
        return self.latency_ms is None or ms <= self.latency_ms

    def shares(self, loss: Loss, margin: float = MARGIN) -> dict[str, float]:
        """The share that this loss takes of each limit that is set, by the limit's name."""
        # Neither figure can be below `worst_class`, which is all that a trial of an earlier version has.
        scored = (loss.worst_class, loss.worst_class_error)
        figures = {
            "loss": (loss.value, loss.error),
            "class_loss": max((loss.any_class, loss.any_class_error), scored),
            "class_share": max((loss.class_share, loss.class_share_error), scored),
            "values": (loss.values, loss.values_error),
        }
        return {
            name: (value + margin * error) / max(limit, 1e-9)
            for name, (value, error) in figures.items()
            if (limit := getattr(self, name)) is not None
        }

    def used(self, loss: Loss, margin: float = MARGIN) -> float:
        """The share of the budget for accuracy that this loss takes: at most 1 passes."""
        return max(self.shares(loss, margin).values(), default=0)

    def hopeless(self, loss: Loss) -> bool:
        """Whether a loss on a few images already rules the plan out."""
        return Budget(self.loss, values=self.values).used(loss, margin=-2) > 1.15

    def ample(self, loss: Loss) -> bool:
        """Whether a loss on part of the images is so far within the budget that the rest cannot be expected to matter.
        Under a latency, plans are ranked by their losses, and a limit for each class needs every image."""
        return self.latency_ms is None and self.class_loss is None and self.used(loss, margin=2 * MARGIN) <= 1

    def negligible(self, loss: Loss) -> bool:
        """Whether so little changes on a few images that more would tell the search nothing, as with FP32."""
        if self.class_loss is not None:  # a rare class may not have come up yet
            return False
        if loss.label_free is None and loss.score is not None:  # a score against labels can stay while outputs change
            return False
        changed = abs(loss.value if loss.label_free is None else loss.label_free)
        return (
            changed < min(1e-4, 0.01 * (MAX_LOSS if self.loss is None else self.loss))
            and self.used(loss, margin=0) < 0.01
        )
