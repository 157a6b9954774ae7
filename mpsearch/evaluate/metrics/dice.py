"""The mean of the classes' Dice scores, from the same counts as mIoU."""

import numpy as np

from mpsearch.config.experiment import Experiment
from mpsearch.evaluate.dataset import Dataset
from mpsearch.evaluate.metrics import miou
from mpsearch.evaluate.metrics.interface import Metric
from mpsearch.files import digest


class MeanDice(miou.MeanIoU):
    score_name = "Dice"

    def per_class(self, overlap: np.ndarray) -> np.ndarray:
        return 2 * overlap / (1 + overlap)

    def asked(self, experiment: Experiment) -> float | None:
        return experiment.max_loss


def make(dataset: Dataset) -> tuple[Metric, str]:
    metric, identity = miou.make(dataset, MeanDice)
    return metric, digest(identity, "dice")
