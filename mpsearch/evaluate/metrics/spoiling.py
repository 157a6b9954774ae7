"""Ways to make outputs wrong on purpose, to see whether a metric notices."""

from collections.abc import Callable

import numpy as np


def _shuffled(values: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(values.ravel()).reshape(values.shape)


def _towards(extreme: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Every value becomes the extreme of itself and another, which keeps it one that the output can hold."""
    return lambda values: np.asarray(extreme(np.stack([values, _shuffled(values)])))


SPOILING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "shuffled": _shuffled,
    "made larger": _towards(lambda pairs: pairs.max(0)),
    "made smaller": _towards(lambda pairs: pairs.min(0)),
    "set to zero": np.zeros_like,
}
