"""Data-set mIoU, and losses with their bootstrap intervals."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

MIN_CLASS_SHARE = 1e-4
MIN_CLASS_PIXELS = 32
RESAMPLES = 400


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
    worst_class: float = 0.0
    worst_class_error: float = 0.0


def count(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Pixels per class that are (in both, in the truth, in the prediction). A truth of `classes` is ignored."""
    pairs = truth.ravel().astype(np.intp) * classes + predicted.ravel()
    return margins(np.bincount(pairs, minlength=classes**2)[: classes**2].reshape(classes, classes))


def margins(confusion: np.ndarray) -> np.ndarray:
    return np.stack([np.diagonal(confusion, axis1=-2, axis2=-1), confusion.sum(-1), confusion.sum(-2)], -2)


def class_set(counts: np.ndarray) -> np.ndarray:
    """The classes with enough pixels in the truth to be scored. The two largest always are, so that a model that
    finds tiny defects is judged on them."""
    pixels = counts[1]
    common = pixels >= MIN_CLASS_SHARE * pixels.sum()
    common[np.argsort(pixels)[-2:]] = True
    return common & (pixels >= MIN_CLASS_PIXELS)


def iou(counts: np.ndarray) -> np.ndarray:
    """Per class, and NaN for a class that the truth lacks."""
    both, truth, predicted = np.moveaxis(counts, -2, 0)
    return np.where(truth > 0, both / np.maximum(truth + predicted - both, 1), np.nan)


def mean(per_class: np.ndarray) -> np.ndarray:
    return np.nansum(per_class, -1) / np.maximum(np.isfinite(per_class).sum(-1), 1)


def miou(counts: np.ndarray) -> float:
    return float(mean(iou(counts)[class_set(counts)]))


def resampled(tallies: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Sums of the images' tallies: first as they are, then over blocks drawn with replacement."""
    _, member = np.unique(block, return_inverse=True)
    size = member.max() + 1
    sums = np.zeros((size, *tallies.shape[1:]))
    np.add.at(sums, member, tallies)
    draws = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)
    return np.tensordot(np.vstack([np.ones(size), draws]), sums, 1)


def summarize(losses: Mapping[str, np.ndarray], images: int) -> Loss:
    """`losses` holds each output's loss over the `resampled` sums."""
    worst = np.max(list(losses.values()), axis=0)
    low, high = np.quantile(worst[1:], [0.025, 0.975]).tolist()
    outputs = {name: float(values[0]) for name, values in losses.items()}
    return Loss(float(worst[0]), low, high, float(worst[1:].std()), images, outputs)
