"""Images decoded once into a scratch folder, from which any process can stream batches."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpsearch.data import images
from mpsearch.data.discover import find_images
from mpsearch.errors import InputError
from mpsearch.files import digest
from mpsearch.model.inputs import ModelInput, Shape, batch_size
from mpsearch.model.session import in_parallel


@dataclass(frozen=True)
class Samples:
    folder: Path
    inputs: tuple[ModelInput, ...]
    names: tuple[str, ...]
    digests: tuple[str, ...]  # of each sample as decoded and resized
    are_pixels: bool

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int, what: object) -> Path:
        return self.folder / f"{index}.{what}.npy"

    def batches(self, indices: Sequence[int]) -> list[Sequence[int]]:
        size = batch_size(self.inputs)
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def feed(self, batch: Sequence[int]) -> dict[str, np.ndarray]:
        """A short batch is filled by repeating its samples."""
        size = batch_size(self.inputs)
        feed = {}
        for number, entry in enumerate(self.inputs):
            rows = np.resize(batch, size if entry.shape.opt[:1] == (size,) else 1)
            parts = [np.load(self.path(index, number)) for index in rows]
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            feed[entry.name] = images.normalize(values, entry) if self.are_pixels else values
        return feed

    def identity(self, indices: Iterable[int]) -> str:
        """Changes whenever what the model sees of these samples does."""
        settings = [entry.settings.model_dump(include={"divide_by", "mean", "std"}) for entry in self.inputs]
        numbers = [{key: np.asarray(value, float).tolist() for key, value in entry.items()} for entry in settings]
        return digest(numbers, self.are_pixels, [self.digests[index] for index in indices])


@dataclass(frozen=True)
class Listing:
    """Items that have been found and not yet read."""

    first: Any
    items: Iterable[Any]
    files: Sequence[Path] = ()
    masks: Sequence[Path] = ()

    def shapes(self, names: Sequence[str]) -> dict[str, Shape]:
        """The shapes of the inputs, if the items are ready-made arrays."""
        item = images.unpack(self.first)
        if images.as_picture(item) is not None:
            return {}
        named = item if isinstance(item, Mapping) else {names[0]: item}
        return {names[0] if len(names) == 1 else name: np.shape(array) for name, array in named.items()}


def list_items(source: Any, setting: str, masks: Sequence[Path] = ()) -> Listing:
    if isinstance(source, Path):
        files, listed = find_images(source, setting, masks)
        return Listing(files[0], files, files, listed)
    items = iter(source)
    first = next(items, None)
    if first is None:
        raise InputError(f"{setting} is empty. A generator can be read only once; pass a list to use it again.")
    return Listing(first, itertools.chain([first], items))


def spool(items: Iterable[Any], inputs: Sequence[ModelInput], folder: Path) -> Samples:
    for entry in inputs:
        images.check_preprocessing(entry)
    folder.mkdir(parents=True)
    store = Samples(folder, tuple(inputs), (), (), False)

    def decode(numbered: tuple[int, Any]) -> tuple[str, list[list[np.ndarray]], bool]:
        number, item = numbered
        name = str(item) if isinstance(item, Path) else f"item {number}"
        return name, *images.decode(item, inputs, name)

    names: list[str] = []
    digests, kinds = [], {}
    # Loaders often refill one buffer, so arrays are copied before the next is asked for.
    copies = (item.copy() if isinstance(item, np.ndarray) else item for item in items)
    for name, samples, are_pixels in in_parallel(decode, enumerate(copies)):
        kinds[are_pixels] = name
        if len(kinds) > 1:
            raise InputError(f"{kinds[True]} is a picture and {kinds[False]} is an array for the model. Keep one kind.")
        for row, arrays in enumerate(samples):
            for number, array in enumerate(arrays):
                np.save(store.path(len(names), number), array)
            names.append(name if len(samples) == 1 else f"{name}[{row}]")
            digests.append(digest(*(array.tobytes() for array in arrays)))
    return Samples(folder, tuple(inputs), tuple(names), tuple(digests), True in kinds)
