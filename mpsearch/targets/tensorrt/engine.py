"""A built engine: running, timing and profiling it."""

import json
import statistics
import weakref
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from polygraphy.cuda import DeviceArray

from mpsearch.errors import BuildError
from mpsearch.files import write_whole
from mpsearch.targets.base import Kernel
from mpsearch.targets.tensorrt import device, inspector

PROFILED_RUNS = 15


class Resident(dict[str, DeviceArray]):
    """A feed on the GPU, freed with its last reference."""

    def __init__(self, feed: Mapping[str, np.ndarray]) -> None:
        super().__init__({name: DeviceArray(values.shape, values.dtype) for name, values in feed.items()})
        for name, array in self.items():
            array.copy_from(np.ascontiguousarray(feed[name]))
            weakref.finalize(self, array.free).atexit = False


class TensorRTEngine:
    lanes = 1

    def __init__(self, trt: Any, backend: Any, content: bytes, kernel_cache: Path | None) -> None:
        self._trt, self._content = trt, content
        self._engine = backend.engine_from_bytes(content)
        if kernel_cache:
            self._config = self._engine.create_runtime_config()
            self._kernel_cache = self._config.create_runtime_cache()
            if kernel_cache.is_file():
                self._kernel_cache.deserialize(kernel_cache.read_bytes())
            self._config.set_runtime_cache(self._kernel_cache)
            self._context = self._engine.create_execution_context(self._config)
            write_whole(kernel_cache, bytes(self._kernel_cache.serialize()))
        else:
            self._context = self._engine.create_execution_context()
        if self._context is None:
            raise BuildError("TensorRT could not create an execution context")
        self._runner = backend.TrtRunner(self._context)
        self._runner.activate()
        self._timer: tuple[Mapping[str, Any], device.Timer] | None = None

    def hold(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        return Resident(feed)

    def run(self, feed: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
        self._drop_timer()
        return self._runner.infer(dict(feed), check_inputs=False)

    def _bind(self, feed: Mapping[str, Any]) -> None:
        self._drop_timer()
        self._runner.infer(dict(feed), check_inputs=False, copy_outputs_to_host=False)

    def _enqueue(self) -> bool:
        return self._context.execute_async_v3(self._runner.stream.ptr)

    def time(self, feed: Mapping[str, Any], runs: int) -> list[float]:
        if self._timer is None or self._timer[0] is not feed:
            self._bind(feed)
            self._timer = feed, device.Timer(self._enqueue, self._runner.stream.ptr)
        return self._timer[1].time(runs)

    def _drop_timer(self) -> None:
        """Its graph holds the addresses of one feed."""
        if self._timer:
            self._timer[1].close()
        self._timer = None

    def example(self) -> dict[str, np.ndarray]:
        """Random inputs of the shapes that the engine was optimized for."""
        random, feed = np.random.default_rng(0), {}
        for name in self._engine:
            if self._engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT:
                shape = tuple(self._engine.get_tensor_profile_shape(name, 0)[1])
                feed[name] = random.random(shape).astype(self._trt.nptype(self._engine.get_tensor_dtype(name)))
        return feed

    def kernels(self, feed: Mapping[str, Any] | None) -> list[Kernel]:
        times = self._profile(feed or self.example()) if feed is not None else {}
        reader = self._engine.create_engine_inspector()
        return inspector.read(json.loads(reader.get_engine_information(self._trt.LayerInformationFormat.JSON)), times)

    def _profile(self, feed: Mapping[str, Any]) -> dict[str, float]:
        times = defaultdict(list)

        class Profiler(self._trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                times[name].append(ms)

        self._bind(feed)
        self._context.profiler = profiler = Profiler()
        for _ in range(PROFILED_RUNS):
            self._enqueue()
            self._runner.stream.synchronize()
        self._context.profiler = None
        del profiler
        return {name: statistics.median(samples) for name, samples in times.items()}

    def serialize(self) -> bytes:
        return self._content

    def close(self) -> None:
        self._drop_timer()
        self._runner.deactivate()


class UnrunnableEngine:
    """Built for a GPU that is not here."""

    lanes = 1

    def __init__(self, content: bytes) -> None:
        self._content = content

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise BuildError("this engine is for a GPU that is not here")

    hold = run = time = kernels = _refuse

    def serialize(self) -> bytes:
        return self._content

    def close(self) -> None:
        self._content = b""
