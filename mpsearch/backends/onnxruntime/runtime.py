"""Sessions: running, timing and profiling them."""

import json
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from polygraphy.backend.onnxrt import OnnxrtRunner

from mpsearch.backends.interface import BuildSpec, Kernel, RuntimeInfo, type_name
from mpsearch.backends.onnxruntime.backend import CpuBackend
from mpsearch.backends.onnxruntime.processor import processor_name
from mpsearch.config.experiment import Target
from mpsearch.graph.editor import SEARCHABLE
from mpsearch.graph.session import CORES, session

CONVERSIONS = frozenset({"QuantizeLinear", "DequantizeLinear", "ReorderInput", "ReorderOutput"})


class OnnxRuntime:
    backend = CpuBackend()

    def __init__(self, library: str, settings: Target, gpu: None) -> None:
        self._threads = settings.threads
        device = f"{processor_name()}, {settings.threads} {'threads' if settings.threads > 1 else 'thread'}"
        self.info = RuntimeInfo("onnxruntime", "ONNX Runtime", ort.__version__, device)

    def build(self, spec: BuildSpec) -> "Session":
        return Session(spec.model, self._threads, profiled=spec.profiled)

    def load(self, content: bytes) -> "Session":
        return Session(content, self._threads, profiled=False)


class Session:
    def __init__(self, model: bytes, threads: int, *, profiled: bool) -> None:
        """A session can be profiled only from its start, so a profiled one profiles its first feed."""
        self.lanes = max(1, min(CORES // threads, 8))
        self._model, self._kernels = model, list[Kernel]() if not profiled else None
        self._scratch = tempfile.TemporaryDirectory()
        prefix = str(Path(self._scratch.name, "profile"))
        self._session = session(
            model, intra_op_num_threads=threads, enable_profiling=profiled, profile_file_prefix=prefix
        )
        self._runner = OnnxrtRunner(self._session)
        self._runner.activate()

    def hold(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        self.kernels(feed)
        return dict(feed)

    def buffer(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def copy_ms(self, size: int, upward: bool) -> float:
        return 0.0

    def run(self, feed: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
        return self._runner.infer(dict(feed), check_inputs=False)

    def time(self, feed: Mapping[str, Any], runs: int) -> list[float]:
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            self._session.run(None, feed)
            times.append(1000 * (time.perf_counter() - start))
        return times

    def kernels(self, feed: Mapping[str, Any] | None) -> list[Kernel]:
        if self._kernels is None and feed is not None:
            if self.time(feed, 3)[-1] < 200:  # the first two runs allocate memory
                self.time(feed, 2)
            events = json.loads(Path(self._session.end_profiling()).read_bytes())
            self._kernels, self._model = _read_profile(events, onnx.load_from_string(self._model).graph), b""
        return self._kernels or []

    def files(self) -> dict[str, bytes | str]:
        return {}

    def close(self) -> None:
        self._runner.deactivate()
        self._scratch.cleanup()


def _read_profile(events: list[dict[str, Any]], graph: onnx.GraphProto) -> list[Kernel]:
    runs = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            runs[event["name"].removesuffix("_kernel_time")].append(event)
    makers = {output: node for node in graph.node for output in node.output}
    known = makers | {node.name: node for node in graph.node}
    kernels: list[Kernel] = []
    position: dict[str, int] = {}
    for name, repeats in runs.items():
        first = repeats[0]
        op = first["args"]["op_name"]
        # A fused kernel is named after one of its nodes or tensors, with something appended.
        stems = [name, *(name[: cut.start()] for cut in reversed(list(re.finditer("[_/]", name))))]
        node = next((known[stem] for stem in stems if stem in known), None)
        while node is not None and "Conv" in op and node.op_type not in SEARCHABLE and node.input:
            earlier = [makers[tensor] for tensor in node.input if tensor in makers]
            node = min(earlier, key=lambda other: other.name in position or other.op_type != "Conv", default=None)
        inputs, outputs = (_types(first["args"].get(f"{side}_type_shape", ())) for side in ("input", "output"))
        added = op in ("Transpose", "Cast") and (node is None or node.op_type != op or name != node.name)
        conversion = op in CONVERSIONS or added or (op in ("Sum", "Cast") and name.startswith("convert"))
        weighted = any(word in op for word in ("Conv", "Gemm", "MatMul"))
        kernels.append(
            Kernel(
                name,
                op,
                () if node is None or conversion else (node.name,),
                inputs[:1],
                (("int8",) if "int8" in inputs[0] else inputs[:1]) if weighted and inputs else (),
                outputs,
                conversion,
                min(event["dur"] for event in repeats) / 1000,
            )
        )
        position |= dict.fromkeys(kernels[-1].sources, len(kernels) - 1)
    for node in graph.node:  # activations that have no kernel went into the one before
        before = makers.get(node.input[0]) if node.input else None
        if node.op_type in ("Relu", "Clip", "Add") and node.name not in position and before and before.name in position:
            index = position[node.name] = position[before.name]
            kernels[index] = replace(kernels[index], sources=(*kernels[index].sources, node.name))
    return kernels


def _types(tensors: list[dict[str, Any]]) -> tuple[str, ...]:
    return tuple(type_name(name) for tensor in tensors for name in tensor)
