"""From an image, as a file or an array, to what the model takes."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mpsearch.data.discover import ARRAYS
from mpsearch.errors import InputError
from mpsearch.model.inputs import MAX_ELEMENTS, ModelInput, batch_size

MAX_PIXELS = 80_000_000
LETTERBOX_GREY = 114


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit. Resize or tile it.")
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} is corrupt or not an image ({error}). Replace or remove it.") from None


def read_arrays(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r")
        with np.load(path) as archive:
            if sum(entry.file_size for entry in archive.zip.infolist()) > 4 * MAX_ELEMENTS:
                raise InputError(f"{path} unpacks to more than {MAX_ELEMENTS >> 28} GiB, the limit. Split it.")
            return dict(archive)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is corrupt or not a file of NumPy arrays ({error}). Replace or remove it.") from None


def fit(image: Image.Image, size: tuple[int, int], letterbox: bool, method: Image.Resampling, fill: Any) -> Image.Image:
    return ImageOps.pad(image, size, method, fill) if letterbox else image.resize(size, method)


def pixels(image: Image.Image, entry: ModelInput) -> np.ndarray:
    """The picture at the input's size, layout and colour order, not yet normalized."""
    assert entry.image is not None
    channels, height, width = entry.image
    settings = entry.settings
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        deep = np.asarray(image, np.float32)
        image = Image.fromarray(
            deep if settings.divide_by > 256 else np.rint(deep.clip(0, 65535) / 257).astype(np.uint8)
        )
    if image.mode != "F":
        image = image.convert("RGB" if channels == 3 else "L")
    fill = (LETTERBOX_GREY,) * 3 if image.mode == "RGB" else LETTERBOX_GREY
    array = np.atleast_3d(
        np.asarray(fit(image, (width, height), settings.resize == "letterbox", Image.Resampling.BILINEAR, fill))
    )
    array = np.broadcast_to(array, (height, width, channels))[..., :: -1 if settings.color == "bgr" else 1]
    return np.ascontiguousarray(array if entry.channels_last else array.transpose(2, 0, 1))[None]


def normalize(values: np.ndarray, entry: ModelInput) -> np.ndarray:
    if entry.dtype.kind != "f":
        return values.astype(entry.dtype)
    shape = (-1,) if entry.channels_last else (-1, 1, 1)
    mean, std = (np.reshape(numbers, shape) for numbers in (entry.settings.mean, entry.settings.std))
    result = np.multiply(values, (1 / (entry.settings.divide_by * std)).astype(np.float32), dtype=np.float32)
    result -= (mean / std).astype(np.float32)
    return result.astype(entry.dtype, copy=False)


def check_preprocessing(entry: ModelInput) -> None:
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


def unpack(item: Any) -> Any:
    return read_arrays(item) if isinstance(item, Path) and item.suffix.lower() in ARRAYS else item


def as_picture(item: Any) -> Path | Image.Image | None:
    """Bytes as height x width (x channels) are a picture; other arrays are ready for the model."""
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] in ((), (3,), (4,)) and item.ndim > 1:
        return Image.fromarray(item)
    return item if isinstance(item, Path | Image.Image) else None


def decode(item: Any, inputs: Sequence[ModelInput], name: str) -> tuple[list[list[np.ndarray]], bool]:
    """The samples in one item, each an array per input, and whether they are pixels that still need normalizing."""
    item = unpack(item)
    if (picture := as_picture(item)) is not None:
        if len(inputs) > 1 or inputs[0].image is None:
            raise InputError(
                f"{name} is a picture, but the model takes "
                f"{', '.join(f'{e.name} {list(e.shape.opt)}' for e in inputs)}. "
                "Give .npz files with one preprocessed array for each input."
            )
        if isinstance(picture, Image.Image):
            return [[pixels(picture, inputs[0])]], True
        with opened(picture) as image:
            return [[pixels(image, inputs[0])]], True
    named = item if isinstance(item, Mapping) else {inputs[0].name: item}
    if len(inputs) == len(named) == 1:
        named = {inputs[0].name: next(iter(named.values()))}
    batched = [entry.shape.opt[:1] == (batch_size(inputs),) for entry in inputs]
    arrays = [_array(named, entry, name, batched=flag) for entry, flag in zip(inputs, batched, strict=True)]
    counts = {len(array) for array, flag in zip(arrays, batched, strict=True) if flag}
    if len(counts) != 1:
        raise InputError(f"The arrays in {name} hold different numbers of samples.")
    rows = range(counts.pop())
    return [[a[row : row + 1] if flag else a for a, flag in zip(arrays, batched, strict=True)] for row in rows], False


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
