"""The lending of page-locked arrays, with ordinary memory in CUDA's place."""

import ctypes

import numpy as np
import pytest

from mpsearch.backends import cuda, pinned


@pytest.fixture
def blocks(monkeypatch):
    allocated = {}

    def call(name, argument):
        if name == "cudaFreeHost":
            return allocated.pop(argument)
        block = ctypes.create_string_buffer(argument)
        allocated[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    monkeypatch.setattr(cuda, "call", call)
    return allocated


def test_memory_is_used_again_only_when_no_view_of_it_is_left(blocks):
    pool = pinned.Pool((2, 3), np.dtype("f"))
    row = pool.take()[1]
    row[:] = 7
    for _ in range(10):
        pool.take().fill(0)
    assert len(blocks) == 2
    del pool
    assert row.tolist() == [7, 7, 7]
    del row
    assert not blocks


def test_a_caller_that_keeps_every_result_locks_only_a_few(blocks):
    pool, kept = pinned.Pool((5,), np.dtype(np.uint8)), []
    for number in range(3 * pinned.MAX_LENT):
        kept.append(pool.take())
        kept[-1].fill(number)
    assert len(blocks) == pinned.MAX_LENT
    assert [set(array.tolist()) for array in kept] == [{number} for number in range(len(kept))]
