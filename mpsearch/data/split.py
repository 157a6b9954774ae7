"""Which images the search may see, and which are kept to check its answer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from mpsearch.data.iou import MIN_CLASS_PIXELS
from mpsearch.data.likeness import Gallery
from mpsearch.errors import InputError

MIN_IMAGES = 6
MIN_HELD_OUT = 2  # blocks of images: one alone has no spread
MAX_SEARCH_IMAGES = 200
HELD_OUT_SHARE = 1 / 3
T = TypeVar("T")


@dataclass(frozen=True)
class Split:
    search: list[int]  # shuffled, so that any first few are a fair sample
    held_out: list[int]


class Pool:
    """What a split has to know of the images. `calibration` holds the thumbnails of data.calibration, and `masks`
    the places of the true classes, by output."""

    def __init__(
        self,
        thumbnails: np.ndarray,
        calibration: Iterable[np.ndarray],
        masks: Mapping[str, np.ndarray],
        tile_blocks: np.ndarray | None = None,
    ):
        self.gallery, self.tiled = Gallery(thumbnails, masks.values()), tile_blocks is not None
        self.blocks = blocks(len(thumbnails)) if tile_blocks is None else tile_blocks
        self.calibrated = {index for thumbnail in calibration for index in self.gallery.looking_like(thumbnail)}
        self.pixels = {name: places.sum(-1) for name, places in masks.items()}  # as (images, classes)
        self.labelled = np.ones(len(thumbnails), bool)
        if masks:
            self.labelled = np.hstack(list(self.pixels.values())).sum(1) >= MIN_CLASS_PIXELS


def blocks(count: int) -> np.ndarray:
    """The block of each image. Neighbouring files are often frames of one video, so they go together."""
    return np.arange(count) * min(count, 36) // count


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * step + 1) * len(items) // (2 * count)] for step in range(count)]


def split_images(pool: Pool, seed: int) -> Split:
    """Images are told apart by their looks: a near copy of one that is searched or calibrated on is not held out, and
    nor is one whose mask has nothing to score."""
    original = pool.gallery.originals()
    groups = np.unique(original[pool.labelled])
    if len(groups) < MIN_IMAGES:
        which = "" if pool.labelled.all() else " with a mask that is not all 'ignore'"
        raise InputError(
            f"data.images has {len(groups)} different images{which}, counting near copies as one, too few to hold any "
            f"out for checking the answer. Give at least {MIN_IMAGES}; 100 or more make the check tight."
        )
    free = np.setdiff1d(groups, original[list(pool.calibrated)])
    if len(free) < MIN_HELD_OUT:
        raise InputError(
            f"data.calibration holds copies or near copies of all but {len(free)} of data.images, too few to hold out "
            "for checking the answer. Calibrate on other images, or remove data.calibration."
        )
    random = np.random.default_rng(seed)
    possible = np.unique(pool.blocks[free])
    wanted = max(MIN_HELD_OUT, round(len(possible) * HELD_OUT_SHARE * len(groups) / len(free)))
    stretches = np.array_split(possible, min(len(possible), wanted))
    chosen = [random.choice(stretch) for stretch in stretches]  # from all over the data
    # Copies go with their original, but a tile stays with its picture.
    kept = np.isin(pool.blocks, chosen) if pool.tiled else np.isin(original, free[np.isin(pool.blocks[free], chosen)])
    shuffled = random.permutation(np.flatnonzero(~kept)).tolist()
    search = sorted(shuffled, key=lambda index: not pool.labelled[index])[:MAX_SEARCH_IMAGES]
    return unseen(Split(search, np.flatnonzero(kept).tolist()), pool)


def unseen(split: Split, pool: Pool) -> Split:
    """The split with only those held-out images that add something to the check: labelled, and like no other."""
    seen = pool.calibrated.union(*map(pool.gallery.copies_of, split.search))
    held_out = []
    for index in split.held_out:
        if index not in seen and pool.labelled[index]:
            held_out.append(index)
            seen.update(pool.gallery.copies_of(index))
    if len(set(pool.blocks[held_out])) < MIN_HELD_OUT or not split.search:
        raise InputError(
            f"Only {len(held_out)} of the images that could be held out differ from those that the search sees, too "
            "few to check the answer on. Add images of other scenes to data.images, or remove the near copies."
        )
    for name, pixels in pool.pixels.items():
        if np.count_nonzero(pixels[held_out].any(1)) < MIN_HELD_OUT or pixels[held_out].sum(0).max() < MIN_CLASS_PIXELS:
            raise InputError(
                f"The held-out masks of '{name}' are next to all 'ignore', so they cannot check the answer. "
                "Give more labelled images, and check data.ignore_index and data.label_map."
            )
    return Split(split.search, held_out)
