"""What the bench's process does. It holds one runtime and the engines built on it, by number."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpsearch.data.metrics import AGAINST_FP32, MeanIoU, Metric
from mpsearch.data.score import margins
from mpsearch.errors import BuildError
from mpsearch.experiment import Target
from mpsearch.model.inputs import batch_size, batch_values, one_image
from mpsearch.model.network import Feed
from mpsearch.model.session import CORES, in_parallel
from mpsearch.quantize.gates import GATES, confusion_name, truth_name
from mpsearch.targets.base import Blueprint, Engine, Features, Kernel, Runtime, RuntimeInfo
from mpsearch.targets.runtimes import open_runtime

ROUND_MS = 30

_runtime: list[Runtime] = []
_engines: dict[int, Engine] = {}
_resident: dict[int, list[tuple[int, Mapping[str, Any]]]] = {}


def start(library: str, settings: Target, gpu: str | None) -> tuple[RuntimeInfo, Features]:
    _runtime.append(open_runtime(library, settings, gpu))
    return _runtime[0].info, _runtime[0].features


def build(number: int, blueprint: Blueprint | bytes) -> None:
    if isinstance(blueprint, bytes):
        _engines[number] = _runtime[0].load(blueprint)
    else:
        runtime = open_runtime("onnxruntime", Target(threads=CORES)) if blueprint.on_cpu else _runtime[0]
        _engines[number] = runtime.build(blueprint)


def close(number: int) -> None:
    _resident.pop(number, None)
    _engines.pop(number).close()


def files(number: int) -> dict[str, bytes | str]:
    return _engines[number].files()


def kernels(number: int, feed: Feed | None) -> list[Kernel]:
    return _engines[number].kernels(feed)


def run(number: int, feed: Feed) -> Feed:
    return dict(_engines[number].run(feed))


def time_together(numbers: Sequence[int], feed: Feed, rounds: int) -> np.ndarray:
    """Milliseconds as (engines, rounds). The engines take turns, so that drift reaches all alike."""
    engines = [_engines[number] for number in numbers]
    feeds = [engine.hold(feed) for engine in engines]
    first = [engine.time(held, 1)[0] for engine, held in zip(engines, feeds, strict=True)]
    times = np.empty((len(engines), rounds))
    for turn in range(rounds):
        for row, (engine, held) in enumerate(zip(engines, feeds, strict=True)):
            warm_up = int(first[row] < 2 * ROUND_MS)  # the engine before has emptied the caches
            runs = int(np.clip(ROUND_MS / first[row], 1, 100))
            times[row, turn] = statistics.median(engine.time(held, warm_up + runs)[warm_up:])
    return times


def score(number: int, metric: Metric, indices: Sequence[int], is_reference: bool) -> np.ndarray:
    """A tally for each image."""
    engine, samples = _engines[number], metric.samples
    size = batch_size(samples.inputs)
    engine.hold(samples.feed(indices[:size]))

    def one_batch(batch: Sequence[int]) -> list[np.ndarray]:
        outputs = engine.run(samples.feed(batch))

        def one_row(row: int) -> np.ndarray:
            own = one_image(outputs, row, size)
            for name, values in own.items():
                if values.dtype.kind == "f" and not np.isfinite(values).all():
                    raise BuildError(f"output '{name}' is NaN or infinite on {samples.names[batch[row]]}")
            if is_reference:
                metric.remember(batch[row], own)
            return metric.tally(batch[row], own)

        return [one_row(0)] if len(batch) == 1 else list(in_parallel(one_row, range(len(batch))))

    lanes = max(1, min(engine.lanes, 2**24 // batch_values(samples.inputs)))
    return np.array([tally for tallies in in_parallel(one_batch, samples.batches(indices), lanes) for tally in tallies])


def _hold_images(number: int, metric: MeanIoU, indices: Sequence[int]) -> None:
    """Moves the images and their true labels to where a gated engine reads them."""
    size = batch_size(metric.samples.inputs)
    _resident[number] = []
    for batch in metric.samples.batches(indices):
        feed = metric.samples.feed(batch)
        for output, row in metric.comparisons:
            labels = metric.reference if row == AGAINST_FP32 else metric.truth
            feed[truth_name(output, row)] = np.array(
                [labels(i, output)[:, None] for i in np.resize(batch, size)], np.int32
            )
        _resident[number].append((len(batch), _engines[number].hold(feed)))


def score_gated(
    number: int, metric: MeanIoU, indices: Sequence[int], gates: np.ndarray, fp32: np.ndarray
) -> np.ndarray:
    """Tallies for each row of gates, on as many of the images as `fp32` has FP32's tallies for."""
    if number not in _resident:
        _hold_images(number, metric, indices)
    tallies = np.repeat(fp32[None], len(gates), 0)
    for result, switches in zip(tallies, gates, strict=True):
        held, start = _engines[number].hold({GATES: switches}), 0
        for count, feed in _resident[number]:
            if start >= len(fp32):
                break
            outputs, part = _engines[number].run({**feed, **held}), result[start : start + count]
            for output, row in metric.comparisons:
                confusion = outputs[confusion_name(output, row)][: len(part)]
                part[:, output, row, :, : confusion.shape[1]] = margins(confusion.astype(np.int64))
            start += count
    return tallies
