"""The verdict says which limit a result misses."""

from mpsearch.report.summary import read_summary
from mpsearch.report.text import accuracy, table


def test_a_lost_class_is_over_the_budget_though_the_mean_is_not(finished):
    summary = read_summary(finished.folder)
    summary.best.class_share_lost, summary.within_budget = 0.9, False
    assert "OVER the budget in another of its limits" in accuracy(summary)
    assert "The weakest class keeps 0.10 of its FP32 IoU, and needs 0.70" in accuracy(summary)


def test_a_loss_on_part_of_the_images_says_so(finished):
    summary = read_summary(finished.folder)
    losses = {name: loss for name, _, _, loss, _ in table(summary)}
    assert losses["all INT8"].endswith(f" on {summary.trials[0].images} images")
    assert float(losses["best"]) == round(summary.best.miou_loss, 4)
