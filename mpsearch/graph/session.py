"""ONNX Runtime on the CPU, which runs the FP32 model wherever the target does not matter."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import onnx
import onnxruntime as ort

from mpsearch import memory

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MAX_KEPT_BYTES = 2**24  # a session keeps the bytes that it was made from, so a larger model goes through a file
T = TypeVar("T")
R = TypeVar("R")


@cache
def _share_one_arena() -> None:
    """Otherwise every session keeps the most memory that it ever needed, and many are open at once."""
    place = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(place, ort.OrtArenaCfg({"arena_extend_strategy": 1}))


def session(model: onnx.ModelProto | bytes, *, skip: Iterable[str] = (), **settings: Any) -> ort.InferenceSession:
    """`settings` are fields of SessionOptions, and `skip` names graph optimizers to leave out."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # an idle session must not disturb a timed one
    _share_one_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")  # the arena never shrinks
    for key, value in {"intra_op_num_threads": 1, "log_severity_level": 4, **settings}.items():
        setattr(options, key, value)
    content = model if isinstance(model, bytes) else model.SerializeToString()
    load = partial(
        ort.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    if len(content) < MAX_KEPT_BYTES:
        return load(content, disabled_optimizers=set(skip))
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "model.onnx")).write_bytes(content)
        del content
        memory.release()
        loaded = load(path, disabled_optimizers=set(skip))
    memory.release()
    return loaded


def share_cores(values: int) -> tuple[int, int]:
    """How many batches of this many input values to run at once, and the threads for each. Each holds its own
    activations, so large batches share the cores by threads instead."""
    lanes = max(1, min(CORES, 8, CORES * 2**21 // values))
    return lanes, CORES // lanes


def in_parallel(function: Callable[[T], R], items: Iterable[T], lanes: int = min(CORES, 8)) -> Iterator[R]:
    """An ordered map that, unlike Executor.map, reads and holds only a few items at a time."""
    with ThreadPoolExecutor(lanes) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > lanes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def reason(error: BaseException) -> str:
    """A runtime's message on one line, without the source positions that ONNX Runtime puts in front."""
    text = " ".join(str(error).split())
    return text.split(" : ", 3)[-1][:600] if text.startswith("[ONNXRuntimeError]") else text[:600]
