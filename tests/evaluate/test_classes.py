"""No class is lost behind a mean that passes."""

import numpy as np
import pytest

from tests.scenes import loss_of, task_of
from tests.support import parse

SIZE = 96


def used(classes, pixels, lost, *, masks, **budget):
    """The share of the budget that a plan takes if it misses `lost` of the last class's `pixels` in each image."""
    labels = np.random.default_rng(0).integers(0, classes - 1, (8, SIZE * SIZE * 2))
    labels[:, :pixels] = classes - 1
    labels = labels.reshape(8, SIZE, -1)
    identity = np.eye(classes, dtype=np.float32)
    model = parse(
        f"(float[1,{classes},{SIZE},{2 * SIZE}] x) => (float y)", "y = Conv(x, w)", w=identity[..., None, None]
    )
    data = {"images": [identity[one].transpose(2, 0, 1) for one in labels], "masks": list(labels) if masks else None}
    task = task_of(model, data, outputs={"y": "classes"}, **budget)

    def miss(outputs):
        outputs["y"][0, 0, 0, :lost] = 2
        return outputs

    return task.metric.budget(task.experiment).used(loss_of(task, miss), margin=0)


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize(("lost", "passes"), [(100, False), (35, False), (25, True)])
def test_every_scored_class_keeps_most_of_its_iou(masks, lost, passes):
    assert (used(25, 100, lost, masks=masks, max_miou_loss=0.05) <= 1) == passes


@pytest.mark.parametrize("budget", [{"max_miou_loss": 0.5}, {"max_class_iou_loss": 0.5}])
def test_a_loose_budget_loosens_it_that_far(budget):
    assert used(25, 100, 45, masks=False, **budget) <= 1 < used(25, 100, 55, masks=False, **budget)


@pytest.mark.parametrize("masks", [True, False])
def test_a_near_absent_class_counts_only_under_a_budget_for_classes(masks):
    assert used(3, 1, 1, masks=masks) < 0.1
    assert used(3, 1, 1, masks=masks, max_class_iou_loss=0.1) == pytest.approx(10)
