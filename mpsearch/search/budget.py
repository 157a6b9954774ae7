"""How much accuracy may be lost."""

from dataclasses import dataclass

from mpsearch.data.metrics import MeanIoU, Metric
from mpsearch.data.score import Loss
from mpsearch.experiment import Experiment

# While searching, a loss counts as this many standard errors more than was measured. Other images will give another
# figure, and the plan that just passes is more often a lucky one.
MARGIN = 1.5


@dataclass(frozen=True)
class Budget:
    loss: float
    class_loss: float | None = None

    @classmethod
    def of(cls, experiment: Experiment, metric: Metric) -> "Budget":
        given = experiment.max_miou_loss if experiment.metric == "miou" else experiment.max_loss
        default = 0.01 if isinstance(metric, MeanIoU) and metric.class_tables else 0.05
        return cls(default if given is None else given, experiment.max_class_iou_loss)

    def used(self, loss: Loss, margin: float = MARGIN) -> float:
        """The share of the budget that this loss takes: at most 1 passes."""
        shares = [(loss.value + margin * loss.error) / max(self.loss, 1e-9)]
        if self.class_loss is not None:
            shares.append((loss.worst_class + margin * loss.worst_class_error) / max(self.class_loss, 1e-9))
        return max(shares)

    def hopeless(self, loss: Loss) -> bool:
        """Whether a loss on a few images already rules the plan out."""
        return Budget(self.loss).used(loss, margin=-2) > 1.15

    def negligible(self, loss: Loss) -> bool:
        """Whether so little changes on a few images that more would tell the search nothing, as with FP32."""
        return abs(loss.value if loss.label_free is None else loss.label_free) < min(1e-4, 0.01 * self.loss)
