"""The sizes at which a shape range is checked: its ends, or the nearest sizes at which FP32 still makes sense."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mpsearch.data import iou
from mpsearch.data.samples import Samples, stretched
from mpsearch.data.split import spread
from mpsearch.evaluate.metrics.interface import Metric
from mpsearch.graph.inputs import ModelInput, Shape, batch_size, ends, one_image
from mpsearch.graph.network import Feed, Network
from mpsearch.graph.prepare import fp32_runner

IMAGES = 6
MIN_AGREEMENT = 0.4  # with FP32's own masks at opt, beyond chance
STEP = math.sqrt(2)
Inputs = tuple[ModelInput, ...]


def checked_sizes(network: Network, metric: Metric, scratch: Path) -> dict[str, Inputs]:
    """The inputs at min and at max. An end is left out if it is opt, or if no size makes sense but opt."""
    wanted = {end: shapes for end, shapes in ends(network.inputs).items() if end != "opt"}
    if not wanted:
        return {}
    run = fp32_runner(network)
    chosen = spread(range(len(metric.samples)), IMAGES)

    def answers(samples: Samples, indices: Sequence[int]) -> Iterator[Feed]:
        for batch in samples.batches(indices):
            outputs = run(samples.feed(batch))
            yield from (one_image(outputs, row, batch_size(samples.inputs)) for row in range(len(batch)))

    def labels(outputs: Feed) -> list[np.ndarray]:
        return [out.sized_as(outputs[out.name]).labels(outputs[out.name]) for out in metric.masks]

    expected = [labels(outputs) for outputs in answers(metric.samples, chosen)]

    def makes_sense(inputs: Inputs) -> bool:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            found = []
            try:
                resized = stretched(metric.samples, chosen, inputs, Path(folder, "images"))
                for outputs in answers(resized, range(len(chosen))):
                    if not all(np.isfinite(outputs[name]).all() for name in metric.scored):
                        return False
                    found.append(labels(outputs))
            except Exception:  # not every size between two that run does, and ONNX Runtime's errors share no other base
                return False
        for number, output in enumerate(metric.masks):
            counts = np.zeros((3, output.levels), np.int64)
            for own, at_opt in zip(found, expected, strict=True):
                counts += iou.count_resized(at_opt[number], own[number], output.levels)
            # With one class at opt, these images cannot tell, and the end is kept.
            if np.count_nonzero(counts[1]) > 1 and iou.kappa(counts) < MIN_AGREEMENT:
                return False
            if not iou.class_set(counts).any():
                return False
        return True

    sizes = {}
    for end, shapes in wanted.items():
        if inputs := next(filter(makes_sense, _towards_opt(network.inputs, list(shapes.values()))), None):
            sizes[end] = inputs
    return sizes


def _towards_opt(inputs: Inputs, shapes: Sequence[Shape]) -> Iterator[Inputs]:
    """The end itself, then sizes ever nearer to opt, at the end's batch."""
    seen, factor = [[entry.shape.opt for entry in inputs]], 1.0
    while True:
        pairs = list(zip(inputs, shapes, strict=True))
        step = [
            (*shape[:1], *(_nearer(*sizes, factor) for sizes in zip(shape[1:], entry.shape.opt[1:], strict=True)))
            for entry, shape in pairs
        ]
        if step not in seen:
            seen.append(step)
            yield tuple(entry.at(shape) for entry, shape in zip(inputs, step, strict=True))
        if all(shape[1:] == entry.shape.opt[1:] for entry, shape in zip(inputs, step, strict=True)):
            return
        factor *= STEP


def _nearer(size: int, opt: int, factor: float) -> int:
    """Models often need multiples of 32, so the size keeps whatever power of two up to that divides opt."""
    if factor == 1:
        return size
    unit = math.gcd(opt, 32)
    if size < opt:
        return min(opt, math.ceil(size * factor / unit) * unit)
    return max(opt, math.floor(size / factor / unit) * unit)
