"""INT8 rounding written as FP32 arithmetic, which any runtime can run, with or without a switch at each site."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.data.metrics import MeanIoU
from mpsearch.data.outputs import MaskOutput
from mpsearch.errors import BuildError
from mpsearch.model import weights
from mpsearch.model.graph import Editor, export, ints
from mpsearch.model.inputs import batch_size
from mpsearch.quantize.gates import GATES, confusion_name, truth_name
from mpsearch.quantize.placement import Layout, Site
from mpsearch.quantize.rules import Form

OWNER = "rounding"


def add_rounding(editor: Editor, layout: Layout, sites: Sequence[Site], gates: gs.Variable | None = None) -> None:
    """With `gates`, a boolean vector, site i rounds only while gates[i] is true."""
    nodes, tensors = {node.name: node for node in editor.graph.nodes}, editor.graph.tensors()

    def switch(number: int, on: gs.Tensor | np.ndarray, off: gs.Tensor | np.ndarray) -> gs.Tensor:
        if gates is not None:
            return editor.op(OWNER, "Where", editor.op(OWNER, "Gather", gates, np.int64(number)), on, off)
        return on if isinstance(on, gs.Tensor) else editor.constant(OWNER, on)

    def rounded(number: int, tensor: gs.Tensor, name: str) -> gs.Tensor:
        grid = layout.scales.grid(name)
        levels = editor.op(OWNER, "Round", editor.op(OWNER, "Div", tensor, np.float32(grid.scale)))
        clipped = editor.op(OWNER, "Clip", levels, np.float32(grid.low - grid.zero), np.float32(grid.high - grid.zero))
        return switch(number, editor.op(OWNER, "Mul", clipped, np.float32(grid.scale)), tensor)

    for number, site in sorted(enumerate(sites), key=lambda item: item[1].kind != "tensor"):
        if site.kind == "tensor":
            tensor = tensors[site.name]
            readers = [reader for reader in tensor.outputs if reader.name in nodes]
            result = rounded(number, tensor, site.name)
            result.dtype = np.float32
            editor.redirect(tensor, result, readers)
            if any(tensor is output for output in editor.graph.outputs) and tensor.inputs:
                result.name, tensor.name = tensor.name, result.name
                editor.graph.outputs = [result if output is tensor else output for output in editor.graph.outputs]
            continue
        node, original = nodes[site.name], layout.network.nodes[site.name]
        pixels = layout.scales.table.pixels(site.name)
        if site.kind == "weights":
            new = layout.scales.weights(original, "int8", layout.form(original, "int8") or Form())
            matrix, bias = new.values, new.bias
            if pixels:  # back to weights for the picture as it comes, which needs no rounding
                matrix, bias = matrix / pixels.stretch[:, None], bias - pixels.offset(matrix)
            values = switch(number, weights.from_matrix(original, matrix), original.inputs[1])
            node.inputs = [node.inputs[0], values, switch(number, bias, weights.bias(original))]
        elif not pixels:
            node.inputs[site.port] = rounded(number, node.inputs[site.port], original.inputs[site.port].name)


def gated(layout: Layout, sites: Sequence[Site], metric: MeanIoU | None = None) -> onnx.ModelProto:
    """One graph for every INT8 plan. With a metric it also takes true labels and gives each image's confusion
    matrices in place of its outputs, so that neither scores nor masks leave the device."""
    editor = layout.network.edit()
    graph = editor.graph
    graph.inputs.append(gs.Variable(GATES, np.bool_, [len(sites)]))
    add_rounding(editor, layout, sites, graph.inputs[-1])
    if metric is not None:
        if any(output.multilabel for output in metric.outputs):
            raise BuildError("the gated graph scores only outputs with one class a pixel")
        batch, tensors = batch_size(layout.network.inputs), {tensor.name: tensor for tensor in graph.outputs}
        predicted = [_one_hot(editor, output, tensors[output.name], batch) for output in metric.outputs]
        graph.outputs = []
        for number, row in metric.comparisons:
            output = metric.outputs[number]
            truth = gs.Variable(truth_name(number, row), np.int32, [batch, output.height, 1, output.width])
            matches = editor.op("score", "Equal", truth, np.arange(output.classes, dtype=np.int32)[:, None])
            # A product for each row of the image: many small ones fill a GPU better than one long one.
            rows = editor.op(
                "score", "MatMul", editor.op("score", "Cast", matches, to=onnx.TensorProto.FLOAT), predicted[number]
            )
            confusion = gs.Variable(confusion_name(number, row), np.float32, [batch, output.classes, output.classes])
            graph.inputs.append(truth)
            graph.outputs.append(editor.op("score", "ReduceSum", rows, ints(1), into=confusion, keepdims=0))
    return export(editor.tidy())


def gate_vector(sites: Sequence[Site], active: Collection[Site]) -> np.ndarray:
    return np.array([site in active for site in sites])


def _one_hot(editor: Editor, output: MaskOutput, tensor: gs.Tensor, batch: int) -> gs.Variable:
    """The predicted class as (batch, height, width, classes)."""
    if output.channels > 1:
        first = -4 if output.depth > 1 else -3
        tensor = editor.op("score", "ArgMax", tensor, axis=-1 if output.channels_last else first, keepdims=0)
    elif output.threshold is not None:
        wide = editor.op("score", "Cast", tensor, to=onnx.TensorProto.FLOAT)
        tensor = editor.op("score", "Greater", wide, np.float32(output.threshold))
    labels = editor.op("score", "Cast", tensor, to=onnx.TensorProto.INT32)
    column = editor.op("score", "Reshape", labels, ints(batch, output.height, output.width, 1))
    matches = editor.op("score", "Equal", column, np.arange(output.classes, dtype=np.int32))
    return editor.op("score", "Cast", matches, to=onnx.TensorProto.FLOAT)
