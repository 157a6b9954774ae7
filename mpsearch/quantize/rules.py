"""What a target asks of the graphs that are written for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from mpsearch.model.weights import Kind
from mpsearch.plan import Precision


@dataclass(frozen=True)
class Form:
    """One way of writing an 8-bit layer. Runtimes accept some, refuse some, and get some wrong."""

    float_type: Precision = "fp32"  # of the scales, the bias and the output
    per_channel: bool = True

    def __str__(self) -> str:
        return f"{self.float_type.upper()} scales" + ("" if self.per_channel else ", per-tensor weights")


@dataclass(frozen=True)
class Dialect:
    """What a runtime's parser reads, and how it is told each layer's precision.

    With `graph`, by casts and Q/DQ. With `flags`, by Q/DQ in an FP32 graph, the builder's flags, and constraints on
    the float layers. With `layers`, by constraints and each tensor's range alone.
    """

    precisions: Literal["graph", "flags", "layers"] = "graph"
    opset: int | None = None  # if it cannot read the prepared model's
    missing: frozenset[str] = frozenset()  # operators that have to be written out


@dataclass(frozen=True)
class Rules:
    # ONNX Runtime wants unsigned activations, with Q/DQ on a layer's output too. TensorRT wants symmetric ones, on
    # its inputs only.
    unsigned: bool
    fp16: bool = False
    forms: Mapping[tuple[Precision, Kind], Form] = field(default_factory=dict)
    options: frozenset[str] = frozenset()
    dialect: Dialect = Dialect()
    excluded: frozenset[Precision] = frozenset()  # by the user, and so not probed
    plain: bool = False  # the builder's own defaults apply, as in a user's plain build


# Choices that change speed and not the plan, each with the operator that it concerns. The search times each one that
# applies. "int8 OP" lets OP run in 8 bits between INT8 layers. ONNX Runtime's 8-bit Softmax is the slower one.
FOLLOWING = ("Add", "Mul", "Concat", "Resize", "AveragePool", "GlobalAveragePool", "HardSwish", "Sigmoid", "LeakyRelu")
CPU_OPTIONS = {f"int8 {op}": op for op in FOLLOWING} | {
    "pad channels": "Conv",
    "prelu by max": "PRelu",
    "softmax by planes": "Softmax",
    "resize channels last": "Resize",
    "output resize by matmul": "Resize",
    "inner resize by matmul": "Resize",
    "unfused layer norm": "LayerNormalization",
}
ROUND_PIXELS = "round pixels"  # like any other tensor, which loses a little and spares restoring them
GPU_OPTIONS = {
    ROUND_PIXELS: "Conv",
    "int8 Add": "Add",
    "int8 AveragePool": "AveragePool",
    "share rounding": "Conv",
    "argmax by planes": "ArgMax",
    "global pool as window": "GlobalAveragePool",
    "output resize by matmul": "Resize",
}
OFF_BY_DEFAULT = {
    True: {"inner resize by matmul"},
    False: {"global pool as window", "output resize by matmul"},
}


def options_for(*, unsigned: bool) -> dict[str, str]:
    return CPU_OPTIONS if unsigned else GPU_OPTIONS


def default_options(*, unsigned: bool) -> frozenset[str]:
    return frozenset(options_for(unsigned=unsigned)) - OFF_BY_DEFAULT[unsigned]
