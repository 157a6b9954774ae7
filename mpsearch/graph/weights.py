"""One view of the weights of Conv, ConvTranspose, Gemm and MatMul: (groups, outputs, inputs, taps)."""

from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.graph.editor import MARK, SEARCHABLE, Editor, constant, is_float

Kind = Literal["conv", "grouped conv", "transposed conv", "matmul", "attention"]
GAINS = "gains"  # ends the name of a Mul that evens out the channels of MatMul layers' input


def kind(node: gs.Node) -> Kind | None:
    """The family of 8-bit kernels that could run this layer, if any."""
    if node.op not in SEARCHABLE or isinstance(node.inputs[0], gs.Constant) or not is_float(node.inputs[0]):
        return None
    weights, bias = constant(node, 1), constant(node, 2)
    if weights is None:
        return "attention" if node.op == "MatMul" else None
    if len(node.inputs) > 2 and node.inputs[2].name and bias is None:
        return None
    grouped = node.attrs.get("group", 1) > 1
    if node.op == "Conv":
        return "grouped conv" if grouped else "conv"
    if node.op == "ConvTranspose":
        return None if grouped else "transposed conv"
    plain = all(node.attrs.get(key, usual) == usual for key, usual in (("alpha", 1), ("beta", 1), ("transA", 0)))
    fits = weights.ndim == 2 and (bias is None or bias.shape == (weights.shape[output_axis(node)],))
    return "matmul" if plain and fits else None


def has_weights(node: gs.Node) -> bool:
    return kind(node) not in (None, "attention")


def is_depthwise(node: gs.Node) -> bool:
    return kind(node) == "grouped conv" and matrix(node).shape[1:3] == (1, 1)


def is_pointwise(node: gs.Node) -> bool:
    plain = not any(node.attrs.get("pads", ())) and all(step == 1 for step in node.attrs.get("strides", ()))
    return kind(node) == "conv" and tuple(node.inputs[1].shape[2:]) == (1, 1) and plain


def only_matmuls_read(tensor: gs.Tensor) -> bool:
    return bool(tensor.outputs) and all(kind(reader) == "matmul" for reader in tensor.outputs)


def is_gains(node: gs.Node) -> bool:
    marked = node.op == "Mul" and node.name.endswith(MARK + GAINS)
    return marked and constant(node, 1) is not None and only_matmuls_read(node.outputs[0])


def output_axis(node: gs.Node) -> int:
    return 0 if node.op == "Conv" or node.attrs.get("transB") else 1


def channel_axis(node: gs.Node) -> int:
    """Where the layer's input and output keep their channels."""
    return 1 if node.op in ("Conv", "ConvTranspose") else -1


def matrix(node: gs.Node) -> np.ndarray:
    weights = np.swapaxes(node.inputs[1].values, 0, output_axis(node))
    groups = node.attrs.get("group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def from_matrix(node: gs.Node, weights: np.ndarray) -> np.ndarray:
    stored = weights.reshape(-1, weights.shape[2], *node.inputs[1].shape[2:])
    return np.ascontiguousarray(np.swapaxes(stored, 0, output_axis(node)))


def bias(node: gs.Node) -> np.ndarray:
    values = constant(node, 2)
    return np.zeros(node.inputs[1].shape[output_axis(node)], np.float32) if values is None else values


def assign(editor: Editor, node: gs.Node, weights: np.ndarray, offsets: np.ndarray) -> None:
    """Gives the layer constants of its own, since the old ones may be shared."""
    values = [from_matrix(node, weights), *([offsets] if offsets.any() else [])]
    node.inputs = [node.inputs[0], *(editor.constant(node.name, value.astype(np.float32)) for value in values)]
    if len(values) == 1:
        node.attrs.pop("bias_layer", None)
