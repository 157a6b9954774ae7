"""An experiment's data, read and checked before any long work."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpsearch.config.experiment import Data, Experiment
from mpsearch.data.discover import find_masks
from mpsearch.data.items import snapshots
from mpsearch.data.masks import read_mask
from mpsearch.data.outputs import MaskOutput
from mpsearch.data.samples import Listing, Samples, list_items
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
    masks: Callable[[], Masks]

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
        resize = samples.inputs[0].settings.resize if samples.are_pixels else "stretch"

        def store(numbered: tuple[int, Any]) -> tuple[str, frozenset[int], str]:
            index, mask = numbered
            name = str(mask) if isinstance(mask, Path) else f"Mask {index}"
            frame = samples.frames[index] if index < len(samples) else None
            values = read_mask(mask, frame, name, data, output, resize)
            np.save(samples.path(index, f"mask{number}"), values)
            return name, frozenset(np.flatnonzero(np.bincount(values.ravel())).tolist()), digest(values.tobytes())

        stored = list(in_parallel(store, enumerate(masks)))
        if len(stored) != len(samples):
            raise InputError(f"There are {len(samples)} images and {len(stored)} masks. Give one mask for each image.")
        return {name: values for name, values, _ in stored}, [content for *_, content in stored]


def list_images(data: Data) -> Listing:
    given = data.masks.values() if isinstance(data.masks, Mapping) else [data.masks]
    return list_items(data.images, "data.images", [masks for masks in given if isinstance(masks, Path)])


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
        if isinstance(masks, Path) and len(listing.files) != len(samples):
            raise InputError("A folder of masks needs one image in each file of data.images, to match them by name.")
        found[name] = find_masks(masks, listing.files) if isinstance(masks, Path) else snapshots(masks, indexed=True)
    return found
