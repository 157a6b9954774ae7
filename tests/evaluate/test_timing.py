"""A busy machine gets more rounds, so that a lucky few do not decide."""

from itertools import chain, islice, repeat
from types import SimpleNamespace

import numpy as np
import pytest

from mpsearch.evaluate.evaluator import Evaluator


@pytest.mark.parametrize(
    ("first", "most", "rounds", "median"),
    [([1, 1.01, 0.99, 1, 3], 20, 5, 1), ([0.7, 0.8, 0.8, 1, 1.4], 20, 15, 1), ([0.7, 0.8, 0.8, 1, 1.4], 5, 5, 0.8)],
)
def test_rounds_are_added_while_they_disagree(first, most, rounds, median):
    times = chain(first, repeat(1))
    worker = SimpleNamespace(time=lambda engines, feed, count: np.array([list(islice(times, count)), [1] * count]))
    evaluator = SimpleNamespace(worker=worker, baseline=None, task=SimpleNamespace(feed=None))
    ratios = Evaluator.over_baseline(evaluator, None, most)
    assert (len(ratios), np.median(ratios)) == (rounds, median)
