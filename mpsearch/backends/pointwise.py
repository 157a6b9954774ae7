"""Float operators written as equal ones that a runtime runs faster. Each is an option that the search times."""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.graph.editor import Editor, constant, ints, is_float

MAX_PLANES = 32


def _prelu_by_max(editor: Editor, node: gs.Node, original: gs.Node) -> None:
    """PRelu's kernel branches on every value."""
    slope = constant(node, 1)
    if slope is None:
        return
    name, x = node.name, node.inputs[0]
    scaled = editor.op(name, "Mul", x, slope)
    if (slope <= 1).all():
        editor.op(name, "Max", x, scaled, into=editor.remove(node))
    else:
        rest = editor.op(name, "Mul", editor.op(name, "Relu", x), 1 - slope)
        editor.op(name, "Add", scaled, rest, into=editor.remove(node))


def _softmax_by_planes(editor: Editor, node: gs.Node, original: gs.Node) -> None:
    """Over the channels of an image, Softmax's kernel transposes twice and then works on rows of a few values."""
    rank = len(original.inputs[0].shape or ())
    if rank != 4 or node.attrs.get("axis", -1) % rank != 1:
        return
    name, x = node.name, node.inputs[0]
    powers = editor.op(name, "Exp", editor.op(name, "Sub", x, editor.op(name, "ReduceMax", x, ints(1))))
    editor.op(name, "Div", powers, editor.op(name, "ReduceSum", powers, ints(1)), into=editor.remove(node))


def _argmax_by_planes(editor: Editor, node: gs.Node, original: gs.Node) -> None:
    """TensorRT fuses comparisons with the Resize before them, so the full-size scores are never written."""
    name, x, axis, shape = node.name, node.inputs[0], node.attrs.get("axis", 0), original.inputs[0].shape
    if not (is_float(original.inputs[0]) and shape and 2 <= (shape[axis] or 0) <= MAX_PLANES):
        return
    best, *planes = (editor.op(name, "Slice", x, ints(n), ints(n + 1), ints(axis)) for n in range(shape[axis]))
    beats, labels = "GreaterOrEqual" if node.attrs.get("select_last_index") else "Greater", np.int32(0)
    for number, plane in enumerate(planes, 1):
        labels = editor.op(name, "Where", editor.op(name, beats, plane, best), np.int32(number), labels)
        best = editor.op(name, "Max", best, plane)
    if not node.attrs.get("keepdims", 1):
        labels = editor.op(name, "Squeeze", labels, ints(axis))
    editor.op(name, "Cast", labels, into=editor.remove(node), to=onnx.TensorProto.INT64)


def _global_pool_as_window(editor: Editor, node: gs.Node, original: gs.Node) -> None:
    """TensorRT transposes the feature map for a global mean, but pools a window where it lies."""
    window = list(original.inputs[0].shape or ())[2:]
    if len(window) == 2 and None not in window:
        node.op, node.attrs = "AveragePool", {"kernel_shape": window}


def _unfused_layer_norm(editor: Editor, node: gs.Node, original: gs.Node) -> None:
    """An Add would fuse into SkipLayerNormalization, which is slower than the two apart."""
    if original.outputs[0].dtype == np.float32 and any(
        n.op == "LayerNormalization" for n in original.outputs[0].outputs
    ):
        node.op = "Sum"


# By operator: the option's name, and what it does.
REPLACEMENTS: dict[str, tuple[str, Callable[[Editor, gs.Node, gs.Node], None]]] = {
    "PRelu": ("prelu by max", _prelu_by_max),
    "Softmax": ("softmax by planes", _softmax_by_planes),
    "ArgMax": ("argmax by planes", _argmax_by_planes),
    "GlobalAveragePool": ("global pool as window", _global_pool_as_window),
    "Add": ("unfused layer norm", _unfused_layer_norm),
}
