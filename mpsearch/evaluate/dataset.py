"""An experiment's data, read and checked before any long work."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpsearch.config.experiment import Data, Experiment
from mpsearch.data.discover import find_masks
from mpsearch.data.items import reusable, snapshots
from mpsearch.data.masks import read_mask
from mpsearch.data.outputs import MaskOutput
from mpsearch.data.samples import Listing, Samples
from mpsearch.errors import InputError, suggest
from mpsearch.files import digest
from mpsearch.graph.network import Feed, Network
from mpsearch.graph.session import in_parallel

Masks = Mapping[str, Iterable[Any]]  # for each output that has them, one for each image


@dataclass(frozen=True)
class Dataset:
    """All that a metric is made from."""

    experiment: Experiment
    network: Network
    samples: Samples
    fp32: Feed  # the model's output for one batch
    listing: Listing
    masks: Callable[[], Masks]
    unnormalized: Callable[[], Network | None]  # the network before it took pixels, unless only an export is here

    @property
    def identity(self) -> str:
        return self.samples.identity(range(len(self.samples)))

    @property
    def scored(self) -> tuple[str, ...]:
        return tuple(name for name in self.fp32 if self.experiment.outputs.get(name) != "keep")

    @property
    def unscored(self) -> list[str]:
        return sorted(f"{name}: {kind}" for name, kind in self.experiment.outputs.items() if kind in ("keep", "drop"))

    def spool_masks(self, number: int, output: MaskOutput) -> tuple[dict[str, frozenset[int]], list[str]]:
        """Stores this output's true masks beside the images. Returns the values in each, and their digests."""
        samples, masks, data = self.samples, self.masks()[output.name], self.experiment.data
        has_sizing = samples.are_pixels or self.experiment.preprocess
        resize = samples.inputs[0].settings.resize if has_sizing else "stretch"
        rows = defaultdict(list)
        for index, origin in enumerate(samples.origins):
            rows[origin.picture].append(index)

        def store(numbered: tuple[int, Any]) -> tuple[str, frozenset[int], list[str]]:
            picture, mask = numbered
            name, own = str(mask) if isinstance(mask, Path) else f"Mask {picture}", rows.get(picture, [])
            frames, seen, content = [samples.origins[index].frame for index in own], set(), []
            for index, values in zip(own, read_mask(mask, frames, name, data, output, resize), strict=False):
                np.save(samples.path(index, f"mask{number}"), values)
                seen.update(np.flatnonzero(np.bincount(values.ravel())).tolist())
                content.append(digest(values.tobytes()))
            return name, frozenset(seen), content

        stored = list(in_parallel(store, enumerate(snapshots(masks, indexed=True))))
        if len(stored) != len(rows):
            raise InputError(f"There are {len(rows)} images and {len(stored)} masks. Give one mask for each image.")
        return {name: values for name, values, _ in stored}, [one for *_, content in stored for one in content]


def mask_folders(data: Data) -> list[Path]:
    given = data.masks.values() if isinstance(data.masks, Mapping) else [data.masks]
    return [masks for masks in given if isinstance(masks, Path)]


def list_masks(experiment: Experiment, listing: Listing, samples: Samples, outputs: Sequence[str]) -> Masks:
    given = experiment.data.masks if experiment.data.masks is not None else listing.masks or {}
    possible = [name for name in outputs if experiment.outputs.get(name) not in ("values", "keep")]
    if not isinstance(given, Mapping):
        if len(possible) > 1:
            raise InputError(
                f"The model has several outputs. Say whose masks these are: data.masks: {{{possible[0]}: FOLDER}}."
            )
        given = {(possible or outputs)[0]: given}
    found: dict[str, Iterable[Any]] = {}
    for name, masks in given.items():
        if (kind := experiment.outputs.get(name)) in ("values", "keep", "drop"):
            raise InputError(f"There are masks for '{name}', but outputs says {kind}. Remove one of the two.")
        if name not in outputs:
            raise InputError(
                f"data.masks names '{name}', which is not an output of the model. {suggest(name, outputs)}"
            )
        if isinstance(masks, Path) and len(listing.files) != samples.origins[-1].picture + 1:
            raise InputError("A folder of masks needs one image in each file of data.images, to match them by name.")
        found[name] = find_masks(masks, listing.files) if isinstance(masks, Path) else reusable(masks, indexed=True)
    return found
