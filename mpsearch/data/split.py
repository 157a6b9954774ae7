"""Which images the search may see, and which are kept to check its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from mpsearch.errors import InputError

MIN_IMAGES = 6
MAX_SEARCH_IMAGES = 200
HELD_OUT_SHARE = 1 / 3
T = TypeVar("T")


@dataclass(frozen=True)
class Split:
    search: list[int]  # shuffled, so that any first few are a fair sample
    held_out: list[int]


def blocks(count: int) -> np.ndarray:
    """The block of each image. Neighbouring files are often frames of one video, so they go together."""
    return np.arange(count) * min(count, 36) // count


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * step + 1) * len(items) // (2 * count)] for step in range(count)]


def split_images(digests: Sequence[str], calibration: Sequence[str], seed: int) -> Split:
    """Images are told apart by content: a copy of one that is searched or calibrated on is not held out."""
    if len(set(digests)) < MIN_IMAGES:
        raise InputError(
            f"data.images has {len(set(digests))} different images, too few to hold any out for checking the answer. "
            f"Give at least {MIN_IMAGES}; 100 or more make the check tight."
        )
    random = np.random.default_rng(seed)
    block = blocks(len(digests))
    stretches = np.array_split(np.arange(block[-1] + 1), max(1, round((block[-1] + 1) * HELD_OUT_SHARE)))
    kept = np.isin(block, [random.choice(stretch) for stretch in stretches])  # one from each part of the data
    search = random.permutation(np.flatnonzero(~kept))[:MAX_SEARCH_IMAGES].tolist()
    seen = {digests[index] for index in search} | set(calibration)
    held_out = [index for index in np.flatnonzero(kept).tolist() if digests[index] not in seen]
    if not held_out:
        raise InputError("Every image that could be held out is a copy of another. Remove the copies from data.images.")
    return Split(search, held_out)
