"""Data-set mIoU, and losses with their bootstrap intervals."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mpsearch.model.inputs import resample

MIN_CLASS_SHARE = 1e-4
MIN_CLASS_PIXELS = 32
MIN_CLASS_IOU = 0.02  # FP32 hits a class below this by accident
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
    worst_class: float = 0.0  # among the scored classes
    worst_class_error: float = 0.0
    any_class: float = 0.0  # the worst among all that occur, however rare
    any_class_error: float = 0.0
    class_share: float = 0.0  # the largest share of its FP32 IoU that a scored class loses
    class_share_error: float = 0.0
    values: float = 0.0  # the relative error of outputs that are numbers, in a model that also has masks
    values_error: float = 0.0


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Pixels by true and by predicted class. A truth of `classes` is ignored."""
    pairs = truth.ravel().astype(np.intp) * classes + predicted.ravel()
    return np.bincount(pairs, minlength=classes**2)[: classes**2].reshape(classes, classes)


def count(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Pixels per class that are (in both, in the truth, in the prediction)."""
    return margins(confusion(truth, predicted, classes))


def count_planes(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """As `count`, for masks with a plane of yes and no for each class."""
    return np.stack([count(*planes, 2)[:, 1] for planes in zip(truth, predicted, strict=True)], 1)


def kappa(counts: np.ndarray) -> float:
    """Agreement beyond chance, on Cohen's scale from 0 to 1."""
    both, truth, found = counts / max(counts[1].sum(), 1)
    chance = truth @ found
    return float((both.sum() - chance) / max(1 - chance, 1e-12))


def count_resized(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """As `count`, with the truth stretched to the prediction's size."""
    return count(resample({"mask": truth}, {"mask": predicted.shape})["mask"], predicted, classes)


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


def worst(losses: np.ndarray) -> tuple[float, float]:
    """The largest of the classes' losses over the `resampled` sums, and its deviation. A resample that lacks a class
    says nothing about it, and so gets the class's loss as it was measured."""
    largest = np.nan_to_num(np.where(np.isnan(losses), losses[0], losses)).max(1, initial=0)
    return float(largest[0]), float(largest[1:].std())


def summarize(losses: Mapping[str, np.ndarray], images: int) -> Loss:
    """`losses` holds each output's loss over the `resampled` sums."""
    largest = np.max(list(losses.values()), axis=0)
    low, high = np.quantile(largest[1:], [0.025, 0.975]).tolist()
    outputs = {name: float(values[0]) for name, values in losses.items()}
    return Loss(float(largest[0]), low, high, float(largest[1:].std()), images, outputs)
