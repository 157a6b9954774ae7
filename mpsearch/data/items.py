"""What images and masks are given as: files, arrays, dicts of arrays or Pillow images."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mpsearch.data.decoder import Picture, from_pillow, read_arrays, read_picture
from mpsearch.data.discover import ARRAYS


def snapshots(items: Iterable[Any], *, indexed: bool = False) -> Iterator[Any]:
    """Loaders often refill one buffer, so each item is copied before the next is asked for."""
    for number, item in enumerate(items):
        if isinstance(item, Path):
            yield item
        elif isinstance(item, Image.Image):
            yield from_pillow(item, f"item {number}", indexed=indexed)
        elif isinstance(item, Mapping):
            yield {name: np.asarray(values).copy() for name, values in item.items()}
        else:
            yield item if isinstance(item, Picture) else np.asarray(item).copy()


def unpack(item: Any, *, indexed: bool = False) -> Any:
    """A snapshot as a `Picture`, an array or a dict of arrays. Bytes as height x width (x channels) are a picture."""
    if isinstance(item, Path):
        item = read_arrays(item) if item.suffix.lower() in ARRAYS else read_picture(item, indexed=indexed)
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] in ((), (3,), (4,)) and item.ndim > 1:
        return Picture(np.atleast_3d(item))
    return item


@dataclass(frozen=True)
class Replay:
    """Snapshots on disk, so that what a generator gave can be read more than once."""

    path: Path
    count: int

    @classmethod
    def record(cls, items: Iterable[Any], path: Path) -> "Replay":
        path.parent.mkdir(parents=True, exist_ok=True)
        count = 0
        with path.open("wb") as file:
            for item in items:
                pickle.dump(item, file)
                count += 1
        return cls(path, count)

    def __iter__(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            for _ in range(self.count):
                yield pickle.load(file)
