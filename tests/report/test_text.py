"""The verdict says which limit a result misses."""

from mpsearch.report.summary import read_summary
from mpsearch.report.text import accuracy


def test_a_lost_class_is_over_the_budget_though_the_mean_is_not(finished):
    summary = read_summary(finished.folder)
    summary.best.class_share_lost, summary.within_budget = 0.9, False
    assert "OVER the budget in another of its limits" in accuracy(summary)
    assert "The weakest class keeps 0.10 of its FP32 IoU, and needs 0.70" in accuracy(summary)
