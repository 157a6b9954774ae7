"""Tells images that look the same, such as one saved twice or two frames of a still scene, from those that differ."""

from collections.abc import Collection, Sequence

import numpy as np

from mpsearch.data.iou import MIN_CLASS_PIXELS
from mpsearch.graph.inputs import ModelInput

MAX_CELLS, MIN_CELLS = 24, 4  # along each side of a thumbnail
CELL_PIXELS = 12  # along each side of a cell, at least, so that noise and JPEG's artefacts average out
MAX_PLANES = 4
# The most that two near copies differ by, relative to their contrast: over all cells, in any one, and in brightness.
OVERALL, ANYWHERE, BRIGHTNESS = 0.15, 0.6, 1.0
GLANCE = 32  # cells that are compared first
REGIONS = 4  # along each side of a mask
SAME_PLACE = 0.5  # the share of each class that lies in the same regions of two near copies


def _pooled(values: np.ndarray, axis: int, cells: int) -> np.ndarray:
    edges = np.linspace(0, values.shape[axis], min(cells, values.shape[axis]) + 1).astype(int)
    return np.stack([part.mean(axis, dtype=np.float32) for part in np.split(values, edges[1:-1], axis)], axis)


def thumbnail(arrays: Sequence[np.ndarray], inputs: Sequence[ModelInput]) -> np.ndarray:
    """Two rows with a column for each cell of one sample: the mean of its plane, and how far the cell is from that."""
    parts = []
    for array, entry in zip(arrays, inputs, strict=True):
        values = np.moveaxis(array, -1, 1) if array.ndim > 3 and entry.channels_last else np.atleast_2d(array)
        values = values.reshape(-1, *values.shape[-2:])
        for axis in (1, 2):
            values = _pooled(values, axis, int(np.clip(values.shape[axis] // CELL_PIXELS, MIN_CELLS, MAX_CELLS)))
        values = _pooled(values, 0, MAX_PLANES)
        level = np.broadcast_to(values.mean((1, 2), keepdims=True), values.shape)
        parts.append([level.ravel(), (values - level).ravel()])
    return np.concatenate(parts, axis=1)


def places(mask: np.ndarray, classes: int) -> np.ndarray:
    """How many pixels each class has in each region of a mask, as (classes, regions). What is ignored is left out."""
    regions = [part for strip in np.array_split(mask, REGIONS, -2) for part in np.array_split(strip, REGIONS, -1)]
    return np.stack([np.bincount(part.ravel(), minlength=classes)[:classes] for part in regions], 1, dtype=np.int32)


class Gallery:
    """Images among which to look for near copies. `masks` holds each image's `places`, for each output with masks."""

    def __init__(self, thumbnails: np.ndarray, masks: Collection[np.ndarray] = ()) -> None:
        self._thumbnails, self._masks = thumbnails, masks
        self._glanced = np.linspace(0, thumbnails.shape[2] - 1, GLANCE).astype(int)
        self._glances = thumbnails[:, 1, self._glanced]

    def looking_like(self, thumbnail: np.ndarray) -> np.ndarray:
        contrast = thumbnail[1].std()
        near = np.flatnonzero(np.abs(self._glances - thumbnail[1, self._glanced]).max(1) <= ANYWHERE * contrast)
        levels, cells = np.abs(self._thumbnails[near] - thumbnail).transpose(1, 0, 2)
        contrast = np.minimum(contrast, self._thumbnails[near, 1].std(1))
        overall = np.sqrt(np.square(cells).mean(1)) <= OVERALL * contrast
        return near[overall & (cells.max(1) <= ANYWHERE * contrast) & (levels.max(1) <= BRIGHTNESS * contrast)]

    def copies_of(self, index: int) -> np.ndarray:
        """A fixed camera's pictures of small defects all look alike, so those are told apart by their masks."""
        near = self.looking_like(self._thumbnails[index])
        for masks in self._masks:
            own, others = masks[index], masks[near]
            pixels, shared = np.maximum(own.sum(-1), others.sum(-1)), np.minimum(own, others).sum(-1)
            near = near[((pixels < MIN_CLASS_PIXELS) | (shared >= SAME_PLACE * pixels)).all(1)]
        return near

    def originals(self) -> np.ndarray:
        """For each image the first that it copies, or itself. A copy of a copy does not count, or a slow video would
        be one image."""
        found = np.full(len(self._thumbnails), -1)
        for index in range(len(found)):
            if found[index] < 0:
                copies = self.copies_of(index)
                found[[index, *copies[found[copies] < 0]]] = index
        return found
