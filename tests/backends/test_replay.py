"""When an engine replays its graph, with host memory and a doubling function in the place of CUDA and TensorRT."""

import ctypes
import json
from types import SimpleNamespace

import numpy as np
import pytest

from mpsearch.backends import cuda, pinned
from mpsearch.backends.tensorrt import engine, replay


class Memory:
    def __init__(self, shape, dtype):
        self.values = np.zeros(shape, dtype)
        self.shape, self.ptr = shape, self.values.ctypes.data

    def copy_from(self, values):
        self.values[...] = values
        return self

    def free(self):
        pass


class Runner:
    def __init__(self):
        self.engine, self.stream, self.inferred = SimpleNamespace(get_tensor_dtype=str), SimpleNamespace(ptr=0), 0
        self.context = SimpleNamespace(execute_async_v3=lambda _: np.multiply(self.x, 2, out=self.y.values))

    def infer(self, feed, check_inputs, copy_outputs_to_host=True, return_raw_buffers=False):
        self.inferred += 1
        self.x = getattr(feed["x"], "values", feed["x"])
        self.y = Memory(self.x.shape, "f").copy_from(2 * self.x)
        return {"y": self.y.values if copy_outputs_to_host else SimpleNamespace(array=self.y, shape=self.y.shape)}


@pytest.mark.parametrize(
    ("captured", "step", "inferred"),
    [(True, "PWN(relu)", 8), (False, "PWN(relu)", 15), (True, "at[size][DevicetoShapeHostCopy]", 12)],
)
def test_each_call_gets_its_own_answer_as_shapes_change_and_timings_intervene(monkeypatch, captured, step, inferred):
    def graph(enqueue, _):
        return SimpleNamespace(captured=captured, launch=enqueue, close=int, time=lambda runs: [1.0] * runs)

    runner, dtype = Runner(), SimpleNamespace(numpy=lambda: np.float32)
    monkeypatch.setattr(cuda, "Graph", graph)
    monkeypatch.setattr(cuda, "call", lambda *_: None)
    monkeypatch.setattr(cuda, "copy", lambda target, source, size, _: ctypes.memmove(target, source, size))
    monkeypatch.setattr(pinned.Pool, "take", lambda pool: np.empty(pool._shape, pool._dtype))
    monkeypatch.setattr(replay, "DeviceArray", Memory)
    monkeypatch.setattr(replay, "DataType", SimpleNamespace(from_dtype=lambda *_: dtype))
    monkeypatch.setattr(engine.TensorRTEngine, "_start_runner", lambda _: runner)
    monkeypatch.setattr(engine.TensorRTEngine, "_describe", lambda _: json.dumps({"Layers": [step]}))
    loaded = SimpleNamespace(num_io_tensors=2, get_tensor_name=str, is_shape_inference_io=lambda _: False)
    trt = SimpleNamespace(Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=lambda _: loaded))
    model = engine.TensorRTEngine(trt, SimpleNamespace(get_trt_logger=int), b"", dict, None)

    random, held, calls = np.random.default_rng(0), model.hold({"x": np.ones((2, 3), "f")}), []
    for rows in (2, 2, 2, 2, 4, 2, 2, 2, 0, 2, 2, 2):
        if rows:
            x = random.normal(size=(3, rows)).astype("f").T
            calls.append((x, model.run({"x": x})["y"]))
        else:
            model.time(held, 1)
    assert all(np.array_equal(2 * x, y) for x, y in calls)
    assert (held["x"].values == 1).all()
    assert runner.inferred == inferred
