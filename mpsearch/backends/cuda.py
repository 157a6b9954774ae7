"""CUDA: finding the device, graphs, and timing with events, which Polygraphy does not do."""

import itertools
import math
import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from polygraphy.cuda import DeviceView

from mpsearch.errors import BuildError, InputError


def _cudart() -> Any:
    from cuda.bindings import runtime

    return runtime


def call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_cudart(), name)(*arguments)
    if int(status):
        raise BuildError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def describe() -> str:
    """Raises BuildError, with the reason, if there is no GPU to run on."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        properties = call("cudaGetDeviceProperties", 0)
        library = load_nvidia_dynamic_lib("cudart").abs_path
    except ImportError:
        raise BuildError("the cuda-bindings package is missing; install the one for your CUDA version") from None
    except (BuildError, RuntimeError) as error:
        raise BuildError(f"no CUDA GPU can be used ({str(error).splitlines()[0][:120]})") from None
    if library:  # Polygraphy looks here for libcudart, and not where pip puts CUDA 13's
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
            [str(Path(library).parent), os.environ.get("LD_LIBRARY_PATH", "")]
        )
    return f"{properties.name.decode()} (sm{properties.major}{properties.minor})"


def count() -> int:
    return int(call("cudaGetDeviceCount"))


def view(interface: Mapping[str, Any]) -> DeviceView:
    """Someone else's array, by its `__cuda_array_interface__`, once all work that may be writing it has ended."""
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    packed = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if any(size > 1 and a != b for size, a, b in zip(shape, interface.get("strides") or packed, packed, strict=True)):
        raise InputError("A GPU array must be contiguous. Make a contiguous copy of it first.")
    describe()
    call("cudaDeviceSynchronize")
    return DeviceView(interface["data"][0], shape, dtype)


def copy(target: int, source: int, size: int, stream: int) -> None:
    if size:
        call("cudaMemcpyAsync", target, source, size, _cudart().cudaMemcpyKind.cudaMemcpyDefault, stream)


def time(launch: Callable[[], None], stream: int, runs: int) -> list[float]:
    events = [call("cudaEventCreate") for _ in range(runs + 1)]
    launch()  # not timed: it keeps the GPU busy while the rest queue
    for event in events:
        launch()
        call("cudaEventRecord", event, stream)
    call("cudaStreamSynchronize", stream)
    times = [call("cudaEventElapsedTime", start, end) for start, end in itertools.pairwise(events)]
    for event in events:
        call("cudaEventDestroy", event)
    return times


class Graph:
    """Replays what `enqueue` puts on the stream. An engine that cannot be captured, such as one whose shapes depend
    on its data, is enqueued each time."""

    def __init__(self, enqueue: Callable[[], bool], stream: int) -> None:
        self._enqueue, self._stream, self._graph = enqueue, stream, None
        call("cudaStreamBeginCapture", stream, _cudart().cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        enqueued = enqueue()
        status, graph = _cudart().cudaStreamEndCapture(stream)
        self.captured = enqueued and not int(status)
        if self.captured:
            self._graph = call("cudaGraphInstantiate", graph, 0)
            call("cudaGraphDestroy", graph)
        _cudart().cudaGetLastError()

    def launch(self) -> None:
        if self.captured:
            call("cudaGraphLaunch", self._graph, self._stream)
        elif not self._enqueue():
            raise BuildError("TensorRT could not launch the engine")

    def time(self, runs: int) -> list[float]:
        return time(self.launch, self._stream, runs)

    def close(self) -> None:
        if self.captured:
            call("cudaGraphExecDestroy", self._graph)
