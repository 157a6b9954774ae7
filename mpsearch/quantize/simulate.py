"""INT8 rounding written as FP32 arithmetic, which any runtime can run, with or without a switch at each point."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.graph import weights
from mpsearch.graph.editor import Editor
from mpsearch.quantize.capabilities import QuantizerConfig
from mpsearch.quantize.context import QuantizationContext, QuantizationPoint
from mpsearch.quantize.identity import identity

OWNER = "rounding"
GATES = "mpsearch_gates"


def add_rounding(
    editor: Editor, context: QuantizationContext, points: Sequence[QuantizationPoint], gates: gs.Variable | None = None
) -> None:
    """With `gates`, a boolean vector, point i rounds only while gates[i] is true."""
    nodes, tensors = {node.name: node for node in editor.graph.nodes}, editor.graph.tensors()

    def switch(number: int, on: gs.Tensor | np.ndarray, off: gs.Tensor | np.ndarray) -> gs.Tensor:
        if gates is not None:
            return editor.op(OWNER, "Where", editor.op(OWNER, "Gather", gates, np.int64(number)), on, off)
        return on if isinstance(on, gs.Tensor) else editor.constant(OWNER, on)

    def rounded(number: int, tensor: gs.Tensor, name: str) -> gs.Tensor:
        params = context.scales.params(name)
        levels = editor.op(OWNER, "Round", editor.op(OWNER, "Div", tensor, np.float32(params.scale)))
        clipped = editor.op(
            OWNER, "Clip", levels, np.float32(params.low - params.zero), np.float32(params.high - params.zero)
        )
        return switch(number, editor.op(OWNER, "Mul", clipped, np.float32(params.scale)), tensor)

    for number, point in sorted(enumerate(points), key=lambda item: item[1].kind != "tensor"):
        if point.kind == "tensor":
            tensor = tensors[point.name]
            readers = [reader for reader in tensor.outputs if reader.name in nodes]
            result = rounded(number, tensor, point.name)
            result.dtype = np.float32
            editor.redirect(tensor, result, readers)
            if any(tensor is output for output in editor.graph.outputs) and tensor.inputs:
                result.name, tensor.name = tensor.name, result.name
                editor.graph.outputs = [result if output is tensor else output for output in editor.graph.outputs]
            continue
        node, original = nodes[point.name], context.network.nodes[point.name]
        pixels = context.scales.table.pixels(point.name)
        if point.kind == "weights":
            new = context.scales.weights(original, "int8", context.config(original, "int8") or QuantizerConfig())
            matrix, bias = new.values, new.bias
            if pixels:  # back to weights for the picture as it comes, which needs no rounding
                matrix, bias = matrix / pixels.stretch[:, None], bias - pixels.offset(matrix)
            if point.name in context.scales.unfolded:
                matrix = matrix + identity(matrix)
            values = switch(number, weights.from_matrix(original, matrix), original.inputs[1])
            node.inputs = [node.inputs[0], values, switch(number, bias, weights.bias(original))]
        elif not pixels:
            node.inputs[point.port] = rounded(number, node.inputs[point.port], original.inputs[point.port].name)


def gated(context: QuantizationContext, points: Sequence[QuantizationPoint]) -> Editor:
    """One graph for every INT8 plan."""
    editor = context.network.edit()
    editor.graph.inputs.append(gs.Variable(GATES, np.bool_, [len(points)]))
    add_rounding(editor, context, points, editor.graph.inputs[-1])
    return editor


def gate_vector(points: Sequence[QuantizationPoint], active: Collection[QuantizationPoint]) -> np.ndarray:
    return np.array([point in active for point in points])
