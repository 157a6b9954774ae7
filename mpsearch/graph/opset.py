"""Writes a model for a parser that knows only an earlier opset, or lacks an operator."""

from collections.abc import Callable, Collection

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.errors import BuildError
from mpsearch.graph.editor import Editor, constant, ints


def _layer_norm(editor: Editor, node: gs.Node, rank: int) -> gs.Variable:
    name, (x, gain, *bias), first = node.name, node.inputs, node.attrs.get("axis", -1)
    axes = ints(*range(first if first < 0 else first - rank, 0))
    centred = editor.op(name, "Sub", x, editor.op(name, "ReduceMean", x, axes))
    variance = editor.op(name, "ReduceMean", editor.op(name, "Pow", centred, np.float32(2)), axes)
    deviation = editor.op(name, "Sqrt", editor.op(name, "Add", variance, np.float32(node.attrs.get("epsilon", 1e-5))))
    scaled = editor.op(name, "Mul", editor.op(name, "Div", centred, deviation), gain)
    return editor.op(name, "Add", scaled, bias[0]) if bias and bias[0].name else scaled


def _hard_swish(editor: Editor, node: gs.Node, rank: int) -> gs.Variable:
    x = node.inputs[0]
    return editor.op(node.name, "Mul", x, editor.op(node.name, "HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _mish(editor: Editor, node: gs.Node, rank: int) -> gs.Variable:
    name, x = node.name, node.inputs[0]
    return editor.op(name, "Mul", x, editor.op(name, "Tanh", editor.op(name, "Softplus", x)))


def _gelu(editor: Editor, node: gs.Node, rank: int) -> gs.Variable:
    name, x = node.name, node.inputs[0]
    if node.attrs.get("approximate") == "tanh":
        cubic = editor.op(name, "Mul", editor.op(name, "Pow", x, np.float32(3)), np.float32(0.044715))
        inner = editor.op(name, "Mul", editor.op(name, "Add", x, cubic), np.float32((2 / np.pi) ** 0.5))
        curve = editor.op(name, "Tanh", inner)
    else:
        curve = editor.op(name, "Erf", editor.op(name, "Mul", x, np.float32(0.5**0.5)))
    return editor.op(
        name, "Mul", editor.op(name, "Mul", x, np.float32(0.5)), editor.op(name, "Add", curve, np.float32(1))
    )


WRITTEN_OUT: dict[str, Callable[[Editor, gs.Node, int], gs.Variable]] = {
    "LayerNormalization": _layer_norm,
    "HardSwish": _hard_swish,
    "Mish": _mish,
    "Gelu": _gelu,
}


def lower(editor: Editor, opset: int | None, missing: Collection[str]) -> None:
    """For an FP32 graph. `opset` is 13 or later, or None to keep the graph's own."""
    graph = editor.graph
    for node in list(graph.nodes):
        if node.op in WRITTEN_OUT and (node.op in missing or not onnx.defs.has(node.op, opset or graph.opset)):
            result = WRITTEN_OUT[node.op](editor, node, len(node.outputs[0].shape or ()))
            result.inputs[0].outputs[0] = editor.remove(node)
    if opset and opset < graph.opset:
        _lower_nodes(editor, editor.tidy(), graph.opset, opset)
        graph.opset = opset
        graph.import_domains = [
            onnx.helper.make_opsetid(entry.domain, entry.version if entry.domain else opset)
            for entry in graph.import_domains or [onnx.helper.make_opsetid("", opset)]
        ]


def _lower_nodes(editor: Editor, graph: gs.Graph, old: int, new: int) -> None:
    for node in (node for node in graph.nodes if not node.domain):
        for body in node.attrs.values():
            if isinstance(body, gs.Graph):
                _lower_nodes(editor, body, old, new)
        if not onnx.defs.has(node.op, new):
            raise _refusal(node, "it", new)
        given, wanted = onnx.defs.get_schema(node.op, old), onnx.defs.get_schema(node.op, new)
        if "axes" in wanted.attributes and "axes" not in given.attributes and constant(node, 1) is not None:
            node.attrs["axes"] = node.inputs.pop().values.tolist()
        if node.op == "Split" and node.attrs.pop("num_outputs", None):
            length, count = node.inputs[0].shape and node.inputs[0].shape[node.attrs.get("axis", 0)], len(node.outputs)
            if length and length % count:
                sizes = np.diff(np.minimum(np.arange(count + 1) * -(-length // count), length))
                node.inputs = [node.inputs[0], editor.constant(node.name, sizes.astype(np.int64))]
        if node.op == "GridSample" and "mode" in node.attrs:
            node.attrs["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(node.attrs["mode"], node.attrs["mode"])
        for key in [key for key in node.attrs if key in given.attributes and key not in wanted.attributes]:
            value, default = node.attrs.pop(key), given.attributes[key].default_value
            usual = onnx.helper.get_attribute_value(default) if default.type else None
            harmless = key == "saturate" or (key == "dilations" and set(value) == {1})
            if not harmless and value != (usual.decode() if isinstance(usual, bytes) else usual):
                raise _refusal(node, f"its `{key}`", new)
        for port, tensor in list(zip(given.inputs, node.inputs, strict=False))[wanted.max_input :]:
            if tensor.name:
                raise _refusal(node, f"its `{port.name}` input", new)
            node.inputs.pop()


def _refusal(node: gs.Node, what: str, opset: int) -> BuildError:
    return BuildError(
        f"Layer '{node.name}' is a {node.op}, and this runtime reads opset {opset}, which lacks {what}. "
        f"Export the model with opset {opset}, or use a later runtime."
    )
