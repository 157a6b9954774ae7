"""The verdict says which limit a result misses."""

from mpsearch.report.text import accuracy


def test_a_lost_class_is_over_the_budget_though_the_mean_is_not(finished):
    best = finished.summary["best"] | {"class_share_lost": 0.9}
    text = accuracy(finished.summary | {"best": best, "within_budget": False})
    assert "OVER the budget in another of its limits" in text
    assert "The weakest class keeps 0.10 of its FP32 IoU, and needs 0.70" in text


def test_a_summary_without_the_class_limit_or_a_range_still_reads(finished):
    earlier = {key: value for key, value in finished.summary.items() if key != "shapes_checked"}
    earlier["budget"] = {"loss": 0.0015, "class_loss": None}
    earlier["best"] = {key: value for key, value in earlier["best"].items() if key != "at_ends"}
    assert accuracy(earlier).endswith("within the budget of 0.0015.")
