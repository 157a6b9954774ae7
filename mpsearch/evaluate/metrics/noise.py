"""How much a rounding disturbs an output. A meter is made from the clean output, and then reads noisy ones."""

from collections.abc import Callable

import numpy as np

from mpsearch.data.outputs import MaskOutput

CLOSE_CALLS = 0.2  # the share of pixels, those nearest to changing class, on which noise is measured
Reading = Callable[[np.ndarray], float]
Meter = Callable[[np.ndarray], Reading]


def relative_meter(clean: np.ndarray) -> Reading:
    power = max(float(np.square(clean, dtype=np.float64).sum()), 1e-30)
    return lambda noisy: (
        float(np.square(noisy.astype(np.float32) - clean).sum()) / power if noisy.shape == clean.shape else 1.0
    )


def margin_meter(output: MaskOutput, clean: np.ndarray) -> Reading:
    """Noise is what moves the gap between the two best classes where that gap is small. A mean over classes counts
    each alike, so a pixel of a small class weighs more."""
    classes, axes = output.levels, () if output.multilabel else (1, -1)
    axis = next((axis for axis in axes if clean.ndim > 2 and clean.shape[axis] == classes), None)
    if axis is None and not (classes == 2 and clean.dtype.kind == "f"):
        return relative_meter(clean)

    def table(values: np.ndarray) -> np.ndarray:
        if axis is None:  # channels whose signs are the classes
            return np.stack([np.zeros(values.size, values.dtype), values.ravel()], 1)
        return np.moveaxis(values, axis, -1).reshape(-1, classes)

    scores = table(clean)
    second, first = np.argsort(scores)[:, -2:].T
    gaps = np.take_along_axis(scores, first[:, None], 1)[:, 0] - np.take_along_axis(scores, second[:, None], 1)[:, 0]
    close = np.argsort(gaps)[: max(1, int(CLOSE_CALLS * len(gaps)))]
    sizes = np.bincount(first, minlength=classes) / len(first) + 0.01
    first, second, gaps = first[close], second[close], gaps[close]
    weight = 1 / sizes[first] + 1 / sizes[second]
    weight /= weight.sum() * max(float(gaps[-1]) ** 2, 1e-12)

    def meter(noisy: np.ndarray) -> float:
        moved = table(noisy)
        return float(np.square(moved[close, first] - moved[close, second] - gaps) @ weight)

    return meter
