"""From a mask, as people save it, to class numbers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mpsearch.data.images import fit, opened, unpack
from mpsearch.errors import InputError
from mpsearch.experiment import Data

PADDING = 65535  # the bars of a letterbox, and negative labels


def read_mask(mask: Any, image: Any, name: str, data: Data, size: tuple[int, int], letterbox: bool) -> np.ndarray:
    """The mask's values at `size` (width, height), before any label map."""
    mask = unpack(mask)
    if isinstance(mask, Path):
        with opened(mask) as file:
            mask = np.asarray(_upright(file, image))
    values = np.asarray(mask)
    if values.ndim == 3 and values.shape[2] <= 4:
        values = _from_colours(values, name, data)
    values = values[0] if values.ndim == 3 and len(values) == 1 else values
    if values.ndim != 2 or (values.dtype.kind == "f" and (values != np.rint(values)).any()) or values.max() > PADDING:
        raise InputError(f"{name} is not a mask: it should be height x width, with a whole class number in each pixel.")
    labels = Image.fromarray(np.where(values < 0, PADDING, values.astype(np.int32)).astype(np.int32))
    return np.asarray(fit(labels, size, letterbox, Image.Resampling.NEAREST, PADDING)).astype(np.uint16)


def _upright(mask: Image.Image, image: Any) -> Image.Image:
    """A mask that has the sideways size of its EXIF-rotated image was drawn on the stored pixels, and turns too."""
    if (
        isinstance(image, Path)
        and isinstance(unpack(image), Path)
        and not mask.getexif().get(ExifTags.Base.Orientation)
    ):
        with opened(image) as file:
            orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
            if orientation > 4 and (mask.width - mask.height) * (file.width - file.height) > 0:
                mask.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(mask)


def _from_colours(values: np.ndarray, name: str, data: Data) -> np.ndarray:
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
                "data.ignore_index or data.label_map, and keep masks as PNG, since JPEG changes their values."
            )
    return np.where(skipped, classes, table).astype(np.min_scalar_type(classes))
