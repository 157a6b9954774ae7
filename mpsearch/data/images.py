"""From an image, as a file or an array, to what the model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
from PIL import Image

from mpsearch.config.experiment import Input
from mpsearch.data import fitting
from mpsearch.data.decoder import Picture
from mpsearch.data.items import unpack
from mpsearch.errors import InputError
from mpsearch.graph.inputs import ModelInput, batch_size

PADDING_GREY = 114
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
OVERSHOOT = 1.5  # sharpening and bicubic resizing leave floats past the top of their range


class Units(Enum):
    ARRAY = "is an array for the model"
    BYTES = "is a picture"
    FRACTIONS = "holds floats from 0 to 1"
    NUMBERS = "holds larger numbers"
    DEEP = "has more than 8 bits, as input.divide_by expects"


# One data set cannot hold both of a pair, since no one setting suits them.
CLASHES = [
    *((Units.ARRAY, other) for other in Units if other is not Units.ARRAY),
    (Units.FRACTIONS, Units.NUMBERS),
    (Units.BYTES, Units.DEEP),
]


@dataclass(frozen=True)
class Frame:
    """What a mask has to know of its picture."""

    size: tuple[int, int]  # width and height, upright
    orientation: int
    window: fitting.Window  # the part of it that the model sees


@dataclass(frozen=True)
class Decoded:
    samples: list[list[np.ndarray]]  # an array for each input
    units: Units
    frames: Sequence[Frame | None] = ()  # for pictures, one for each sample


def _bands(values: np.ndarray, entry: ModelInput, name: str) -> np.ndarray:
    """The bands that the model takes. For a grey or colour model, a second or fourth one is alpha."""
    assert entry.image is not None
    channels, bands = entry.image[0], values.shape[2]
    if bands == channels:
        return values
    if channels not in (1, 3) or bands > 4:
        raise InputError(
            f"{name} has {bands} bands, but '{entry.name}' takes {channels}. Save the pictures with those bands, or "
            "give .npz files of preprocessed arrays."
        )
    if bands < 3 or channels == 3:
        return values[..., : 1 if bands < 3 else 3]
    if values.dtype == np.uint8:
        return np.atleast_3d(np.asarray(Image.fromarray(values[..., :3]).convert("L")))
    grey = values[..., :3] @ LUMA[:, None]
    return grey if values.dtype.kind == "f" else np.rint(grey).astype(values.dtype)


def _levels(values: np.ndarray, entry: ModelInput, name: str) -> tuple[np.ndarray, Units, float]:
    """The values in the units that `divide_by` applies to, what they were saved as, and the grey for padding."""
    settings = entry.settings
    if values.dtype == np.uint8:
        return values, Units.BYTES, PADDING_GREY
    levels = values.astype(np.float32)
    if not np.isfinite(levels).all():
        raise InputError(f"{name} holds values that are not finite numbers. Fill them in, or remove it.")
    top = settings.divide_by * max(1, *map(abs, settings.mean), *settings.std)
    if top > 256 or (entry.dtype.kind in "iu" and entry.dtype.itemsize > 1):
        return levels, Units.DEEP, PADDING_GREY * top / 255
    if values.dtype == np.uint16:
        return levels / 257, Units.BYTES, PADDING_GREY
    peak = float(np.abs(levels).max())
    if values.dtype.kind == "f" and peak <= OVERSHOOT and top > 100:  # the settings are for bytes
        return levels * 255, Units.FRACTIONS if peak else Units.BYTES, PADDING_GREY
    if peak > 255 * OVERSHOOT and (settings.divide_by == 255 or entry.dtype.kind != "f"):
        raise InputError(
            f"{name} holds {values.dtype} values up to {peak:g}, which is far past 255. Set input.divide_by to what "
            "the model's training divided them by, or save the pictures with 8 bits."
        )
    return levels, Units.NUMBERS, PADDING_GREY if top > 100 else PADDING_GREY * top / 255


def _pixels(picture: Picture, entry: ModelInput, name: str) -> Decoded:
    """The picture at the input's size, layout and colour order, not yet normalized."""
    assert entry.image is not None
    channels, height, width = entry.image
    values, units, grey = _levels(_bands(picture.upright, entry, name), entry, name)
    settings, size = entry.settings, (width, height)
    windows = fitting.windows(picture.size, size, settings.resize)

    def shown(window: fitting.Window) -> list[np.ndarray]:
        if settings.resize == "tile":
            array = fitting.cut(values, int(window[0]), int(window[1]), size, grey)
        else:
            array = fitting.fit(values, size, settings.resize, fitting.SCALERS[settings.interpolation], grey)
        array = np.broadcast_to(array, (height, width, channels))
        array = (array if entry.channels_last else array.transpose(2, 0, 1))[None]
        return [np.ascontiguousarray(swap_colours(array, entry) if settings.color == "bgr" else array)]

    return Decoded(list(map(shown, windows)), units, [Frame(picture.size, picture.orientation, w) for w in windows])


def swap_colours(pixels: np.ndarray, entry: ModelInput) -> np.ndarray:
    """RGB to BGR or back, in a batch. Further bands keep their place."""
    axis = -1 if entry.channels_last else 1
    bands = pixels.shape[axis]
    return pixels.take([2, 1, 0, *range(3, bands)], axis) if bands >= 3 else pixels


def normalize(values: np.ndarray, entry: ModelInput) -> np.ndarray:
    if entry.dtype.kind in "iu" and values.dtype.kind == "f":
        values = np.rint(values).clip(np.iinfo(entry.dtype).min, np.iinfo(entry.dtype).max)
    if entry.dtype.kind != "f":
        return values.astype(entry.dtype)
    shape = (-1,) if entry.channels_last else (-1, 1, 1)
    mean, std = (np.reshape(numbers, shape) for numbers in (entry.settings.mean, entry.settings.std))
    result = np.multiply(values, (1 / (entry.settings.divide_by * std)).astype(np.float32), dtype=np.float32)
    result -= (mean / std).astype(np.float32)
    return result.astype(entry.dtype, copy=False)


def for_source(pixels: np.ndarray, entry: ModelInput, settings: Input | None = None) -> np.ndarray:
    """A batch of this input's pixels as the user's own model takes it, normalized by these settings or its own."""
    source = entry.source or entry
    pixels = pixels if source.channels_last == entry.channels_last else pixels.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(normalize(pixels, replace(source, settings=settings or source.settings)))


def check_preprocessing(entry: ModelInput) -> None:
    entry = entry.source or entry
    settings = entry.settings
    if entry.image and any(len(numbers) not in (1, entry.image[0]) for numbers in (settings.mean, settings.std)):
        raise InputError(
            f"'{entry.name}' has {entry.image[0]} channels, so input.mean and input.std need that many, or one."
        )
    rescales = any(settings.mean) or set(settings.std) != {1} or settings.divide_by not in (1, 255)
    if entry.dtype.kind != "f" and rescales:
        raise InputError(
            f"'{entry.name}' is {entry.dtype} and takes pixels as they are. Remove divide_by, mean and std."
        )


def decode(item: Any, inputs: Sequence[ModelInput], name: str) -> Decoded:
    item = unpack(item)
    if isinstance(item, Picture):
        if len(inputs) > 1 or inputs[0].image is None:
            raise InputError(
                f"{name} is a picture, but the model takes "
                f"{', '.join(f'{e.name} {list(e.shape.opt)}' for e in inputs)}. "
                "Set input.preprocess, or give .npz files with one preprocessed array for each input."
            )
        return _pixels(item, inputs[0], name)
    if inputs[0].source:
        raise InputError(f"{name} is an array for the model, and export.input: uint8 takes pictures. Remove it.")
    if inputs[0].settings.resize == "tile":
        raise InputError(f"{name} is an array for the model, and input.resize: tile cuts only pictures. Remove it.")
    named = item if isinstance(item, Mapping) else {inputs[0].name: item}
    if len(inputs) == len(named) == 1:
        named = {inputs[0].name: next(iter(named.values()))}
    batched = [entry.shape.opt[:1] == (batch_size(inputs),) for entry in inputs]
    arrays = [_array(named, entry, name, batched=flag) for entry, flag in zip(inputs, batched, strict=True)]
    counts = {len(array) for array, flag in zip(arrays, batched, strict=True) if flag}
    if counts == {0}:
        raise InputError(f"{name} holds no samples. Remove it.")
    if len(counts) != 1:
        raise InputError(f"The arrays in {name} hold different numbers of samples.")
    rows = range(counts.pop())
    samples = [[a[row : row + 1] if flag else a for a, flag in zip(arrays, batched, strict=True)] for row in rows]
    return Decoded(samples, Units.ARRAY)


def _array(named: Mapping[str, Any], entry: ModelInput, name: str, *, batched: bool) -> np.ndarray:
    if entry.name not in named:
        raise InputError(
            f"{name} has no array '{entry.name}', only {', '.join(map(str, named))}. Name them as the inputs."
        )
    array, shape = np.asarray(named[entry.name]), entry.shape.opt
    array = array[None] if batched and array.shape == shape[1:] else array
    if array.shape[batched:] != shape[batched:]:
        raise InputError(f"'{entry.name}' in {name} has shape {list(array.shape)}, but the model takes {list(shape)}.")
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"'{entry.name}' in {name} holds values that are not finite numbers. Fix or remove it.")
    return array.astype(entry.dtype, copy=False)
