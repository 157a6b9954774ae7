"""The ways of judging a candidate against FP32.

A metric turns one image's outputs into a tally. Tallies add up, so that a loss over any set of images, or any
resample of them, needs no second run.
"""

import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mpsearch.data import score
from mpsearch.data.outputs import MaskOutput
from mpsearch.data.samples import Samples
from mpsearch.data.score import Loss
from mpsearch.data.split import blocks
from mpsearch.errors import InputError

Outputs = Mapping[str, np.ndarray]
# The rows of an mIoU tally.
AGAINST_FP32, AGAINST_MASKS, FP32_AGAINST_MASKS = range(3)


class Metric(Protocol):
    @property
    def samples(self) -> Samples: ...

    @property
    def name(self) -> str: ...

    def remember(self, index: int, outputs: Outputs) -> None:
        """Keeps what is needed of FP32's outputs."""

    def tally(self, index: int, outputs: Outputs) -> np.ndarray: ...

    def loss(self, indices: Sequence[int], tallies: np.ndarray) -> Loss: ...


def _resampled(samples: Samples, indices: Sequence[int], tallies: np.ndarray) -> np.ndarray:
    return score.resampled(tallies, blocks(len(samples))[list(indices)])


@dataclass(frozen=True)
class MeanIoU:
    samples: Samples
    outputs: tuple[MaskOutput, ...]
    class_tables: Mapping[str, np.ndarray]  # for the outputs that have masks

    @property
    def name(self) -> str:
        return "mIoU loss against masks" if self.class_tables else "label-free mIoU loss"

    @property
    def classes(self) -> int:
        return max(output.classes for output in self.outputs)

    @property
    def comparisons(self) -> list[tuple[int, int]]:
        """Each output's number, with each row of the tally that depends on the candidate."""
        masked = [(n, AGAINST_MASKS) for n, output in enumerate(self.outputs) if output.name in self.class_tables]
        return [(number, AGAINST_FP32) for number in range(len(self.outputs))] + masked

    def reference(self, index: int, number: int) -> np.ndarray:
        return np.load(self.samples.path(index, f"reference{number}"))

    def truth(self, index: int, number: int) -> np.ndarray:
        return self.class_tables[self.outputs[number].name].take(np.load(self.samples.path(index, f"mask{number}")))

    def remember(self, index: int, outputs: Outputs) -> None:
        for number, output in enumerate(self.outputs):
            np.save(self.samples.path(index, f"reference{number}"), output.labels(outputs[output.name]))

    def tally(self, index: int, outputs: Outputs) -> np.ndarray:
        """Shaped (outputs, the three comparisons, the three counts, classes)."""
        tally = np.zeros((len(self.outputs), 3, 3, self.classes), np.int64)
        for number, output in enumerate(self.outputs):
            predicted, reference = output.labels(outputs[output.name]), self.reference(index, number)
            pairs = [(reference, predicted)]
            if output.name in self.class_tables:
                truth = self.truth(index, number)
                pairs += [(truth, predicted), (truth, reference)]
            for row, pair in enumerate(pairs):
                tally[number, row, :, : output.classes] = score.count(*pair, output.classes)
        return tally

    def class_iou(self, sums: np.ndarray, number: int, *, masks: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scored classes, with FP32's IoU and the candidate's for each row of `sums`."""
        own = sums[:, number, AGAINST_MASKS if masks else AGAINST_FP32]
        scored = score.class_set(own[0])
        after = score.iou(own[..., scored])
        before = score.iou(sums[:, number, FP32_AGAINST_MASKS][..., scored]) if masks else after * 0 + 1
        return scored, before, after

    def loss(self, indices: Sequence[int], tallies: np.ndarray) -> Loss:
        sums = _resampled(self.samples, indices, tallies)
        free, masked = {}, {}
        for number, output in enumerate(self.outputs):
            free[output.name] = np.subtract(*self.class_iou(sums, number, masks=False)[1:])
            if output.name in self.class_tables:
                masked[output.name] = np.subtract(*self.class_iou(sums, number, masks=True)[1:])
        used = free | masked
        worst_class = np.nan_to_num(np.concatenate(list(used.values()), axis=1)).max(1, initial=0)
        return replace(
            score.summarize({name: score.mean(losses) for name, losses in used.items()}, len(indices)),
            label_free=max(float(score.mean(losses[0])) for losses in free.values()),
            with_masks=max((float(score.mean(losses[0])) for losses in masked.values()), default=None),
            worst_class=float(worst_class[0]),
            worst_class_error=float(worst_class[1:].std()),
        )


@dataclass(frozen=True)
class _KeepsOutputs:
    samples: Samples
    outputs: tuple[str, ...]

    def remember(self, index: int, outputs: Outputs) -> None:
        for number, name in enumerate(self.outputs):
            np.save(self.samples.path(index, f"reference{number}"), outputs[name])

    def reference(self, index: int) -> dict[str, np.ndarray]:
        return {name: np.load(self.samples.path(index, f"reference{n}")) for n, name in enumerate(self.outputs)}


@dataclass(frozen=True)
class Similarity(_KeepsOutputs):
    """The norm of the error over the norm of FP32's output."""

    name = "relative output error"

    def tally(self, index: int, outputs: Outputs) -> np.ndarray:
        pairs = [(outputs[name].astype(float), values.astype(float)) for name, values in self.reference(index).items()]
        if any(found.shape != expected.shape for found, expected in pairs):
            raise InputError(
                "The outputs change shape from one precision to another, so name your own metric function."
            )
        return np.array([[np.square(found - expected).sum(), np.square(expected).sum()] for found, expected in pairs])

    def loss(self, indices: Sequence[int], tallies: np.ndarray) -> Loss:
        sums = _resampled(self.samples, indices, tallies)
        errors = np.sqrt(sums[..., 0] / np.maximum(sums[..., 1], 1e-30))
        return score.summarize(dict(zip(self.outputs, errors.T, strict=True)), len(indices))


@dataclass(frozen=True)
class OwnFunction(_KeepsOutputs):
    """The mean over images of `function(reference, candidate)`."""

    function: Callable[[Outputs, Outputs], float] | str
    name = "loss by your function"

    def tally(self, index: int, outputs: Outputs) -> np.ndarray:
        function = load_function(self.function) if isinstance(self.function, str) else self.function
        try:
            value = float(function(self.reference(index), dict(outputs)))
        except Exception as error:
            raise InputError(
                f"The metric failed on {self.samples.names[index]} with {error!r}. It is called as "
                "function(reference, candidate) with two dicts of arrays, and returns that image's loss."
            ) from None
        return np.array([value, 1.0])

    def loss(self, indices: Sequence[int], tallies: np.ndarray) -> Loss:
        sums = _resampled(self.samples, indices, tallies)
        return score.summarize({"all": sums[:, 0] / sums[:, 1]}, len(indices))


@cache
def load_function(address: str) -> Any:
    file, _, name = address.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"metric: {file} does not exist. Paths are relative to the experiment file.")
    try:
        return runpy.run_path(file)[name]
    except Exception as error:
        raise InputError(f"metric: the function '{name}' could not be loaded from {file}: {error!r}") from None
