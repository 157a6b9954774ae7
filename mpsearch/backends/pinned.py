"""NumPy arrays in page-locked memory, which a GPU reads and writes without a copy in between."""

import math
import statistics
import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np
from polygraphy.cuda import DeviceArray, Stream

from mpsearch.backends import cuda

MAX_LENT = 4  # page-locked memory cannot be swapped, so a caller that collects results gets ordinary arrays


class _Block:
    def __init__(self, size: int) -> None:
        self.address = int(cuda.call("cudaMallocHost", max(size, 1)))
        weakref.finalize(self, cuda.call, "cudaFreeHost", self.address).atexit = False


class _Loan:
    """The base of an array and all its views. The block goes back when the last of them is dropped."""

    def __init__(self, block: _Block, spare: list[_Block], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._block, self._spare = block, spare
        self.__array_interface__ = {"version": 3, "data": (block.address, False), "shape": shape, "typestr": dtype.str}

    def __del__(self) -> None:
        self._spare.append(self._block)


class Pool:
    """Arrays of one shape. Locking pages takes far longer than filling them, so their memory is used again."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        self._shape, self._dtype, self._made = tuple(shape), np.dtype(dtype), 0
        self._spare: list[_Block] = []

    def take(self) -> np.ndarray:
        if not self._spare:
            if self._made == MAX_LENT:
                return np.empty(self._shape, self._dtype)
            self._spare.append(_Block(math.prod(self._shape) * self._dtype.itemsize))
            self._made += 1
        return np.asarray(_Loan(self._spare.pop(), self._spare, self._shape, self._dtype))


def empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return Pool(shape, dtype).take()


def copy_ms(size: int, upward: bool) -> float:
    """How long this many bytes take to the GPU, or from it."""
    host = empty([size], np.dtype(np.uint8))
    with DeviceArray.raw((size,)) as device, Stream() as stream:
        target, source = (device.ptr, host.ctypes.data) if upward else (host.ctypes.data, device.ptr)
        return statistics.median(cuda.time(partial(cuda.copy, target, source, size, stream.ptr), stream.ptr, 5))
