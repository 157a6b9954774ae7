"""What the worker's process does. It holds one runtime and the engines built on it, by number."""

import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpsearch import memory
from mpsearch.backends.backend import Backend
from mpsearch.backends.interface import BuildSpec, Engine, Kernel, Runtime, RuntimeInfo
from mpsearch.backends.provider import REFERENCE, provider
from mpsearch.config.experiment import Target
from mpsearch.data.samples import Samples
from mpsearch.errors import BuildError
from mpsearch.evaluate.metrics.interface import InGraph, Metric
from mpsearch.files import digest
from mpsearch.graph.inputs import batch_size, batch_values, one_image
from mpsearch.graph.network import Feed
from mpsearch.graph.session import CORES, in_parallel
from mpsearch.quantize.simulate import GATES

ROUND_MS = 30

_runtime: list[Runtime] = []
_engines: dict[int, Engine] = {}
_fingerprints: dict[int, str] = {}
_resident: dict[int, list[Mapping[str, Any]]] = {}


def start(opening: Callable[[], Runtime]) -> tuple[RuntimeInfo, Backend]:
    _runtime.append(opening())
    return _runtime[0].info, _runtime[0].backend


def build(number: int, spec: BuildSpec | bytes) -> None:
    if isinstance(spec, bytes):
        _engines[number] = _runtime[0].load(spec)
    else:
        runtime = provider(REFERENCE).open(REFERENCE, Target(threads=CORES)) if spec.on_cpu else _runtime[0]
        _engines[number] = runtime.build(spec)
        _fingerprints[number] = digest(spec.model, str(runtime.info))


def fingerprint(number: int) -> str | None:
    """Of the graph and the runtime, if it was built here."""
    return _fingerprints.get(number)


def close(number: int) -> None:
    _resident.pop(number, None)
    _engines.pop(number).close()
    memory.release()


def files(number: int) -> dict[str, bytes | str]:
    return _engines[number].files()


def kernels(number: int, feed: Feed | None) -> list[Kernel]:
    return _engines[number].kernels(feed)


def run(number: int, feed: Feed) -> Feed:
    return dict(_engines[number].run(feed))


def _in_turns(timers: Sequence[Callable[[int], list[float]]], rounds: int) -> np.ndarray:
    """Milliseconds as (timers, rounds). Each times as many runs as it is told, in turns, so that drift reaches all."""
    first = [timer(1)[0] for timer in timers]
    times = np.empty((len(timers), rounds))
    for turn in range(rounds):
        for row, timer in enumerate(timers):
            warm_up = int(first[row] < 2 * ROUND_MS)  # the engine before has emptied the caches
            runs = int(np.clip(ROUND_MS / first[row], 1, 100))
            times[row, turn] = statistics.median(timer(warm_up + runs)[warm_up:])
    return times


def time_together(numbers: Sequence[int], feed: Feed, rounds: int) -> np.ndarray:
    """The engines alone, with the feed already where they read it."""
    return _in_turns([partial(_engines[number].time, _engines[number].hold(feed)) for number in numbers], rounds)


def time_trips(numbers: Sequence[int], feeds: Sequence[Feed], rounds: int) -> np.ndarray:
    """From page-locked host memory and back, by the wall clock. Each engine has its own feed."""

    def timer(engine: Engine, feed: Feed) -> Callable[[int], list[float]]:
        buffers = {name: engine.buffer(values.shape, values.dtype) for name, values in feed.items()}
        for name, values in feed.items():
            buffers[name][...] = values
        clock = timeit.Timer(partial(engine.run, buffers))
        clock.timeit(2)  # the second run captures a graph
        return lambda runs: [1000 * seconds for seconds in clock.repeat(runs, number=1)]

    return _in_turns([timer(_engines[number], feed) for number, feed in zip(numbers, feeds, strict=True)], rounds)


def output_sizes(number: int, feed: Feed) -> dict[str, int]:
    return {name: values.nbytes for name, values in run(number, feed).items()}


def time_copy(number: int, size: int, upward: bool) -> float:
    return _engines[number].copy_ms(size, upward)


def measure(number: int, metric: Metric, indices: Sequence[int], is_reference: bool) -> list[Any]:
    """A record for each image."""
    engine, samples = _engines[number], metric.samples
    size = batch_size(samples.inputs)
    engine.hold(samples.feed(indices[:size]))

    def one_batch(batch: Sequence[int]) -> list[Any]:
        outputs = engine.run(samples.feed(batch))

        def one_row(row: int) -> Any:
            own, sample = one_image(outputs, row, size), metric.sample(batch[row])
            for name, values in own.items():
                if values.dtype.kind == "f" and not np.isfinite(values).all():
                    raise BuildError(f"output '{name}' is NaN or infinite on {sample.name}")
            if is_reference:
                metric.remember(own, sample)
            return metric.measure(own, sample)

        return [one_row(0)] if len(batch) == 1 else list(in_parallel(one_row, range(len(batch))))

    lanes = max(1, min(engine.lanes, 2**24 // batch_values(samples.inputs)))
    return [record for records in in_parallel(one_batch, samples.batches(indices), lanes) for record in records]


def measure_gated(
    number: int, in_graph: InGraph, samples: Samples, indices: Sequence[int], gates: np.ndarray, count: int
) -> list[list[Any]]:
    """Records of the first `count` images, for each row of gates. The images stay where the engine reads them."""
    engine, results = _engines[number], []
    if number not in _resident:
        _resident[number] = [engine.hold(samples.feed(b) | in_graph.feed(b)) for b in samples.batches(indices)]
    for switches in gates:
        held, feeds = engine.hold({GATES: switches}), _resident[number][: len(samples.batches(indices[:count]))]
        results.append([record for feed in feeds for record in in_graph.records(engine.run({**feed, **held}))][:count])
    return results
