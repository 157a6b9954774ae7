"""What a target asks of the graphs that are written for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mpsearch.model.weights import Kind
from mpsearch.plan import Precision


@dataclass(frozen=True)
class Form:
    """One way of writing an 8-bit layer. Runtimes accept some, refuse some, and get some wrong."""

    float_type: Precision = "fp32"  # of the scales, the bias and the output
    per_channel: bool = True
    weight_limit: int = 127

    def __str__(self) -> str:
        extras = ["per-tensor weights"] * (not self.per_channel) + ["7-bit weights"] * (self.weight_limit < 127)
        return ", ".join([f"{self.float_type.upper()} scales", *extras])


@dataclass(frozen=True)
class Rules:
    # ONNX Runtime wants unsigned activations, with Q/DQ on a layer's output too. TensorRT wants symmetric ones, on
    # its inputs only.
    unsigned: bool
    fp16: bool = False
    forms: Mapping[tuple[Precision, Kind], Form] = field(default_factory=dict)
    options: frozenset[str] = frozenset()


# Choices that change speed and not the plan. The search times each one that applies. "int8 OP" lets OP run in 8 bits.
CPU_OPTIONS = (
    "int8 Add",
    "int8 Mul",
    "int8 Concat",
    "int8 Resize",
    "int8 AveragePool",
    "int8 GlobalAveragePool",
    "int8 HardSwish",
    "int8 Sigmoid",
    "int8 LeakyRelu",
    "int8 Softmax",
    "pad channels",
    "prelu by max",
    "softmax by planes",
    "output resize by matmul",
    "inner resize by matmul",
    "unfused layer norm",
)
GPU_OPTIONS = ("int8 Add", "output resize by matmul")
OFF_BY_DEFAULT = {True: {"int8 Softmax"}, False: {"output resize by matmul"}}


def options_for(*, unsigned: bool) -> tuple[str, ...]:
    return CPU_OPTIONS if unsigned else GPU_OPTIONS


def default_options(*, unsigned: bool) -> frozenset[str]:
    return frozenset(options_for(unsigned=unsigned)) - OFF_BY_DEFAULT[unsigned]
