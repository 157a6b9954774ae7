"""Images decoded once into a scratch folder, from which any process can stream batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpsearch.config.user_code import UserCode
from mpsearch.data import fitting, images
from mpsearch.data.decoder import NUMPY_HEADERS, Picture
from mpsearch.data.discover import find_images
from mpsearch.data.images import Decoded, Frame, Units
from mpsearch.data.items import Pair, Preprocessed, reusable, snapshots, unbatched, unpack
from mpsearch.data.likeness import thumbnail
from mpsearch.data.split import blocks
from mpsearch.errors import InputError
from mpsearch.files import digest
from mpsearch.graph.inputs import ModelInput, Shape, batch_size, resample
from mpsearch.graph.session import in_parallel


class Origin(NamedTuple):
    picture: int  # the tiles of one picture share a number, and other samples each have their own
    file: str | None
    frame: Frame | None


@dataclass(frozen=True)
class Samples:
    folder: Path
    inputs: tuple[ModelInput, ...]
    names: tuple[str, ...]
    digests: tuple[str, ...]  # of each sample as decoded and resized
    are_pixels: bool
    origins: tuple[Origin, ...] = ()
    other_sizes: tuple["Samples", ...] = ()  # for calibration: the same images at the ends of a shape range

    def __len__(self) -> int:
        return len(self.names)

    @property
    def blocks(self) -> np.ndarray:
        """The block of each sample. The tiles of a picture are in one."""
        pictures = [origin.picture for origin in self.origins]
        return blocks(pictures[-1] + 1)[pictures]

    @property
    def tiled(self) -> bool:
        return self.inputs[0].settings.resize == "tile"

    def path(self, index: int, what: object) -> Path:
        return self.folder / f"{index}.{what}.npy"

    def load(self, index: int, what: object) -> np.ndarray:
        with NUMPY_HEADERS:
            return np.load(self.path(index, what))

    def batches(self, indices: Sequence[int]) -> list[Sequence[int]]:
        size = batch_size(self.inputs)
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def feed(self, batch: Sequence[int]) -> dict[str, np.ndarray]:
        """A short batch is filled by repeating its samples."""
        size = batch_size(self.inputs)
        feed = {}
        for number, entry in enumerate(self.inputs):
            rows = np.resize(batch, size if entry.shape.opt[:1] == (size,) else 1)
            parts = [self.load(index, number) for index in rows]
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            feed[entry.name] = images.normalize(values, entry) if self.are_pixels else values
        return feed

    def identity(self, indices: Iterable[int]) -> str:
        """Changes whenever what the model sees of these samples does."""
        settings = [entry.settings.model_dump(include={"divide_by", "mean", "std"}) for entry in self.inputs]
        numbers = [{key: np.asarray(value, float).tolist() for key, value in entry.items()} for entry in settings]
        chosen = list(indices)
        others = [other.identity(chosen) for other in self.other_sizes]
        return digest(numbers, self.are_pixels, [self.digests[index] for index in chosen], *others)

    def thumbnails(self) -> np.ndarray:
        return np.array([self.load(index, "thumbnail") for index in range(len(self))])


@dataclass(frozen=True)
class Listing:
    """Items that have been found and not yet read."""

    first: Any
    items: Iterable[Any]
    files: Sequence[Path] = ()
    masks: Iterable[Any] | None = None  # those that came with the images

    def shapes(self, names: Sequence[str]) -> dict[str, Shape]:
        """The shapes of the inputs, if the items are ready-made arrays."""
        item = unpack(self.first)
        if isinstance(item, Picture):
            return {}
        named = item if isinstance(item, Mapping) else {names[0]: item}
        return {names[0] if len(names) == 1 else name: np.shape(array) for name, array in named.items()}

    def picture_sizes(self) -> list[tuple[int, int]]:
        """The first item's width and height, if it is a picture."""
        item = unpack(self.first)
        return [item.size] if isinstance(item, Picture) else []


def list_items(
    source: Any, setting: str, masks: Sequence[Path] = (), *, rank: int = 4, preprocess: UserCode | None = None
) -> Listing:
    """`rank` is that of the model's input."""
    if isinstance(source, Path):
        files, listed = find_images(source, setting, masks, any_type=bool(preprocess))
        items = [Preprocessed(file, preprocess) for file in files] if preprocess else files
        return Listing(items[0], items, files, listed or None)
    source = reusable(source)
    first = next(snapshots(source), None)
    if first is None:
        raise InputError(f"{setting} is empty. A generator can be read only once; pass a list to use it again.")
    sides: list[Iterable[Any]] = [source]
    if isinstance(first, Pair):
        sides = [_Side(source, rank, 0), _Side(source, rank, 1)]
        first = next(iter(sides[0]))
    if preprocess and not isinstance(first, Path):
        raise InputError(f"input.preprocess takes paths, and {setting} holds none. Remove one of the two.")
    paths = list(itertools.takewhile(lambda item: isinstance(item, Path), sides[0]))
    if preprocess:
        sides[0] = [Preprocessed(path, preprocess) for path in paths]
        first = Preprocessed(first, preprocess)
    return Listing(first, sides[0], paths, sides[1] if len(sides) > 1 else None)


@dataclass(frozen=True)
class _Side:
    """The images of a source of pairs, or its masks."""

    pairs: Iterable[Any]
    rank: int
    side: int

    def __iter__(self) -> Iterator[Any]:
        return (pair[self.side] for pair in unbatched(self.pairs, self.rank))


def spool(items: Iterable[Any], inputs: Sequence[ModelInput], folder: Path) -> Samples:
    for entry in inputs:
        images.check_preprocessing(entry)

    def decode(numbered: tuple[int, Any]) -> tuple[str, str | None, Decoded]:
        number, item = numbered
        path = item.path if isinstance(item, Preprocessed) else item if isinstance(item, Path) else None
        name = str(path or f"item {number}")
        return name, name if path else None, images.decode(item, inputs, name)

    return _store(in_parallel(decode, enumerate(snapshots(items))), inputs, folder)


def stretched(samples: Samples, indices: Iterable[int], inputs: Sequence[ModelInput], folder: Path) -> Samples:
    """These samples at the sizes of other inputs, made from what is stored."""
    batch = batch_size(samples.inputs)

    def stretch(values: np.ndarray, old: ModelInput, new: ModelInput) -> np.ndarray:
        if not samples.are_pixels:
            shape = (1, *new.shape.opt[1:]) if old.shape.opt[:1] == (batch,) else new.shape.opt
            return resample({new.name: values}, {new.name: shape})[new.name]
        height, width = new.extent
        picture = fitting.fit(values[0] if old.channels_last else values[0].transpose(1, 2, 0), (width, height))
        return (picture if old.channels_last else picture.transpose(2, 0, 1))[None]

    def one(index: int) -> tuple[str, str | None, Decoded]:
        pairs = enumerate(zip(samples.inputs, inputs, strict=True))
        arrays = [stretch(samples.load(index, number), *pair) for number, pair in pairs]
        units = Units.BYTES if samples.are_pixels else Units.ARRAY
        return (
            samples.names[index],
            samples.origins[index].file,
            Decoded([arrays], units, [samples.origins[index].frame]),
        )

    return _store(in_parallel(one, indices), inputs, folder)


def _store(decoded: Iterable[tuple[str, str | None, Decoded]], inputs: Sequence[ModelInput], folder: Path) -> Samples:
    folder.mkdir(parents=True)
    store = Samples(folder, tuple(inputs), (), (), False)
    names: list[str] = []
    digests, origins, examples = [], [], {}
    for picture, (name, file, item) in enumerate(decoded):
        examples[item.units] = name
        for one, other in images.CLASHES:
            if one in examples and other in examples:
                raise InputError(f"{examples[one]} {one.value} and {examples[other]} {other.value}. Keep one kind.")
        for row, arrays in enumerate(item.samples):
            for number, array in enumerate(arrays):
                np.save(store.path(len(names), number), array)
            np.save(store.path(len(names), "thumbnail"), thumbnail(arrays, inputs))
            names.append(name if len(item.samples) == 1 else f"{name}[{row}]")
            digests.append(digest(*(array.tobytes() for array in arrays)))
            frame = item.frames[row] if item.frames else None
            origins.append(Origin(picture if frame else len(digests) - 1, file, frame))
    return replace(
        store,
        names=tuple(names),
        digests=tuple(digests),
        are_pixels=Units.ARRAY not in examples,
        origins=tuple(origins),
    )
