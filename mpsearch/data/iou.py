"""Counting pixels by class, and the IoU of such counts."""

import numpy as np

from mpsearch.graph.inputs import resample

MIN_CLASS_SHARE = 1e-4
MIN_CLASS_PIXELS = 32
MIN_CLASS_IOU = 0.02  # FP32 hits a class below this by accident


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
