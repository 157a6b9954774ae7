"""The user's own metric."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mpsearch.errors import InputError
from mpsearch.evaluate.dataset import Dataset
from mpsearch.evaluate.metrics.interface import Metric, Outputs, Records, Sample
from mpsearch.evaluate.metrics.user_code import code_of, load_function
from mpsearch.files import digest

SPOILED_IMAGES = 6


@dataclass(frozen=True)
class OwnFunction(Metric):
    """The mean over images of `function(reference, candidate)`."""

    function: Callable[[Outputs, Outputs], float] | str
    version: str  # a digest of its code
    name = "loss by your function"
    higher_is_better = False

    def measure(self, outputs: Outputs, sample: Sample) -> float:
        function = load_function(self.function, self.version) if isinstance(self.function, str) else self.function
        try:
            return float(function(self.reference(sample.index), {name: outputs[name] for name in self.scored}))
        except Exception as error:
            raise InputError(
                f"The metric failed on {sample.name} with {error!r}. It is called as "
                "function(reference, candidate) with two dicts of arrays, and returns that image's loss."
            ) from None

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
    code = code_of(given := dataset.experiment.metric)
    metric = OwnFunction(dataset.samples, dataset.scored, given, digest(*code))
    return metric, digest(dataset.identity, *code, *dataset.unscored)


def _shuffled(values: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(values.ravel()).reshape(values.shape)


def _towards(extreme: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Every value becomes the extreme of itself and another, which keeps it one that the output can hold."""
    return lambda values: np.asarray(extreme(np.stack([values, _shuffled(values)])))


SPOILING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "shuffled": _shuffled,
    "made larger": _towards(lambda pairs: pairs.max(0)),
    "made smaller": _towards(lambda pairs: pairs.min(0)),
    "set to zero": np.zeros_like,
}
