"""Widens depthwise convolutions to a multiple of 16 channels, below which 8-bit kernels take a path 3 times slower."""

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.graph import weights
from mpsearch.graph.editor import Editor, producer

MULTIPLE = 16
# Operators that treat channels alike and turn zeros into finite numbers.
CHANNELWISE = frozenset(
    {"Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Add", "Sub", "Mul"}
    | {"GlobalAveragePool", "AveragePool", "MaxPool"}
)


def pad_depthwise(editor: Editor, node: gs.Node) -> bool:
    """Adds zero channels from the convolutions that make the tensor to those that read it."""
    channels = node.attrs.get("group", 1)
    extra = -channels % MULTIPLE
    if not weights.is_depthwise(node) or not extra or extra > channels:
        return False
    tensors: dict[str, gs.Tensor] = {}
    pending = [node.inputs[0]]
    while pending:
        tensor = pending.pop()
        if tensor.name in tensors or (isinstance(tensor, gs.Constant) and tensor.values.size == 1):
            continue
        source = producer(tensor)
        if source is None or tensor.name in editor.exposed or list(tensor.shape or ())[1:2] != [channels]:
            return False
        tensors[tensor.name] = tensor
        for neighbour in (source, *tensor.outputs):
            if neighbour.op in CHANNELWISE:
                pending += [other for other in (*neighbour.inputs, *neighbour.outputs) if other.name]
            elif weights.is_depthwise(neighbour):
                pending += [neighbour.inputs[0], neighbour.outputs[0]]
            elif weights.kind(neighbour) != "conv":
                return False
    for tensor in tensors.values():
        layer = tensor.inputs[0]
        if layer.op == "Conv":
            padding = [(0, 0)] * 4
            padding[0 if weights.is_depthwise(layer) else 1] = (0, extra)
            weights.assign(
                editor, layer, np.pad(weights.matrix(layer), padding), np.pad(weights.bias(layer), (0, extra))
            )
            layer.attrs["group"] = channels + extra if padding[0][1] else 1
        for layer in [reader for reader in tensor.outputs if weights.kind(reader) == "conv"]:
            matrix = np.pad(weights.matrix(layer), [(0, 0), (0, 0), (0, extra), (0, 0)])
            weights.assign(editor, layer, matrix, weights.bias(layer))
        tensor.shape = [tensor.shape[0], channels + extra, *tensor.shape[2:]]
    return True
