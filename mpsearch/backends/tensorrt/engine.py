"""A built engine: running, timing and profiling it."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from polygraphy.datatype import DataType

from mpsearch.backends import pinned
from mpsearch.backends.interface import Kernel
from mpsearch.backends.tensorrt import inspector
from mpsearch.backends.tensorrt.replay import Replay, Resident, run_on_device
from mpsearch.errors import BuildError
from mpsearch.files import write_whole

PROFILED_RUNS = 15
# The steps that fetch a size which depends on the data. TensorRT 8.5 lets a graph capture them, at their last size.
READS_A_SIZE = re.compile(r"DeviceToShapeHost|trainStation", re.IGNORECASE)
Files = Callable[[], dict[str, bytes | str]]


class TensorRTEngine:
    lanes = 1
    buffer, copy_ms = staticmethod(pinned.empty), staticmethod(pinned.copy_ms)

    def __init__(self, trt: Any, polygraphy: Any, content: bytes, files: Files, kernel_cache: Path | None) -> None:
        self._trt, self._polygraphy, self.files = trt, polygraphy, files
        # Polygraphy's loader would let the file run host code of its own.
        if hasattr(trt, "init_libnvinfer_plugins"):
            trt.init_libnvinfer_plugins(polygraphy.get_trt_logger(), "")
        self._runtime = trt.Runtime(polygraphy.get_trt_logger())
        self._engine, self._config = self._runtime.deserialize_cuda_engine(content), []
        if self._engine is None:
            raise BuildError("TensorRT could not read the engine")
        if kernel_cache:
            self._config = [self._engine.create_runtime_config()]
            self._compiled = self._config[0].create_runtime_cache()
            if kernel_cache.is_file():
                self._compiled.deserialize(kernel_cache.read_bytes())
            self._config[0].set_runtime_cache(self._compiled)
        self._runner = self._start_runner()
        if kernel_cache:
            write_whole(kernel_cache, bytes(self._compiled.serialize()))
        self._replay: Replay | None = None
        self._layout: object = None  # of the last run's arrays, if a graph can be replayed on others like them
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        shapes_vary = any(map(self._engine.is_shape_inference_io, names)) or READS_A_SIZE.search(self._describe())
        self._replayable = not shapes_vary

    def _describe(self) -> str:
        reader = self._engine.create_engine_inspector()
        return reader.get_engine_information(self._trt.LayerInformationFormat.JSON)

    def _start_runner(self) -> Any:
        context = self._engine.create_execution_context(*self._config)
        if context is None:
            raise BuildError("TensorRT could not create an execution context")
        runner = self._polygraphy.TrtRunner(context)
        runner.activate()
        return runner

    def hold(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        return Resident(self._narrowed(feed), self._engine.is_shape_inference_io)

    def run(self, feed: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
        """The second run in a row on arrays of one shape captures a graph, which later ones replay."""
        feed = self._narrowed(feed)
        on_host = self._replayable and all(isinstance(values, np.ndarray) for values in feed.values())
        layout = {name: (values.shape, values.dtype) for name, values in feed.items()} if on_host else None
        if layout is None or layout != self._layout:
            self._drop_replay()
            self._layout = layout
        else:
            self._replay = self._replay or Replay(self._runner, self.hold(feed))
            if self._replay.graph.captured:
                return self._replay.run(feed)
        return {name: np.array(values) for name, values in self._runner.infer(feed, check_inputs=False).items()}

    def _narrowed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """TensorRT 8 has no 64-bit integers, and reads such an input as a 32-bit one."""
        return {
            name: values.astype(np.int32)
            if isinstance(values, np.ndarray)
            and values.dtype == np.int64
            and self._engine.get_tensor_dtype(name) == self._trt.int32
            else values
            for name, values in feed.items()
        }

    def time(self, feed: Mapping[str, Any], runs: int) -> list[float]:
        if self._replay is None or self._replay.inputs is not feed:
            self._drop_replay()
            self._replay = Replay(self._runner, feed)
        return self._replay.graph.time(runs)

    def _drop_replay(self) -> None:
        if self._replay:
            self._replay.graph.close()
        self._replay = self._layout = None

    def _example(self) -> dict[str, np.ndarray]:
        """Random inputs of the shapes that the engine was optimized for."""
        from mpsearch.graph.inputs import random_values  # it imports onnx, which `load` does not need

        engine, trt = self._engine, self._trt
        feed = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                dtype = DataType.from_dtype(engine.get_tensor_dtype(name), "tensorrt").numpy()
                if not engine.is_shape_inference_io(name):
                    feed[name] = random_values(engine.get_tensor_profile_shape(name, 0)[1], dtype)
                elif hasattr(engine, "get_tensor_profile_values"):
                    feed[name] = np.array(engine.get_tensor_profile_values(0, name)[1], dtype)
                else:  # the older call gives only the first of them
                    raise BuildError(f"this TensorRT does not tell the values that '{name}' takes, so omit --profile")
        return feed

    def kernels(self, feed: Mapping[str, Any] | None) -> list[Kernel]:
        times = self._profile(feed or self._example()) if feed is not None else {}
        return inspector.read(json.loads(self._describe()), times)

    def _profile(self, feed: Mapping[str, Any]) -> dict[str, float]:
        times = defaultdict(list)

        class Profiler(self._trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                times[name].append(ms)

        profiler, held = Profiler(), self.hold(feed)
        self._drop_replay()
        self._runner.context.profiler = profiler
        try:
            for _ in range(PROFILED_RUNS):
                run_on_device(self._runner, held)
        finally:  # a profiled context stays slower, and TensorRT 8.5 lets only one at a time use a range of shapes
            _stop(self._runner)
            del self._runner
            self._runner = self._start_runner()
        return {name: statistics.median(samples) for name, samples in times.items()}

    def close(self) -> None:
        self._drop_replay()
        _stop(self._runner)


def _stop(runner: Any) -> None:
    for buffer in runner.output_allocator.buffers.values():  # Polygraphy frees only those of the inputs
        buffer.free()
    runner.deactivate()


class UnrunnableEngine:
    """Built for a GPU that is not here."""

    lanes = 1

    def __init__(self, files: Files) -> None:
        self.files = files

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise BuildError("this engine is for a GPU that is not here")

    hold = buffer = copy_ms = run = time = kernels = _refuse

    def close(self) -> None:
        pass
