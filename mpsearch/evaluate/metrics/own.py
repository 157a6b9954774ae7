"""The user's own metric, as a function of FP32's outputs and a candidate's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mpsearch.config.user_code import UserCode, code_of
from mpsearch.errors import InputError
from mpsearch.evaluate.dataset import Dataset
from mpsearch.evaluate.metrics import own_class
from mpsearch.evaluate.metrics.interface import Metric, Outputs, Records, Sample
from mpsearch.evaluate.metrics.spoiling import SPOILING
from mpsearch.files import digest

SPOILED_IMAGES = 6
USAGE = ". It is called as function(reference, candidate) with two dicts of arrays, and returns that image's loss."


@dataclass(frozen=True)
class OwnFunction(Metric):
    """The mean over images of `function(reference, candidate)`."""

    code: UserCode
    name = "loss by your function"
    higher_is_better = False

    def measure(self, outputs: Outputs, sample: Sample) -> float:
        with self.code.running(f"on {sample.name}", USAGE) as function:
            return float(function(self.reference(sample.index), {name: outputs[name] for name in self.scored}))

    def score(self, records: Records) -> float:
        return sum(records) / len(records)

    def check(self, dataset: Dataset, indices: Sequence[int], fp32: Records) -> None:
        if not abs(own := self.score(fp32)) < 1e-6:
            raise InputError(
                f"The metric gives {own:g} for FP32 against itself. It must return a loss: 0 for equal outputs."
            )
        # Where FP32 finds nothing, there is nothing to spoil.
        filled = (index for index in indices if all(values.size for values in self.reference(index).values()))
        images = [index for index, _ in zip(filled, range(SPOILED_IMAGES), strict=False)]
        losses = {}
        for name, spoil in SPOILING.items() if images else ():
            with suppress(InputError), np.errstate(all="ignore"):  # it may refuse outputs that no model gives
                spoiled = [{key: spoil(values) for key, values in self.reference(index).items()} for index in images]
                loss = self.score(list(map(self.measure, spoiled, map(self.sample, images))))
                if np.isfinite(loss):
                    losses[name] = float(loss)
        if not losses:
            return
        worst = min(losses, key=losses.__getitem__)
        if losses[worst] < -0.25 * max(0, *losses.values()):
            raise InputError(
                f"The metric gives {losses[worst]:.3g} for FP32's outputs {worst}, less than the 0 of equal ones, so "
                "a broken plan would pass. It must return a loss, which grows with any error: change its sign, or "
                "take abs()."
            )
        if len(losses) == len(SPOILING) and not any(losses.values()):
            raise InputError(
                "The metric gives 0 however wrong the outputs are, so every plan would pass. Return a loss."
            )


def make(dataset: Dataset) -> tuple[Metric, str]:
    source = code_of("metric", dataset.experiment.metric)
    code, identity = UserCode("metric", dataset.experiment.metric, digest(*source)), [dataset.identity, *source]
    with code.running("to start") as own:
        is_class = hasattr(own, "measure") or hasattr(own, "score") or not callable(own)
    if is_class:
        metric, labels = own_class.make(dataset, code)
        return metric, digest(*identity, *dataset.unscored, labels)
    if dataset.experiment.data.masks is not None:
        raise InputError(
            "A metric function gets no labels. Remove data.masks, or write a class with measure and score."
        )
    return OwnFunction(dataset.samples, dataset.scored, code), digest(*identity, *dataset.unscored)
