"""What images and masks are given as: files, arrays, dicts of arrays, tensors, Pillow images, or pairs of those."""

import itertools
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from PIL import Image

from mpsearch.config.user_code import UserCode
from mpsearch.data.decoder import Picture, from_pillow, read_arrays, read_picture
from mpsearch.data.discover import ARRAYS


class Pair(NamedTuple):
    image: Any
    mask: Any


@dataclass(frozen=True)
class Preprocessed:
    """A file that the user's function reads."""

    path: Path
    function: UserCode

    def arrays(self) -> dict[str, np.ndarray]:
        with self.function.running(f"on {self.path}") as function:
            made = function(self.path)
            named = {name: _array(v) for name, v in (made if isinstance(made, Mapping) else {"": made}).items()}
            if any(values.dtype.kind not in "biuf" for values in named.values()):
                raise TypeError(f"it returned {type(made).__name__}, and not an array or a dict of arrays")
        return named


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values).copy()


def _snapshot(item: Any, name: str, indexed: bool) -> Any:
    if isinstance(item, Path | Picture | Preprocessed | Pair):
        return item
    if isinstance(item, Image.Image):
        return from_pillow(item, name, indexed=indexed)
    if isinstance(item, Mapping):
        return {key: _array(values) for key, values in item.items()}
    if isinstance(item, tuple | list) and len(item) == 2 and not indexed:
        return Pair(_snapshot(item[0], name, False), _snapshot(item[1], name, True))
    return _array(item)


def snapshots(items: Iterable[Any], *, indexed: bool = False) -> Iterator[Any]:
    """Loaders often refill one buffer, so each item is copied before the next is asked for."""
    return (_snapshot(item, f"item {number}", indexed) for number, item in enumerate(items))


def unbatched(pairs: Iterable[Any], rank: int) -> Iterator[Pair]:
    """A DataLoader's batches one by one, for an input of this rank. PyTorch keeps a picture's bands first."""
    for image, mask in snapshots(pairs):
        batched = np.ndim(image) == rank if isinstance(image, np.ndarray) else False
        for one, its_mask in zip(image, mask, strict=True) if batched and len(image) == len(mask) else [(image, mask)]:
            bytes_first = isinstance(one, np.ndarray) and one.dtype == np.uint8 and one.ndim == rank - 1 == 3
            yield Pair(Picture(one.transpose(1, 2, 0)) if bytes_first and len(one) <= 4 else one, its_mask)


def unpack(item: Any, *, indexed: bool = False) -> Any:
    """A snapshot as a `Picture`, an array or a dict of arrays. Bytes as height x width (x channels) are a picture."""
    if isinstance(item, Preprocessed):
        return item.arrays()
    if isinstance(item, Path):
        item = read_arrays(item) if item.suffix.lower() in ARRAYS else read_picture(item, indexed=indexed)
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] in ((), (3,), (4,)) and item.ndim > 1:
        return Picture(np.atleast_3d(item))
    return item


class Tape:
    """Reads items once, as they are asked for, and keeps them in a temporary file to give the same ones again."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items, self._starts = items, list[int]()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - goes with this object

    def __iter__(self) -> Iterator[Any]:
        for number in itertools.count():
            if number < len(self._starts):
                self._file.seek(self._starts[number])
                yield pickle.load(self._file)
                continue
            if (item := next(self._items, None)) is None:
                return
            self._starts.append(self._file.seek(0, os.SEEK_END))
            cloudpickle.dump(item, self._file)
            yield item


def reusable(given: Any, *, indexed: bool = False) -> Any:
    """Images or masks that can be read again, alike. A generator cannot, and a Dataset or DataLoader may be random."""
    if isinstance(given, Mapping):
        return {name: reusable(masks, indexed=indexed) for name, masks in given.items()}
    if given is None or isinstance(given, str | Path | list | tuple | np.ndarray | Tape):
        return given
    return Tape(
        snapshots(given if isinstance(given, Iterable) else map(given.__getitem__, range(len(given))), indexed=indexed)
    )
