"""From a mask, as people save it, to class numbers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpsearch.config.experiment import INSIST, Data
from mpsearch.data import fitting
from mpsearch.data.decoder import Picture
from mpsearch.data.images import Frame
from mpsearch.data.items import unpack
from mpsearch.data.outputs import UNKNOWN_CLASSES, MaskOutput
from mpsearch.errors import InputError

PADDING = 65535  # the bars of a letterbox, and negative labels
MAX_DISTORTION = 0.03  # of the aspect ratio


def read_mask(
    mask: Any, frames: Sequence[Frame | None], name: str, data: Data, output: MaskOutput, resize: str
) -> Iterator[np.ndarray]:
    """For each frame of its picture, the mask's values in the shape of the output's labels, before any label map."""
    mask, frame = unpack(mask, indexed=True), frames[0]
    values = _upright(mask, frame) if isinstance(mask, Picture) else np.asarray(mask)
    planes = _planes(values, name, data, output)
    if data.mask_threshold and planes.dtype.kind in "biuf":
        planes = _thresholded(planes, data, output)
    if (
        planes.dtype.kind not in "biuf"
        or not planes.size
        or (planes != np.rint(planes)).any()
        or planes.max() > PADDING
    ):
        raise InputError(f"{name} is not a mask: it needs whole class numbers, or data.mask_threshold.")
    if frame and not data.insist:
        _check_aspect(planes.shape[:0:-1], frame.size, name)
    if output.depth > 1:
        slices = ((np.arange(output.depth) + 0.5) * len(planes) / output.depth).astype(int)
        planes = planes[slices]
    size = (output.width, output.height // output.depth)
    labels = np.where(planes < 0, PADDING, planes.astype(np.int32)).astype(np.int32, copy=False)
    if data.reduce_zero_label:
        ignored = np.isin(labels, (0, PADDING, 255 if output.classes <= 255 else 0))
        labels = np.where(ignored, PADDING, labels - 1).astype(np.int32, copy=False)
    labels = labels.transpose(1, 2, 0)
    if resize == "tile" and frame and labels.shape[1::-1] != frame.size:
        labels = fitting.nearest(labels, frame.size)
    for own in frames:
        part = labels
        if resize == "tile" and own:
            left, top, width, height = map(int, own.window)
            part = fitting.cut(labels, left, top, (width, height), PADDING)
        fitted = fitting.fit(part, size, resize, fitting.nearest, PADDING)
        yield fitted.transpose(2, 0, 1).astype(np.uint16).reshape(output.shape)


def _thresholded(planes: np.ndarray, data: Data, output: MaskOutput) -> np.ndarray:
    if output.levels != 2 and output.classes != UNKNOWN_CLASSES:
        raise InputError(
            f"data.mask_threshold is for two classes, and '{output.name}' has {output.classes}. Remove it."
        )
    ignored = planes == data.ignore_index if "ignore_index" in data.model_fields_set else False
    return np.where(ignored, PADDING, planes >= data.mask_threshold)


def _planes(values: np.ndarray, name: str, data: Data, output: MaskOutput) -> np.ndarray:
    """As (planes, height, width). A volume has a plane for each slice, and a multilabel mask one for each channel."""
    while values.ndim > 3 and len(values) == 1:
        values = values[0]
    if output.multilabel and output.channels > 1:
        if values.ndim != 3 or output.depth > 1 or output.channels not in (values.shape[0], values.shape[2]):
            raise InputError(
                f"{name} has shape {list(values.shape)}, but '{output.name}' is multilabel, so each mask needs "
                f"{output.channels} bands of 0 and 1, as a picture or a .npy file."
            )
        return values.transpose(2, 0, 1) if values.shape[2] == output.channels else values
    if output.depth > 1:
        if values.ndim != 3:
            raise InputError(f"{name} is not a mask of a volume: it should be a .npy file of depth x height x width.")
        return values
    if values.ndim == 3 and values.shape[2] <= 4:
        values = _from_colours(values, name, data)
    if values.ndim not in (2, 3) or values.shape[:-2] not in ((), (1,)):
        raise InputError(f"{name} is not a mask: it should be height x width, with a whole class number in each pixel.")
    return values.reshape(1, *values.shape[-2:])


def _upright(mask: Picture, frame: Frame | None) -> np.ndarray:
    """A mask that has the sideways size of its EXIF-rotated image was drawn on the stored pixels, and turns too."""
    if frame and frame.orientation > 4 and mask.orientation == 1:
        (width, height), (its_width, its_height) = mask.size, frame.size
        if (width - height) * (its_width - its_height) < 0:
            return replace(mask, orientation=frame.orientation).upright
    return mask.upright


def _check_aspect(mask: tuple[int, ...], image: tuple[int, int], name: str) -> None:
    rounding = 0.5 / min(*mask, *image)
    if abs(math.log(mask[0] / mask[1] * image[1] / image[0])) > MAX_DISTORTION + rounding:
        raise InputError(
            f"{name} is {mask[0]}x{mask[1]} and its image is {image[0]}x{image[1]}, another aspect ratio, so their "
            f"pixels may not line up. Give masks of the whole image. If it was only stretched, set {INSIST}."
        )


def _from_colours(values: np.ndarray, name: str, data: Data) -> np.ndarray:
    if data.mask_threshold and values.shape[2] >= 3:  # JPEG leaves a grey mask's bands unequal
        return values[..., :3].max(2)
    if values.shape[2] < 3 or (not data.palette and (values[..., :3] == values[..., :1]).all()):
        return values[..., 0]
    if not data.palette:
        raise InputError(
            f"{name} is a colour mask. List each class's colour, in order, as data.palette: [[R, G, B], ...]."
        )
    packed = values[..., :3].astype(np.int32) @ [65536, 256, 1]
    colours = np.array(data.palette) @ [65536, 256, 1]
    order = np.argsort(colours, kind="stable")
    found = order[np.searchsorted(colours, packed, sorter=order).clip(max=len(order) - 1)]
    if (stray := colours[found] != packed).any():
        raise InputError(
            f"{name} holds the colour {values[stray][0, :3].tolist()}, which is not in data.palette. Add it."
        )
    return found


def class_table(values: Mapping[str, frozenset[int]], data: Data, classes: int) -> np.ndarray:
    """Maps a mask value to its class, or to `classes` where it is ignored. `values` holds what each mask contains."""
    table = np.arange(PADDING + 1)
    seen = frozenset().union(*values.values()) - {PADDING}
    ignored = data.ignore_index
    if data.label_map:
        table[:] = data.label_map.get("other", table)
        if "ignore_index" in data.model_fields_set:
            table[ignored] = ignored
        for value, label in data.label_map.items():
            if value != "other":
                table[value] = label
    elif 255 in seen and "ignore_index" not in data.model_fields_set:
        white = next((name for name, found in values.items() if found - {PADDING} == {0, 255}), None)
        if seen <= {0, 255} and classes == 2:
            table[255] = 1
        elif white and (seen <= {0, 255} or (classes == 2 and not any({1, 255} <= found for found in values.values()))):
            raise InputError(
                f"{white} holds only 0 and 255, so 255 may be a class or may mean 'ignore'. Say which, with "
                "data.label_map: {255: CLASS} or data.ignore_index: 255."
            )
    elif ignored != 255 and seen - {ignored} <= {0, 255} and classes == 2:
        table[255] = 1
    skipped = table == ignored
    skipped[PADDING] = True
    for name, found in values.items():
        if wrong := sorted(value for value in found if table[value] >= classes and not skipped[value]):
            raise InputError(
                f"{name} holds the label {wrong[0]}, but the model's classes are 0 to {classes - 1}. Set "
                "data.ignore_index or data.label_map, or data.mask_threshold for soft or JPEG masks of two classes."
            )
    return np.where(skipped, classes, table).astype(np.min_scalar_type(classes))
