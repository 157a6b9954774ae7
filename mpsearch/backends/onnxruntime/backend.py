"""What ONNX Runtime's CPU kernels gain by."""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from mpsearch.backends.backend import Backend
from mpsearch.backends.onnxruntime.qdq import UnsignedWriter
from mpsearch.config.plan import Precision
from mpsearch.graph.weights import Kind
from mpsearch.quantize.capabilities import QuantizerConfig, Scheme
from mpsearch.quantize.context import QuantizationContext
from mpsearch.quantize.scales import moves_values

SCHEME = Scheme(symmetric=False, quantizes_outputs=True, bias="int32", bounded_pairs=True)
# "int8 OP" lets OP run in 8 bits between INT8 layers. The 8-bit Softmax is the slower one.
FOLLOWING = ("Add", "Mul", "Concat", "Resize", "AveragePool", "GlobalAveragePool", "HardSwish", "Sigmoid", "LeakyRelu")


@dataclass(frozen=True)
class CpuBackend(Backend):
    scheme: Scheme = SCHEME
    writer = UnsignedWriter
    off_by_default = frozenset({"inner resize by matmul"})
    noisy = ("int8 Add",)  # it rounds a residual stream once more in every block
    options = {f"int8 {op}": op for op in FOLLOWING} | {
        "pad channels": "Conv",
        "prelu by max": "PRelu",
        "softmax by planes": "Softmax",
        "resize channels last": "Resize",
        "output resize by matmul": "Resize",
        "inner resize by matmul": "Resize",
        "unfused layer norm": "LayerNormalization",
    }

    def configs(self, precision: Precision, kind: Kind) -> list[QuantizerConfig]:
        return [QuantizerConfig()] if precision == "int8" else []

    def propagates(self, context: QuantizationContext, node: gs.Node) -> bool:
        wanted = f"int8 {node.op}" in context.capabilities.options
        if node.op == "Resize":
            return wanted and moves_values(node)
        if node.op == "HardSwish":
            params = context.scales.params(node.inputs[0].name)
            return wanted and abs(params.zero * params.scale - 3) < 1e-4
        constants = [tensor for tensor in node.inputs if isinstance(tensor, gs.Constant)]
        simple = not constants or (node.op in ("Add", "Mul") and constants[0].values.size == 1)
        return moves_values(node) or (wanted and simple)
