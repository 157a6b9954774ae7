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


def main(engine_path: str, *input_paths: str) -> None:
    runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    engine = runtime.deserialize_cuda_engine(Path(engine_path).read_bytes())
    context, stream = engine.create_execution_context(), cuda.Stream()
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    dtypes = {name: trt.nptype(engine.get_tensor_dtype(name)) for name in names}
    inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]

    buffers = {}
    for name, path in zip(inputs, input_paths, strict=True):
        array = np.ascontiguousarray(np.load(path), dtypes[name])
        if not context.set_input_shape(name, array.shape):
            sys.exit(f"The engine does not take shape {array.shape} for '{name}'.")
        buffers[name] = cuda.to_device(array)
    outputs = {
        name: np.empty(tuple(context.get_tensor_shape(name)), dtypes[name]) for name in names if name not in inputs
    }
    buffers |= {name: cuda.mem_alloc(array.nbytes) for name, array in outputs.items()}
    for name, buffer in buffers.items():
        context.set_tensor_address(name, int(buffer))

    if not context.execute_async_v3(stream.handle):
        sys.exit("The engine failed to run.")
    stream.synchronize()
    for name, array in outputs.items():
        cuda.memcpy_dtoh(array, buffers[name])
        print(name, array.dtype, array.shape)
    np.savez("outputs.npz", **outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
