"""A candidate's loss: how much worse than FP32 it scores, on the images as they are and on resamples of them."""

from collections.abc import Mapping, Sequence

import numpy as np

from mpsearch.evaluate.budget import Loss
from mpsearch.evaluate.metrics.interface import Metric, Records, Resamples, Scores

QUANTILES_FROM = 200  # resamples: with fewer, an interval is taken from their deviation


def resamples(metric: Metric, indices: Sequence[int]) -> Resamples:
    """Whole blocks are drawn, with replacement, since neighbouring images are not independent."""
    _, block = np.unique(metric.samples.blocks[list(indices)], return_inverse=True)
    size = block.max() + 1
    draws = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), metric.resamples)
    return Resamples(block, np.vstack([np.ones(size, int), draws]))


def scores_of(metric: Metric, indices: Sequence[int], records: Records) -> Scores:
    return metric.scores(records, resamples(metric, indices))


def loss_of(metric: Metric, indices: Sequence[int], before: Scores, after: Scores) -> Loss:
    """`before` is FP32's."""

    def lost(old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: old[name] - new[name] if metric.higher_is_better else new[name] - old[name] for name in old}

    outputs, labelled = lost(before.outputs, after.outputs), before.labelled
    largest = np.max(list(outputs.values()), axis=0)
    value, others = float(largest[0]), largest[1:][np.isfinite(largest[1:])]
    error = float(others.std()) if others.size else np.nan
    low, high = value - 1.96 * error, value + 1.96 * error
    if others.size >= QUANTILES_FROM:
        low, high = np.quantile(others, [0.025, 0.975]).tolist()
    figures: dict = {}
    if before.classes and after.classes:
        (old, scored, found), new = before.classes, after.classes.overlap
        # A share of next to nothing is noise, so it counts only where FP32 really finds the class.
        shares = (1 - new / np.where(found, old, np.nan))[:, scored & found[0]]
        for key, part in (("worst_class", (old - new)[:, scored]), ("any_class", old - new), ("class_share", shares)):
            figures[key], figures[f"{key}_error"] = _worst(part)
    if after.values:
        figures["values"], figures["values_error"] = _worst(np.column_stack(list(after.values.values())))
    if labelled:
        figures["with_masks"] = max(float(outputs[name][0]) for name in labelled)
        for key, scores in (("fp32_score", before), ("score", after)):
            figures[key] = float(np.mean([scores.outputs[name][0] for name in labelled]))
    by_output = {name: float(losses[0]) for name, losses in {**outputs, **after.values}.items()}
    free = max((float(losses[0]) for losses in lost(before.label_free, after.label_free).values()), default=None)
    return Loss(value, low, high, error, len(indices), by_output, free, **figures)


def _worst(losses: np.ndarray) -> tuple[float, float]:
    """The largest of several losses, and its deviation over the resamples. One that lacks a class says nothing about
    it, and so gets the class's loss as it was measured."""
    largest = np.nan_to_num(np.where(np.isnan(losses), losses[0], losses)).max(1, initial=0)
    return float(largest[0]), float(largest[1:].std())
