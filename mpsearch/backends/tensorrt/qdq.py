"""Q/DQ as TensorRT fuses it: symmetric, on the inputs of weighted layers and on skips, one pair for each tensor."""

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.backends.writer import CONVERSION, DTYPES, FloatWriter
from mpsearch.config.plan import Precision
from mpsearch.graph import weights
from mpsearch.quantize.context import Placement, QuantizationContext, QuantizationPoint

LEVELS: dict[Precision, type] = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}


class SignedWriter(FloatWriter):
    def __init__(self, context: QuantizationContext, placement: Placement) -> None:
        super().__init__(context, placement)
        self._pairs: dict[tuple[str, Precision, Precision], gs.Tensor] = {}

    def _pair(
        self, tensor: gs.Tensor | np.ndarray, scale: np.ndarray, precision: Precision, **axis: int
    ) -> gs.Variable:
        numbers = [
            self.editor.constant(CONVERSION, values) for values in (scale, np.zeros(scale.shape, LEVELS[precision]))
        ]
        levels = self.editor.op(CONVERSION, "QuantizeLinear", tensor, *numbers, **axis)
        return self.editor.op(CONVERSION, "DequantizeLinear", levels, *numbers, **axis)

    def _rounding(self, node: gs.Node, port: int) -> Precision | None:
        """A tensor that is rounded as it is made reaches all its readers through one pair."""
        points, made = self.placement.points, QuantizationPoint("tensor", node.inputs[port].name)
        return points.get(QuantizationPoint("read", node.name, port), None if node.op == "Shape" else points.get(made))

    def write(self, node: gs.Node) -> None:
        original, float_type = self.context.network.nodes[node.name], self.placement.float_types[node.name]
        dtype = DTYPES[float_type]
        for index, tensor in enumerate(node.inputs):
            if precision := self._rounding(original, index):
                pixels = self.scales.table.pixels(node.name)
                tensor = pixels.restore(self.editor, node) if pixels else tensor
                key = (tensor.name, precision, float_type)
                if key not in self._pairs:
                    scale: np.ndarray = np.array(
                        self.scales.read_params(original, index, precision, float_type).scale, dtype
                    )
                    self._pairs[key] = self._pair(self.typed(tensor, float_type), scale, precision)
                node.inputs[index] = self._pairs[key]
        precision = self.placement.points.get(QuantizationPoint("weights", node.name))
        if precision and (config := self.context.config(original, precision)):
            rounded = self.scales.weights(original, precision, config)
            weights.assign(self.editor, node, rounded.values, rounded.bias)
            scale = np.asarray(rounded.scales if config.per_channel else rounded.scales[0], dtype)
            axis = {"axis": weights.output_axis(node)} if config.per_channel else {}
            if node.op in ("Conv", "ConvTranspose"):  # parsers before 10.4 cannot read it from weights behind Q/DQ
                node.attrs.setdefault("kernel_shape", list(node.inputs[1].shape[2:]))
            node.inputs[1] = self._pair(node.inputs[1].values.astype(dtype), scale, precision, **axis)
        super().write(node)
        if precision and node.name in self.scales.unfolded:
            rest, whole = self.editor.detach(node)
            self.editor.op(node.name, "Add", rest, node.inputs[0], into=whole)
