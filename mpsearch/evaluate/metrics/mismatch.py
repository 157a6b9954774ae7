"""Stops a run whose FP32 masks mean nothing, or fit the true ones far better with other preprocessing or numbering.

A model that is fed wrongly has little to lose, so every plan looks good, and then loses much more when it is fed right.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from mpsearch.config.experiment import INSIST, Input
from mpsearch.data import images, iou
from mpsearch.data.masks import PADDING
from mpsearch.errors import InputError
from mpsearch.evaluate.dataset import Dataset
from mpsearch.evaluate.metrics.interface import CURE
from mpsearch.evaluate.metrics.miou import AGAINST_FP32, AGAINST_MASKS, MeanIoU
from mpsearch.graph.inputs import ModelInput, batch_size, one_image
from mpsearch.graph.network import Network
from mpsearch.graph.prepare import fp32_runner

MIN_KAPPA = 0.1  # agreement with the masks beyond chance
FAR_BETTER = 0.05  # in mIoU
# All alternatives are tried on the first few images, and those that gain the most there on more.
FIRST_IMAGES, FINALISTS, FINAL_IMAGES = 2, 3, 12
MOST_IMAGES = 0.75  # the share on which an alternative has to win
MATCHING_IMAGES, MATCHING_PIXELS = 48, 2**15
MIN_MOVED_IMAGES, MIN_MOVED_IOU = 4, 0.3  # for a class to count as found under another number
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAFFE_MEAN = (123.675, 116.28, 103.53)


@dataclass(frozen=True)
class Finding:
    setting: str
    before: float
    after: float


def check_meaning(metric: MeanIoU, sums: np.ndarray) -> None:
    for output, (predicted, against_masks) in zip(metric.outputs, sums, strict=True):
        if iou.class_set(predicted).sum() < (1 if output.multilabel else 2):
            name = metric.class_name(output, label := int(predicted[1].argmax())) or label
            answer = "no class anywhere" if output.multilabel else f"class {name} everywhere"
            raise InputError(
                f"FP32 predicts {answer} in '{output.name}', so every plan would pass. {CURE}, and that the images "
                "show what it looks for."
            )
        fit = iou.miou if output.multilabel else iou.kappa
        if output.name in metric.class_tables and fit(against_masks) <= MIN_KAPPA:
            raise InputError(
                f"FP32 scores near chance against the masks of '{output.name}' (mIoU {iou.miou(against_masks):.3f}), "
                f"so every plan would pass. {CURE}, and that the masks number the classes as the model does "
                "(data.label_map, data.reduce_zero_label)."
            )


def check_fit(dataset: Dataset, metric: MeanIoU, indices: Sequence[int], records: np.ndarray) -> None:
    """`records` are FP32's own, on these images."""
    masked = metric.labelled
    found = [_better_numbering(metric, number, indices[:MATCHING_IMAGES]) for number in masked]
    if masked and metric.samples.are_pixels and (network := dataset.unnormalized()):
        own = records[:FINAL_IMAGES, masked, AGAINST_MASKS]
        found.insert(0, _better_preprocessing(network, metric, masked, indices[:FINAL_IMAGES], own))
    if findings := [finding for finding in found if finding]:
        gain = max(finding.after - finding.before for finding in findings)
        cures = [
            f"with {finding.setting} its mIoU is {finding.after:.2f} instead of {finding.before:.2f}"
            for finding in findings
            if finding.after - finding.before > gain / 2
        ]
        raise InputError(
            f"FP32 fits the masks far better with other settings, so a plan's loss would mean little: "
            f"{', or '.join(cures)}. Use what the model was trained with. If these settings are right, set {INSIST}."
        )


def _alternatives(entry: ModelInput) -> list[Input]:
    assert entry.image is not None
    own, channels = entry.settings, entry.image[0]
    full = own.divide_by if own.divide_by > 256 else 255
    found = [own]
    for color in ("rgb", "bgr") if channels >= 3 else (own.color,):
        step = 1 if color == own.color else -1
        usual = [(own.divide_by, own.mean, own.std), (own.divide_by, own.mean[::step], own.std[::step])]
        if entry.dtype.kind == "f":
            usual += [(full, (0,), (1,)), (full, (0.5,), (0.5,)), (1, (0,), (1,))]
        if entry.dtype.kind == "f" and channels == 3:
            order = 1 if color == "rgb" else -1
            usual += [(full, IMAGENET_MEAN[::order], IMAGENET_STD[::order]), (1, CAFFE_MEAN[::order], (1,))]
        if entry.dtype.kind == "f" and channels == 1:
            usual.append((full, (0.449,), (0.226,)))  # ImageNet's, averaged
        for divide_by, mean, std in usual:
            other = own.model_copy(update={"color": color, "divide_by": divide_by, "mean": mean, "std": std})
            if all(other.model_dump() != known.model_dump() for known in found):
                found.append(other)
    return found[1:]


def _miou(counts: np.ndarray) -> float:
    """Of counts as (images, outputs, the three counts, classes)."""
    return float(np.mean([iou.miou(output) for output in counts.sum(0)]))


def _better_preprocessing(
    network: Network, metric: MeanIoU, masked: Sequence[int], indices: Sequence[int], own: np.ndarray
) -> Finding | None:
    before = _miou(own)
    if before > 1 - FAR_BETTER:
        return None
    (entry,), size, run = network.inputs, batch_size(network.inputs), fp32_runner(network)
    (fed,) = metric.samples.inputs

    def tensor(settings: Input, index: int) -> np.ndarray:
        pixels = metric.samples.load(index, 0)
        pixels = pixels if settings.color == entry.settings.color else images.swap_colours(pixels, fed)
        return images.for_source(pixels, fed, settings)

    def counts(alternatives: Sequence[Input], chosen: Sequence[int]) -> np.ndarray:
        pairs = [(settings, index) for settings in alternatives for index in chosen]
        found = np.zeros((len(pairs), *own.shape[1:]), np.int64)
        for start in range(0, len(pairs), size):
            batch = pairs[start : start + size]
            outputs = run({entry.name: np.resize(np.concatenate([tensor(*pair) for pair in batch]), entry.shape.opt)})
            for row, (_, index) in enumerate(batch):
                for column, number in enumerate(masked):
                    output = metric.outputs[number]
                    labels = output.labels(np.nan_to_num(one_image(outputs, row, size)[output.name]))
                    found[start + row, column, :, : output.classes] = output.count(
                        metric.expected(index, number, AGAINST_MASKS), labels
                    )
        return found.reshape(len(alternatives), len(chosen), *own.shape[1:])

    alternatives = _alternatives(entry)
    first = counts(alternatives, indices[:FIRST_IMAGES])
    gains = np.array([_miou(tried) - _miou(own[:FIRST_IMAGES]) for tried in first])
    finalists = [number for number in np.argsort(-gains, kind="stable")[:FINALISTS] if gains[number] > FAR_BETTER / 4]
    rest = counts([alternatives[number] for number in finalists], indices[FIRST_IMAGES:])
    findings = []
    for number, tried in zip(finalists, np.concatenate([first[finalists], rest], 1), strict=True):
        wins = np.mean([_miou(one[None]) >= _miou(given[None]) for one, given in zip(tried, own, strict=True)])
        if _miou(tried) - before > FAR_BETTER and wins >= MOST_IMAGES:
            other = alternatives[number]
            keys = f"color: {other.color}, divide_by: {other.divide_by:g}, mean: {list(other.mean)}"
            findings.append(Finding(f"input: {{{keys}, std: {list(other.std)}}}", before, _miou(tried)))
    return max(findings, key=lambda finding: finding.after, default=None)


def _better_numbering(metric: MeanIoU, number: int, indices: Sequence[int]) -> Finding | None:
    output = metric.outputs[number]
    if output.multilabel:
        return None
    classes, table = output.classes, metric.class_tables[output.name]
    confusion, occurrences = np.zeros((classes, classes), np.int64), np.zeros(classes, int)
    values: set[int] = set()
    step = output.height * output.width // MATCHING_PIXELS | 1
    for index in indices:
        saved = metric.samples.load(index, f"mask{number}").ravel()
        own = iou.confusion(table[saved[::step]], metric.expected(index, number, AGAINST_FP32).ravel()[::step], classes)
        confusion += own
        occurrences += own.any(1)
        values.update(np.flatnonzero(np.bincount(saved)).tolist())
    overlap = confusion / np.maximum(confusion.sum(0) + confusion.sum(1)[:, None] - confusion, 1)
    _, matched = scipy.optimize.linear_sum_assignment(overlap + 1e-3 * np.eye(classes), maximize=True)
    before, after = np.diagonal(overlap), overlap[np.arange(classes), matched]
    # A class in one or two images may just be one that the model takes for another.
    common = occurrences >= min(MIN_MOVED_IMAGES, len(indices))
    moved = common & (after >= MIN_MOVED_IOU) & (before < after / 4)
    present = occurrences > 0
    if not moved.any() or (moved.sum() < 2 and (after - before)[present].mean() < 2 * FAR_BETTER):
        return None
    labelled = sorted(value for value in values - {PADDING} if table[value] < classes)
    changes = {value: int(matched[table[value]]) for value in labelled if matched[table[value]] != value}
    return Finding(f"data.label_map: {changes}", float(before[present].mean()), float(after[present].mean()))
