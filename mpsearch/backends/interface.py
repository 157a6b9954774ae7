"""What every runtime offers. These objects live in the worker's process."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from mpsearch.config.experiment import ShapeRange
from mpsearch.config.plan import EIGHT_BIT, Precision

if TYPE_CHECKING:
    from mpsearch.backends.backend import Backend

TYPE_NAMES = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8e4m3fn": "fp8", "undefined": ""}


@dataclass(frozen=True)
class LayerSettings:
    """What a weakly typed builder is told beside the graph."""

    flags: Sequence[Precision] = ()  # what it may use besides FP32
    precisions: Mapping[str, Precision] = field(default_factory=dict)  # by ONNX node
    float_outputs: Sequence[str] = ()  # the ONNX nodes that have to write FP32
    ranges: Mapping[str, float] = field(default_factory=dict)  # by tensor: its largest magnitude in INT8

    @property
    def constraints(self) -> str:
        """As trtexec's --precisionConstraints."""
        return "prefer" if "int8" in self.flags and not self.ranges else "obey"


@dataclass(frozen=True)
class BuildSpec:
    """All that a runtime needs to build."""

    model: bytes = field(repr=False)
    shapes: Mapping[str, ShapeRange]
    layer_settings: LayerSettings | None = None
    values: Mapping[str, ShapeRange] = field(default_factory=dict)  # of the inputs that may hold a shape
    tf32: bool = True  # whether a GPU may multiply FP32 with shorter mantissas, as it does by default
    profiled: bool = True  # whether its kernels will be asked for
    on_cpu: bool = False  # for ONNX Runtime on every core, whatever the target


@dataclass(frozen=True)
class RuntimeInfo:
    target: str  # its name in the registry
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
    def opaque(self) -> bool:
        """Whether this stands for all nodes from its first source to its last, and says nothing of their types."""
        return self.name.startswith("{ForeignNode[") and not self.conversion

    @property
    def multiplies(self) -> bool:
        """Whether this is a convolution or a matrix product."""
        text = (self.name if self.name.startswith("_") else "").lower() + self.op.lower()
        return bool(re.search("conv(?!ert)|correlation|gemm|matmul|matrixmultiply|mha|_fc", text))

    @property
    def precision(self) -> Precision | None:
        """Read from inputs and weights, since an 8-bit kernel often writes floats."""
        if self.opaque:
            return None
        candidates: tuple[Precision, ...] = (*EIGHT_BIT, "fp16", "fp32")
        types = [name.removeprefix("u") for name in self.inputs + self.weights]
        return next((precision for precision in candidates if precision in types), None)


class Engine(Protocol):
    lanes: int  # how many threads may call `run` at once

    def hold(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        """The same feed, kept where the engine reads it."""

    def buffer(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """An empty array in the host memory that it reads fastest."""

    def copy_ms(self, size: int, upward: bool) -> float:
        """How long this many bytes take from such an array to the engine, or back."""

    def run(self, feed: Mapping[str, Any]) -> Mapping[str, np.ndarray]: ...

    def time(self, feed: Mapping[str, Any], runs: int) -> list[float]:
        """Milliseconds for each run."""

    def kernels(self, feed: Mapping[str, Any] | None) -> list[Kernel]:
        """With their times, if given a feed."""

    @property
    def files(self) -> Callable[[], dict[str, bytes | str]]:
        """Gives what to export beside the ONNX model, by name."""

    def close(self) -> None: ...


class Runtime(Protocol):
    info: RuntimeInfo

    @property
    def backend(self) -> "Backend": ...

    def build(self, spec: BuildSpec) -> Engine: ...

    def load(self, content: bytes) -> Engine:
        """From the file that is deployed: an engine, or an ONNX model."""
