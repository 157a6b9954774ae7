"""What a backend asks of the graphs that are written for it, and what it was found to run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import onnx_graphsurgeon as gs

from mpsearch.config.plan import Precision
from mpsearch.graph.weights import Kind

if TYPE_CHECKING:
    from mpsearch.quantize.context import QuantizationContext

ROUND_PIXELS = "round pixels"  # an option: like any other tensor, which loses a little and spares restoring them
ROUND_DEPTHWISE = "round depthwise outputs"  # an option: TensorRT 8 runs a depthwise layer in FP16 if it writes floats
UNFOLD_SKIPS = "unfold skips"  # an option: see identity.py


@dataclass(frozen=True)
class QuantizerConfig:
    """One way of writing an 8-bit layer. Runtimes accept some, refuse some, and get some wrong."""

    float_type: Precision = "fp32"  # of the scales, the bias and the output
    per_channel: bool = True

    def __str__(self) -> str:
        return f"{self.float_type.upper()} scales" + ("" if self.per_channel else ", per-tensor weights")


@dataclass(frozen=True)
class Scheme:
    """The numbers that a backend computes with, and the graphs that it reads."""

    symmetric: bool = True  # activations are signed, with a zero point of 0
    quantizes_outputs: bool = False  # an 8-bit convolution cannot write floats
    bias: Literal["float", "int32"] = "float"
    bounded_pairs: bool = False  # two neighbouring weights may add up to 128 levels at most
    exact_pixels: bool = True  # a layer can read a picture on its own 256 levels
    weakly_typed: bool = False  # the builder picks the float types, and an INT8 kernel can write only FP32
    opset: int | None = None  # the highest that it reads, if that is below the prepared model's
    missing: frozenset[str] = frozenset()  # operators that have to be written out


class Policy(Protocol):
    """The part of a backend that decides where values are rounded."""

    @property
    def scheme(self) -> Scheme: ...

    def propagates(self, context: "QuantizationContext", node: gs.Node) -> bool:
        """Whether this node, which has no weights, runs in INT8 between two INT8 layers."""

    def quantized_inputs(self, context: "QuantizationContext", node: gs.Node) -> list[gs.Tensor]:
        """Those that the node reads rounded when it runs in 8 bits."""


@dataclass(frozen=True)
class Capabilities:
    policy: Policy
    fp16: bool = False
    configs: Mapping[tuple[Precision, Kind], QuantizerConfig] = field(default_factory=dict)
    options: frozenset[str] = frozenset()
    excluded: frozenset[Precision] = frozenset()  # by the user, and so not probed
    plain: bool = False  # the builder's own defaults apply, as in a user's plain build
