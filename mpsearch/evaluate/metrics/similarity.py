"""The norm of the error over the norm of FP32's output."""

from collections.abc import Sequence

import numpy as np

from mpsearch.errors import InputError
from mpsearch.evaluate.dataset import Dataset
from mpsearch.evaluate.metrics.interface import CURE, Metric, Outputs, Records, Resamples, Sample, Scores
from mpsearch.files import digest


class Similarity(Metric):
    name = "relative output error"
    higher_is_better = False

    def measure(self, outputs: Outputs, sample: Sample) -> np.ndarray:
        """The power of the error and of FP32, for each output. A row that only one side has is all error."""
        rows = []
        for name, expected in self.reference(sample.index).items():
            found, expected = outputs[name].astype(float), expected.astype(float)
            if found.shape != expected.shape:
                shape = np.maximum(found.shape, expected.shape)
                found, expected = (np.pad(side, [(0, n) for n in shape - side.shape]) for side in (found, expected))
            rows.append([np.square(found - expected).sum(), np.square(expected).sum()])
        return np.array(rows).reshape(-1, 2)

    def score(self, records: Records) -> float:
        return float(_errors(np.sum(records, 0)[None]).max())

    def scores(self, records: Records, resamples: Resamples) -> Scores:
        return Scores(dict(zip(self.scored, _errors(resamples.sums(records)).T, strict=True)))

    def check(self, dataset: Dataset, indices: Sequence[int], fp32: Records) -> None:
        if self.scored and not np.array(fp32)[..., 1].any():
            raise InputError(
                f"FP32's outputs are empty or zero on every image, so every plan would pass. {CURE}, and that the "
                "images show what it looks for."
            )


def _errors(sums: np.ndarray) -> np.ndarray:
    """A set of images in which FP32 finds nothing has no norm of its own, and takes that of the first."""
    return np.sqrt(sums[..., 0] / np.maximum(np.where(sums[..., 1] > 0, sums[..., 1], sums[0, :, 1]), 1e-30))


def make(dataset: Dataset) -> tuple[Metric, str]:
    return Similarity(dataset.samples, dataset.scored), digest(dataset.identity, "similarity", *dataset.unscored)
