"""Q/DQ as ONNX Runtime's CPU kernels fuse it: unsigned activations, on inputs and outputs, with a 32-bit bias."""

import math
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.backends import resize
from mpsearch.backends.writer import CONVERSION, FloatWriter
from mpsearch.graph import weights
from mpsearch.graph.editor import activations, ints, producer
from mpsearch.quantize.context import Placement, QuantizationContext, QuantizationPoint
from mpsearch.quantize.scales import QuantParams, moves_values

# Between a DQ and a Q, ONNX Runtime turns these into 8-bit kernels unasked.
FUSED_UNASKED = frozenset(
    {"Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "Concat", "Where", "Softmax", "Sigmoid", "LeakyRelu"}
    | {"AveragePool", "GlobalAveragePool", "Resize"}
)
MAX_POOL_TAPS = 49


def _padding(node: gs.Node) -> tuple[int, int, int]:
    """Groups, outputs and inputs to add. The fast kernels take channels 4 at a time, and depthwise ones 16."""
    groups, outputs, inputs, _ = weights.matrix(node).shape
    if node.op == "Conv" and groups == 1 and outputs >= 8:
        return 0, -outputs % 4, -inputs % 4
    return (-groups % 16, 0, 0) if node.op == "Conv" and groups >= 8 and outputs == inputs == 1 else (0, 0, 0)


def _pools_as_convolution(node: gs.Node) -> bool:
    if node.op != "AveragePool" or node.inputs[0].shape[1] is None or node.attrs.get("ceil_mode"):
        return False
    even = node.attrs.get("count_include_pad") or not (
        any(node.attrs.get("pads", ())) or "SAME" in node.attrs.get("auto_pad", "")
    )
    return bool(even) and math.prod(node.attrs["kernel_shape"]) <= MAX_POOL_TAPS


class UnsignedWriter(FloatWriter):
    resize_by_matmul = staticmethod(resize.by_block_matmul)

    def __init__(self, context: QuantizationContext, placement: Placement) -> None:
        super().__init__(context, placement)
        self._levels: dict[str, gs.Variable] = {}
        self._padded: dict[str, tuple[str, int]] = {}  # by tensor: the layer that widened it, and its real channels

    def _convert(
        self, op: str, tensor: gs.Tensor | np.ndarray, params: QuantParams, into: gs.Variable | None = None
    ) -> gs.Variable:
        return self.editor.op(CONVERSION, op, tensor, np.float32(params.scale), np.uint8(params.zero), into=into)

    def _levels_of(self, tensor: gs.Tensor) -> gs.Variable:
        if tensor.name not in self._levels:
            self._levels[tensor.name] = self._convert("QuantizeLinear", tensor, self.scales.params(tensor.name))
        return self._levels[tensor.name]

    def _rounded(self, tensor: gs.Tensor) -> gs.Variable:
        if isinstance(tensor, gs.Constant):  # a single number, which one step of the right size gives exactly
            value = tensor.values.item()
            level = np.full(tensor.shape, 1 + np.sign(value), np.uint8)
            return self._convert("DequantizeLinear", level, QuantParams(abs(value) or 1.0, 1, 0, 255))
        return self._convert("DequantizeLinear", self._levels_of(tensor), self.scales.params(tensor.name))

    def _finish(self, levels: gs.Variable, output: gs.Variable) -> None:
        if output.name in self._padded:
            owner, channels = self._padded[output.name]
            levels = self.editor.op(owner, "Slice", levels, ints(0), ints(channels), ints(1))
        self._levels[output.name] = levels
        self._convert("DequantizeLinear", levels, self.scales.params(output.name), into=output)

    def write(self, node: gs.Node) -> None:
        original = self.context.network.nodes[node.name]
        if self.placement.precisions[node.name] != "int8":
            self._keep_float(node, original)
            super().write(node)
            return
        if resize.is_upsampling(original) and self.scales.params(node.inputs[0].name) == self.scales.params(
            node.outputs[0].name
        ):
            self._finish(
                resize.by_gather(self.editor, original, self._levels_of(node.inputs[0])), self.editor.remove(node)
            )
            return
        if weights.has_weights(original):
            self._weighted(node, original)
        elif node.op == "HardSwish":
            self._hard_swish(node)
        elif node.name in self.context.units:
            count = 1 if moves_values(original) else len(node.inputs)
            node.inputs = [*map(self._rounded, node.inputs[:count]), *node.inputs[count:]]
            if _pools_as_convolution(original):
                self._pool_as_convolution(node, original.inputs[0].shape[1])
        for index, tensor in enumerate(node.outputs):
            if QuantizationPoint("tensor", tensor.name) in self.placement.points:
                raw, _ = self.editor.detach(node, index)
                self._finish(self._convert("QuantizeLinear", raw, self.scales.params(tensor.name)), tensor)

    def _comes_from_8bit(self, tensor: gs.Tensor) -> bool:
        """ONNX Runtime carries a DQ forwards, and a Q backwards, through nodes that only move values."""
        source = producer(tensor)
        moved = source is not None and moves_values(source) and self._comes_from_8bit(source.inputs[0])
        return moved or QuantizationPoint("tensor", tensor.name) in self.placement.points

    def _goes_to_8bit(self, name: str) -> bool:
        return any(
            self.placement.precisions[reader] == "int8"
            or (moves_values(self.context.units[reader]) and self._goes_to_8bit(reader))
            for reader in self.context.feeds.get(name, ())
        )

    def _keep_float(self, node: gs.Node, original: gs.Node) -> None:
        """A copy of one input hides the pattern that would make a float node an 8-bit one."""
        inputs = activations(original)
        if node.op not in FUSED_UNASKED or not inputs or (node.op == "Resize" and not moves_values(original)):
            return
        if all(map(self._comes_from_8bit, inputs)) and (
            weights.kind(original) == "attention" or self._goes_to_8bit(node.name)
        ):
            smallest = min(inputs, key=lambda tensor: self.context.network.size(tensor.name))
            index = [tensor.name for tensor in node.inputs].index(smallest.name)
            node.inputs[index] = self.editor.op(CONVERSION, "Sum", node.inputs[index])
            node.inputs[index].dtype = np.float32

    def _weighted(self, node: gs.Node, original: gs.Node) -> None:
        editor, source = self.editor, node.inputs[0]
        config = self.context.config(original, "int8")
        assert config is not None
        rounded, params = self.scales.weights(original, "int8", config), self.scales.read_params(original, 0)
        pixels = self.scales.table.pixels(node.name)
        levels = (
            self._convert("QuantizeLinear", pixels.restore(editor, node), params) if pixels else self._levels_of(source)
        )
        matrix, rank = rounded.levels, len(original.inputs[0].shape)
        groups, outputs, inputs = (
            _padding(original) if "pad channels" in self.context.capabilities.options else (0, 0, 0)
        )
        matrix = np.pad(matrix, [(0, groups), (0, outputs), (0, inputs), (0, 0)])
        scales, bias = (
            np.pad(rounded.scales, (0, groups + outputs), "edge"),
            np.pad(rounded.bias, (0, groups + outputs)),
        )
        if groups or inputs:
            levels = editor.op(node.name, "Pad", levels, (groups + inputs) * (np.arange(2 * rank) == rank + 1))
        if groups or outputs:
            node.attrs["group"] = len(matrix)
            self._padded[self.context.outputs(original)[0].name] = node.name, len(rounded.bias)
        if node.op == "MatMul":  # only Gemm has an 8-bit kernel that adds the bias
            node.op, node.attrs = "Gemm", {}
            if rank != 2:
                leading = editor.op(node.name, "Shape", levels, end=-1)
                shape = editor.op(node.name, "Concat", leading, ints(len(rounded.bias)), axis=0)
                levels = editor.op(node.name, "Reshape", levels, ints(-1, matrix.shape[2]))
                flat, output = editor.detach(node)
                flat.shape = None
                editor.op(node.name, "Reshape", flat, shape, into=output)
        bias_scales, zeros = scales * np.float32(params.scale), np.zeros(len(scales), np.int8)
        dequantize = partial(editor.op, CONVERSION, "DequantizeLinear")
        node.inputs = [
            self._convert("DequantizeLinear", levels, params),
            dequantize(weights.from_matrix(original, matrix), scales, zeros, axis=weights.output_axis(original)),
            dequantize(np.rint(bias / bias_scales).astype(np.int32), bias_scales, zeros.astype(np.int32), axis=0),
        ]

    def _hard_swish(self, node: gs.Node) -> None:
        """Level 0 of the input is -3. So its levels, capped at +3 and read at a sixth of the scale, are HardSigmoid."""
        source = node.inputs[0]
        params = self.scales.params(source.name)
        capped = self.editor.op(
            node.name, "Clip", self._levels_of(source), np.uint8(0), np.uint8(min(2 * params.zero, 255))
        )
        node.op = "Mul"
        node.inputs = [
            self._rounded(source),
            self._convert("DequantizeLinear", capped, QuantParams(params.scale / 6, 0, 0, 255)),
        ]

    def _pool_as_convolution(self, node: gs.Node, channels: int) -> None:
        """The 8-bit depthwise kernel is several times faster than the 8-bit pooling one."""
        kernel = node.attrs["kernel_shape"]
        ones = np.ones((channels, 1, *kernel), np.int8)
        node.op = "Conv"
        node.attrs = {k: v for k, v in node.attrs.items() if k not in ("ceil_mode", "count_include_pad")} | {
            "group": channels
        }
        node.inputs.append(
            self.editor.op(CONVERSION, "DequantizeLinear", ones, np.float32(1 / math.prod(kernel)), np.int8(0))
        )
