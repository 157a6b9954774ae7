"""An engine bound to one set of inputs on the GPU, and launched as a CUDA graph."""

import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from polygraphy.cuda import DeviceArray
from polygraphy.datatype import DataType

from mpsearch.backends import cuda, pinned


class Resident(dict[str, Any]):
    """A feed on the GPU, freed with its last reference. Inputs that hold a shape are read on the host."""

    def __init__(self, feed: Mapping[str, np.ndarray], holds_shape: Callable[[str], bool]) -> None:
        super().__init__({name: np.ascontiguousarray(values).reshape(values.shape) for name, values in feed.items()})
        for name, values in list(self.items()):
            if not holds_shape(name):
                self[name] = DeviceArray(values.shape, values.dtype).copy_from(values)
                weakref.finalize(self, self[name].free).atexit = False


def run_on_device(runner: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The outputs as raw bytes with a shape. For one whose size depends on the data, TensorRT 8.5 asks at first for
    the most that it can be and then for its last size, so Polygraphy would refuse a typed view of a larger one."""
    return runner.infer(dict(inputs), check_inputs=False, copy_outputs_to_host=False, return_raw_buffers=True)


class Replay:
    """It holds the runner's addresses, and so lasts only until the runner is given another feed."""

    def __init__(self, runner: Any, inputs: Mapping[str, Any]) -> None:
        self.inputs, self._engine, self._stream = inputs, runner.engine, runner.stream.ptr
        self._outputs = run_on_device(runner, inputs)
        self.graph = cuda.Graph(partial(runner.context.execute_async_v3, self._stream), self._stream)

    @cached_property
    def _pools(self) -> dict[str, pinned.Pool]:
        return {
            name: pinned.Pool(view.shape, DataType.from_dtype(self._engine.get_tensor_dtype(name), "tensorrt").numpy())
            for name, view in self._outputs.items()
        }

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """For arrays of the shapes and types of `inputs`, which they overwrite."""
        sources = {name: np.ascontiguousarray(values) for name, values in feed.items()}
        for name, values in sources.items():
            cuda.copy(self.inputs[name].ptr, values.ctypes.data, values.nbytes, self._stream)
        self.graph.launch()
        results = {name: pool.take() for name, pool in self._pools.items()}
        for name, values in results.items():
            cuda.copy(values.ctypes.data, self._outputs[name].array.ptr, values.nbytes, self._stream)
        cuda.call("cudaStreamSynchronize", self._stream)
        return results
