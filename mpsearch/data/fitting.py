"""Bringing a picture or its mask to the model's size."""

import itertools
from collections.abc import Callable

import numpy as np
from PIL import Image

Size = tuple[int, int]  # width and height
Window = tuple[float, float, float, float]  # left, top, width and height, in a picture's pixels
Scaler = Callable[[np.ndarray, Size], np.ndarray]  # of height x width x bands


def _by_pillow(values: np.ndarray, size: Size, method: Image.Resampling = Image.Resampling.BILINEAR) -> np.ndarray:
    if values.dtype == np.uint8 and values.shape[2] == 3:  # the same as band by band, and faster
        return np.asarray(Image.fromarray(values).resize(size, method))
    return np.dstack([np.asarray(Image.fromarray(band).resize(size, method)) for band in values.transpose(2, 0, 1)])


def nearest(values: np.ndarray, size: Size) -> np.ndarray:
    return _by_pillow(values, size, Image.Resampling.NEAREST)


def _by_opencv(values: np.ndarray, size: Size) -> np.ndarray:
    """cv2.resize's INTER_LINEAR: two neighbours however much it shrinks, and for bytes, weights of 11 bits."""

    def taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
        place = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
        first = np.floor(place)
        weights = np.stack([1 - (place - first), place - first])
        sources = np.stack([first, first + 1]).astype(int).clip(0, old - 1)
        return sources, np.rint(weights * 2048).astype(np.int32) if values.dtype == np.uint8 else weights

    (columns, across), (rows, down) = taps(values.shape[1], size[0]), taps(values.shape[0], size[1])
    upper, lower = (sum(values[r][:, c] * w[:, None] for c, w in zip(columns, across, strict=True)) for r in rows)
    above, below = down[..., None, None]
    if values.dtype != np.uint8:
        return upper * above + lower * below
    return ((((upper >> 4) * above >> 16) + ((lower >> 4) * below >> 16) + 2) >> 2).astype(np.uint8)


SCALERS: dict[str, Scaler] = {"pillow": _by_pillow, "opencv": _by_opencv}


def _scaled(size: Size, to: Size, resize: str) -> tuple[Size, tuple[int, int]]:
    """The size that a picture is scaled to, and where its top left corner then lies."""
    (width, height), (new_width, new_height) = size, to
    if resize in ("letterbox", "pad", "crop"):
        if (width / height > new_width / new_height) != (resize == "crop"):
            new_height = max(1, round(height / width * new_width))
        else:
            new_width = max(1, round(width / height * new_height))
    share = 0 if resize == "pad" else 0.5
    return (new_width, new_height), (round((to[0] - new_width) * share), round((to[1] - new_height) * share))


def cut(values: np.ndarray, left: int, top: int, size: Size, fill: float) -> np.ndarray:
    """A window, filled where it lies outside."""
    part = values[max(top, 0) : top + size[1], max(left, 0) : left + size[0]]
    if part.shape[1::-1] == size:
        return part
    window, (x, y) = np.full((size[1], size[0], values.shape[2]), fill, values.dtype), (max(-left, 0), max(-top, 0))
    window[y : y + part.shape[0], x : x + part.shape[1]] = part
    return window


def fit(
    values: np.ndarray, to: Size, resize: str = "stretch", scaler: Scaler = _by_pillow, fill: float = 0
) -> np.ndarray:
    size, (left, top) = _scaled((values.shape[1], values.shape[0]), to, resize)
    return cut(scaler(values, size), -left, -top, to, fill)


def windows(size: Size, to: Size, resize: str) -> list[Window]:
    """What the model sees of a picture. The last tile of each row and column ends at the edge, and so overlaps."""
    if resize == "tile":
        lefts, tops = ([*range(0, full - own, own), max(full - own, 0)] for full, own in zip(size, to, strict=True))
        return [(left, top, *to) for top, left in itertools.product(tops, lefts)]
    (width, height), (left, top) = _scaled(size, to, resize)
    across, down = size[0] / width, size[1] / height
    return [(-left * across, -top * down, to[0] * across, to[1] * down)]
