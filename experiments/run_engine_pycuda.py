"""Runs an exported engine with TensorRT and PyCUDA alone.

    python run_engine_pycuda.py best.engine input.npy [more inputs...]

Inputs are preprocessed arrays, in the engine's order. The outputs go to outputs.npz.
"""

import sys
from pathlib import Path

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401 - makes current the context that TensorRT uses too
import pycuda.driver as cuda

try:
    import tensorrt as trt
except ImportError:
    import tensorrt_rtx as trt

# TensorRT 8's own table fails with NumPy 1.24 and later.
TYPES = {"FLOAT": "f4", "HALF": "f2", "INT8": "i1", "UINT8": "u1", "INT32": "i4", "INT64": "i8", "BOOL": "?"}


class Outputs(trt.IOutputAllocator):
    """TensorRT asks for each output's memory as it runs, since a shape may depend on the data."""

    def __init__(self) -> None:
        trt.IOutputAllocator.__init__(self)
        self.buffers, self.shapes = {}, {}

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        self.buffers[name] = cuda.mem_alloc(max(size, 1))
        return int(self.buffers[name])

    def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: trt.Dims) -> None:
        self.shapes[name] = tuple(shape)


def main(engine_path: str, *input_paths: str) -> None:
    logger = trt.Logger(trt.Logger.ERROR)
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(Path(engine_path).read_bytes())
    if engine is None:
        sys.exit(f"{engine_path} does not load. It needs the TensorRT version and the kind of GPU that built it.")
    context, stream, allocator = engine.create_execution_context(), cuda.Stream(), Outputs()
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    dtypes = {name: TYPES[engine.get_tensor_dtype(name).name] for name in names}
    inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
    if len(input_paths) != len(inputs):
        sys.exit(f"Name one .npy file for each of {', '.join(inputs)}.")

    held = {}
    for name, path in zip(inputs, input_paths, strict=True):
        array = np.load(path).astype(dtypes[name], order="C")
        if not context.set_input_shape(name, array.shape):
            sys.exit(f"The engine does not take shape {array.shape} for '{name}'.")
        on_host = engine.is_shape_inference_io(name)
        held[name] = array if on_host else cuda.to_device(array)
        context.set_tensor_address(name, array.ctypes.data if on_host else int(held[name]))
    for name in set(names) - set(inputs):
        context.set_output_allocator(name, allocator)

    if not context.execute_async_v3(stream.handle):
        sys.exit("The engine failed to run.")
    stream.synchronize()
    outputs = {name: np.empty(shape, dtypes[name]) for name, shape in allocator.shapes.items()}
    for name, array in outputs.items():
        if array.size:
            cuda.memcpy_dtoh(array, allocator.buffers[name])
        print(name, array.dtype, array.shape)
    np.savez("outputs.npz", **outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
