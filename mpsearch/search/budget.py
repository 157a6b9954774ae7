"""How much accuracy may be lost."""

from dataclasses import dataclass

from mpsearch.data.metrics import MasksAndValues, Metric, mask_metric
from mpsearch.data.score import Loss
from mpsearch.experiment import Experiment

# While searching, a loss counts as this many standard errors more than was measured. Other images will give another
# figure, and the plan that just passes is more often a lucky one.
MARGIN = 1.5
CLASS_SHARE = 0.3  # of its FP32 IoU: among many classes, the mean would hide the loss of a whole one
MAX_LOSS = 0.05


@dataclass(frozen=True)
class Budget:
    loss: float
    class_loss: float | None = None  # for any class, however rare
    class_share: float | None = None  # of its FP32 IoU, for any scored class
    values: float | None = None  # for outputs that are numbers, beside masks

    @classmethod
    def of(cls, experiment: Experiment, metric: Metric) -> "Budget":
        for_values = MAX_LOSS if experiment.max_loss is None else experiment.max_loss
        masks = mask_metric(metric)
        if masks is None:
            return cls(for_values)
        loss, class_loss = experiment.max_miou_loss, experiment.max_class_iou_loss
        if loss is None:
            loss = 0.01 if masks.class_tables else MAX_LOSS
        share = max(CLASS_SHARE, loss, class_loss or 0)
        return cls(loss, class_loss, share, for_values if isinstance(metric, MasksAndValues) else None)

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
        """The share of the budget that this loss takes: at most 1 passes."""
        return max(self.shares(loss, margin).values())

    def hopeless(self, loss: Loss) -> bool:
        """Whether a loss on a few images already rules the plan out."""
        return Budget(self.loss, values=self.values).used(loss, margin=-2) > 1.15

    def negligible(self, loss: Loss) -> bool:
        """Whether so little changes on a few images that more would tell the search nothing, as with FP32."""
        if self.class_loss is not None:  # a rare class may not have come up yet
            return False
        changed = abs(loss.value if loss.label_free is None else loss.label_free)
        return changed < min(1e-4, 0.01 * self.loss) and self.used(loss, margin=0) < 0.01
