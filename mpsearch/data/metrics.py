"""The ways of judging a candidate against FP32.

A metric turns one image's outputs into a tally. Tallies add up, so that a loss over any set of images, or any
resample of them, needs no second run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from mpsearch.data import score
from mpsearch.data.function import load_function
from mpsearch.data.likeness import places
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

    @property
    def scored(self) -> tuple[str, ...]:
        """The outputs that it reads."""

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
    def scored(self) -> tuple[str, ...]:
        return tuple(output.name for output in self.outputs)

    @property
    def classes(self) -> int:
        return max(output.classes for output in self.outputs)

    @property
    def comparisons(self) -> list[tuple[int, int]]:
        """Each output's number, with each row of the tally that depends on the candidate."""
        masked = [(n, AGAINST_MASKS) for n, output in enumerate(self.outputs) if output.name in self.class_tables]
        return [(number, AGAINST_FP32) for number in range(len(self.outputs))] + masked

    def reference(self, index: int, number: int) -> np.ndarray:
        return self.samples.load(index, f"reference{number}")

    def truth(self, index: int, number: int) -> np.ndarray:
        return self.class_tables[self.outputs[number].name].take(self.samples.load(index, f"mask{number}"))

    def true_places(self) -> dict[str, np.ndarray]:
        """Where the classes lie in each image's mask, for each output that has masks."""
        return {
            output.name: np.array([places(self.truth(i, number), output.levels) for i in range(len(self.samples))])
            for number, output in enumerate(self.outputs)
            if output.name in self.class_tables
        }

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
                tally[number, row, :, : output.classes] = output.count(*pair)
        return tally

    def class_iou(self, sums: np.ndarray, number: int, *, masks: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which classes are scored, with FP32's IoU and the candidate's for every class and each row of `sums`."""
        own = sums[:, number, AGAINST_MASKS if masks else AGAINST_FP32]
        after = score.iou(own)
        return (
            score.class_set(own[0]),
            score.iou(sums[:, number, FP32_AGAINST_MASKS]) if masks else after * 0 + 1,
            after,
        )

    def loss(self, indices: Sequence[int], tallies: np.ndarray) -> Loss:
        sums = _resampled(self.samples, indices, tallies)
        free, masked = {}, {}
        of_scored, of_all, shares = [], [], []
        for number, output in enumerate(self.outputs):
            scored, before, after = self.class_iou(sums, number, masks=False)
            free[output.name] = score.mean((before - after)[:, scored])
            hits = sums[:, number, AGAINST_FP32, 1]
            if output.name in self.class_tables:
                scored, before, after = self.class_iou(sums, number, masks=True)
                masked[output.name] = score.mean((before - after)[:, scored])
                hits = sums[:, number, FP32_AGAINST_MASKS, 0]
            of_all.append(before - after)
            of_scored.append((before - after)[:, scored])
            # A share of next to nothing is noise, so it counts only where FP32 really finds the class.
            found = np.where((hits >= score.MIN_CLASS_PIXELS) & (before >= score.MIN_CLASS_IOU), before, np.nan)
            shares.append((1 - after / found)[:, scored & np.isfinite(found[0])])
        worst_class, any_class, share = (score.worst(np.hstack(part)) for part in (of_scored, of_all, shares))
        return replace(
            score.summarize(free | masked, len(indices)),
            label_free=max(float(losses[0]) for losses in free.values()),
            with_masks=max((float(losses[0]) for losses in masked.values()), default=None),
            worst_class=worst_class[0],
            worst_class_error=worst_class[1],
            any_class=any_class[0],
            any_class_error=any_class[1],
            class_share=share[0],
            class_share_error=share[1],
        )


@dataclass(frozen=True)
class _KeepsOutputs:
    samples: Samples
    scored: tuple[str, ...]

    def remember(self, index: int, outputs: Outputs) -> None:
        for number, name in enumerate(self.scored):
            np.save(self.samples.path(index, f"output{number}"), outputs[name])

    def reference(self, index: int) -> dict[str, np.ndarray]:
        return {name: self.samples.load(index, f"output{n}") for n, name in enumerate(self.scored)}


@dataclass(frozen=True)
class Similarity(_KeepsOutputs):
    """The norm of the error over the norm of FP32's output. A row that only one side has is all error."""

    name = "relative output error"

    def tally(self, index: int, outputs: Outputs) -> np.ndarray:
        rows = []
        for name, expected in self.reference(index).items():
            found, expected = outputs[name].astype(float), expected.astype(float)
            if found.shape != expected.shape:
                shape = np.maximum(found.shape, expected.shape)
                found, expected = (np.pad(side, [(0, n) for n in shape - side.shape]) for side in (found, expected))
            rows.append([np.square(found - expected).sum(), np.square(expected).sum()])
        return np.array(rows)

    def loss(self, indices: Sequence[int], tallies: np.ndarray) -> Loss:
        sums = _resampled(self.samples, indices, tallies)
        # A resample in which FP32 finds nothing has no norm of its own.
        errors = np.sqrt(sums[..., 0] / np.maximum(np.where(sums[..., 1] > 0, sums[..., 1], sums[0, :, 1]), 1e-30))
        return score.summarize(dict(zip(self.scored, errors.T, strict=True)), len(indices))


@dataclass(frozen=True)
class OwnFunction(_KeepsOutputs):
    """The mean over images of `function(reference, candidate)`."""

    function: Callable[[Outputs, Outputs], float] | str
    version: str  # a digest of its code
    name = "loss by your function"

    def tally(self, index: int, outputs: Outputs) -> np.ndarray:
        function = load_function(self.function, self.version) if isinstance(self.function, str) else self.function
        try:
            value = float(function(self.reference(index), {name: outputs[name] for name in self.scored}))
        except Exception as error:
            raise InputError(
                f"The metric failed on {self.samples.names[index]} with {error!r}. It is called as "
                "function(reference, candidate) with two dicts of arrays, and returns that image's loss."
            ) from None
        return np.array([value, 1.0])

    def loss(self, indices: Sequence[int], tallies: np.ndarray) -> Loss:
        sums = _resampled(self.samples, indices, tallies)
        return score.summarize({"all": sums[:, 0] / sums[:, 1]}, len(indices))


@dataclass(frozen=True)
class MasksAndValues:
    """For a model with both kinds of output. The masks give the loss, and the values' error rides along in it."""

    masks: MeanIoU
    values: Similarity

    @property
    def samples(self) -> Samples:
        return self.masks.samples

    @property
    def name(self) -> str:
        return self.masks.name

    @property
    def scored(self) -> tuple[str, ...]:
        return (*self.masks.scored, *self.values.scored)

    def remember(self, index: int, outputs: Outputs) -> None:
        self.masks.remember(index, outputs)
        self.values.remember(index, outputs)

    def tally(self, index: int, outputs: Outputs) -> np.ndarray:
        return np.concatenate([part.tally(index, outputs).ravel() for part in (self.masks, self.values)])

    def apart(self, tallies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tallies of the masks, and of the values."""
        masks, values = np.split(tallies, [-2 * len(self.values.scored)], axis=1)
        return masks.reshape(len(tallies), len(self.masks.outputs), 3, 3, -1), values.reshape(len(tallies), -1, 2)

    def loss(self, indices: Sequence[int], tallies: np.ndarray) -> Loss:
        of_masks, of_values = self.apart(tallies)
        masks, values = self.masks.loss(indices, of_masks), self.values.loss(indices, of_values)
        return replace(masks, outputs=masks.outputs | values.outputs, values=values.value, values_error=values.error)


def mask_metric(metric: Metric | None) -> MeanIoU | None:
    """The part of a metric that scores masks."""
    if isinstance(metric, MasksAndValues):
        return metric.masks
    return metric if isinstance(metric, MeanIoU) else None


def parts(metric: Metric, tallies: np.ndarray) -> list[tuple[Metric, np.ndarray]]:
    """The plain metrics that this one is made of, masks first, each with its share of the tallies."""
    if isinstance(metric, MasksAndValues):
        return list(zip((metric.masks, metric.values), metric.apart(tallies), strict=True))
    return [(metric, tallies)]
