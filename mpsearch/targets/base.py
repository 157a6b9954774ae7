"""What every runtime offers. These objects live in the bench's own process; see `bench`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mpsearch.experiment import ShapeRange
from mpsearch.plan import EIGHT_BIT, Precision

TYPE_NAMES = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8e4m3fn": "fp8", "undefined": ""}


@dataclass(frozen=True)
class LayerSettings:
    """A plan as TensorRT 10's layer-level API takes it."""

    precisions: Mapping[str, Precision]  # by ONNX node
    ranges: Mapping[str, float]  # by tensor: its largest magnitude in INT8


@dataclass(frozen=True)
class Blueprint:
    """All that a runtime needs to build."""

    model: bytes = field(repr=False)
    shapes: Mapping[str, ShapeRange]
    layer_settings: LayerSettings | None = None
    profiled: bool = True  # whether its kernels will be asked for


@dataclass(frozen=True)
class RuntimeInfo:
    target: str  # tensorrt or onnxruntime
    library: str
    version: str
    device: str
    can_run: bool = True

    def __str__(self) -> str:
        return f"{self.library} {self.version} on {self.device}"


def type_name(onnx_name: str) -> str:
    return TYPE_NAMES.get(onnx_name.lower(), onnx_name.lower())


@dataclass(frozen=True)
class Kernel:
    """One step of a built model. Types are as `fp16`, `int8` or `int32`, and empty where the runtime does not say."""

    name: str
    op: str
    sources: tuple[str, ...] = ()  # the ONNX nodes that went into it
    inputs: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    conversion: bool = False
    ms: float | None = None

    @property
    def multiplies(self) -> bool:
        """Whether this is a convolution or a matrix product."""
        text = (self.name if self.name.startswith("_") else "").lower() + self.op.lower()
        return bool(re.search("conv(?!ert)|correlation|gemm|matmul|matrixmultiply|mha|_fc", text))

    @property
    def precision(self) -> Precision | None:
        """Read from inputs and weights, since an 8-bit kernel often writes floats."""
        candidates: tuple[Precision, ...] = (*EIGHT_BIT, "fp16", "fp32")
        types = [name.removeprefix("u") for name in self.inputs + self.weights]
        return next((precision for precision in candidates if precision in types), None)


class Engine(Protocol):
    lanes: int  # how many threads may call `run` at once

    def hold(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        """The same feed, kept where the engine reads it."""

    def run(self, feed: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
        """The results may be overwritten by the next run."""

    def time(self, feed: Mapping[str, Any], runs: int) -> list[float]:
        """Milliseconds for each run."""

    def kernels(self, feed: Mapping[str, Any] | None) -> list[Kernel]:
        """With their times, if given a feed."""

    def serialize(self) -> bytes | None: ...

    def close(self) -> None: ...


class Runtime(Protocol):
    info: RuntimeInfo

    def build(self, blueprint: Blueprint) -> Engine: ...

    def load(self, content: bytes) -> Engine:
        """From the file that is deployed: an engine, or an ONNX model."""
