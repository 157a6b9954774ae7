"""Stops a run in which every plan would pass, because FP32's answers or the metric say nothing."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from mpsearch.data import score
from mpsearch.data.metrics import AGAINST_FP32, FP32_AGAINST_MASKS, MeanIoU, Metric, OwnFunction, Similarity, parts
from mpsearch.errors import InputError

MIN_KAPPA = 0.1  # agreement with the masks beyond chance
SPOILED_IMAGES = 6
CURE = "Check input.color, input.divide_by, input.mean and input.std against how the model was trained"


def check_reference(metric: Metric, indices: Sequence[int], tallies: np.ndarray) -> None:
    """`tallies` are FP32's own, on these images."""
    for part, own in parts(metric, tallies):
        if isinstance(part, MeanIoU):
            _check_masks(part, own.sum(0))
        elif isinstance(part, OwnFunction):
            _check_function(part, indices, own)
        elif isinstance(part, Similarity) and not own[..., 1].any():
            raise InputError(
                f"FP32's outputs are empty or zero on every image, so every plan would pass. {CURE}, and that the "
                "images show what it looks for."
            )


def _check_masks(metric: MeanIoU, sums: np.ndarray) -> None:
    for output, counts in zip(metric.outputs, sums, strict=True):
        predicted, against_masks = counts[AGAINST_FP32], counts[FP32_AGAINST_MASKS]
        if score.class_set(predicted).sum() < (1 if output.multilabel else 2):
            answer = "no class anywhere" if output.multilabel else f"class {predicted[1].argmax()} everywhere"
            raise InputError(
                f"FP32 predicts {answer} in '{output.name}', so every plan would pass. {CURE}, and that the images "
                "show what it looks for."
            )
        if output.name not in metric.class_tables:
            continue
        if (score.miou(against_masks) if output.multilabel else score.kappa(against_masks)) <= MIN_KAPPA:
            raise InputError(
                f"FP32 scores near chance against the masks of '{output.name}' (mIoU {score.miou(against_masks):.3f}), "
                f"so every plan would pass. {CURE}, and that the masks number the classes as the model does "
                "(data.label_map)."
            )


def _check_function(metric: OwnFunction, indices: Sequence[int], tallies: np.ndarray) -> None:
    if not abs(own := tallies[:, 0].mean()) < 1e-6:
        raise InputError(
            f"The metric gives {own:g} for FP32 against itself. It must return a loss: 0 for equal outputs."
        )
    # Where FP32 finds nothing, there is nothing to spoil.
    filled = (index for index in indices if all(values.size for values in metric.reference(index).values()))
    images = [index for index, _ in zip(filled, range(SPOILED_IMAGES), strict=False)]
    losses = {}
    for name, spoil in SPOILING.items() if images else ():
        with suppress(InputError), np.errstate(all="ignore"):  # a function may refuse outputs that no model gives
            spoiled = [{key: spoil(values) for key, values in metric.reference(index).items()} for index in images]
            loss = np.mean([metric.tally(index, outputs)[0] for index, outputs in zip(images, spoiled, strict=True)])
            if np.isfinite(loss):
                losses[name] = float(loss)
    if not losses:
        return
    worst = min(losses, key=losses.__getitem__)
    if losses[worst] < -0.25 * max(0, *losses.values()):
        raise InputError(
            f"The metric gives {losses[worst]:.3g} for FP32's outputs {worst}, less than the 0 of equal ones, so a "
            "broken plan would pass. It must return a loss, which grows with any error: change its sign, or take abs()."
        )
    if len(losses) == len(SPOILING) and not any(losses.values()):
        raise InputError("The metric gives 0 however wrong the outputs are, so every plan would pass. Return a loss.")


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
