"""Reading and editing onnx-graphsurgeon graphs.

Inside mpsearch a MatMul carries its bias as a third input, as Conv and Gemm do. `export` splits it off again.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

SEARCHABLE = ("Conv", "ConvTranspose", "Gemm", "MatMul")
MARK = "~"  # what is added on behalf of a layer is named LAYER~something
LARGE = 4096  # values in a constant
TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def constant(node: gs.Node, index: int) -> np.ndarray | None:
    tensor = node.inputs[index] if index < len(node.inputs) else None
    return tensor.values if isinstance(tensor, gs.Constant) else None


def scalar(node: gs.Node, index: int) -> float | None:
    values = constant(node, index)
    return float(values.item()) if values is not None and values.size == 1 else None


def is_float(tensor: gs.Tensor) -> bool:
    return isinstance(tensor.dtype, np.dtype | type) and tensor.dtype == np.float32


def activations(node: gs.Node) -> list[gs.Variable]:
    """The float inputs that are computed, leaving out those that only steer a Resize."""
    inputs = node.inputs[:1] if node.op == "Resize" else node.inputs
    return [tensor for tensor in inputs if isinstance(tensor, gs.Variable) and is_float(tensor)]


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def captured(node: gs.Node) -> list[gs.Tensor]:
    """What a control-flow node's bodies read from the graph around them."""
    bodies = [body for body in node.attrs.values() if isinstance(body, gs.Graph)]
    found = []
    for body in bodies:
        own = {tensor.name for inner in body.nodes for tensor in inner.outputs} | {t.name for t in body.inputs}
        read = [tensor for inner in body.nodes for tensor in (*inner.inputs, *captured(inner))] + list(body.outputs)
        found += [tensor for tensor in read if tensor.name and tensor.name not in own]
    return found


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def name_layers(graph: onnx.GraphProto) -> None:
    """The first holder of a name keeps it. Others are numbered within their type, in file order."""
    taken = {node.name for node in graph.node}
    seen, counts = {""}, Counter[str]()
    for node in graph.node:
        if node.name in seen:
            stem = node.name or node.op_type
            while node.name in taken:
                node.name = f"{stem}_{counts[stem]}"
                counts[stem] += 1
            taken.add(node.name)
        seen.add(node.name)


class Editor:
    """Adds nodes to a graph under names of their own, and answers the questions that make an edit safe."""

    def __init__(self, graph: gs.Graph, keep: Collection[str] = ()) -> None:
        self.graph = graph
        self.keep = keep  # layers that the user named, which must stay as they are
        self.exposed = {t.name for t in graph.outputs} | {t.name for node in graph.nodes for t in captured(node)}
        self._taken = dict.fromkeys([*graph.tensors(), *(node.name for node in graph.nodes)], 0)

    def name(self, owner: str, what: str) -> str:
        name = stem = f"{owner}{MARK}{what}"
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}{self._taken[stem]}"
        self._taken[name] = 0
        return name

    def constant(self, owner: str, values: np.ndarray | np.generic) -> gs.Constant:
        return gs.Constant(self.name(owner, "constant"), np.asarray(values))

    def op(
        self,
        owner: str,
        op: str,
        *inputs: gs.Tensor | np.ndarray | np.generic | None,
        into: gs.Variable | None = None,
        **attrs: Any,
    ) -> gs.Variable:
        tensors = [
            gs.Variable.empty() if item is None else item if isinstance(item, gs.Tensor) else self.constant(owner, item)
            for item in inputs
        ]
        output = gs.Variable(self.name(owner, "output")) if into is None else into
        self.graph.nodes.append(gs.Node(op, self.name(owner, op), attrs, tensors, [output]))
        return output

    def detach(self, node: gs.Node, index: int = 0) -> tuple[gs.Variable, gs.Variable]:
        """Gives the node a new output. Returns that and the old one, which now needs a producer."""
        old = node.outputs[index]
        node.outputs[index] = gs.Variable(self.name(node.name, "output"), old.dtype, old.shape)
        return node.outputs[index], old

    def remove(self, node: gs.Node) -> gs.Variable:
        """Unhooks the node and returns its output, which now needs a producer."""
        output = node.outputs[0]
        node.inputs.clear()
        node.outputs.clear()
        return output

    def redirect(self, old: gs.Tensor, new: gs.Tensor, readers: Sequence[gs.Node] | None = None) -> None:
        """What read `old` reads `new`."""
        for reader in list(old.outputs if readers is None else readers):
            reader.inputs = [new if tensor is old else tensor for tensor in reader.inputs]

    def only_reader(self, tensor: gs.Tensor, *ops: str) -> gs.Node | None:
        """The one node that reads the tensor, if it is of one of these types and free to be changed."""
        if len(tensor.outputs) != 1 or tensor.name in self.exposed:
            return None
        node = tensor.outputs[0]
        return node if node.op in ops and node.name not in self.keep else None

    def private_producer(self, tensor: gs.Tensor, *ops: str) -> gs.Node | None:
        """The node that makes the tensor, if it is of one of these types, free to be changed, and has one reader."""
        node = producer(tensor)
        if node is None or node.op not in ops or node.name in self.keep:
            return None
        return node if len(tensor.outputs) == 1 and tensor.name not in self.exposed else None

    def tidy(self) -> gs.Graph:
        return self.graph.cleanup(recurse_subgraphs=False).toposort(recurse_subgraphs=False, mode="nodes")


def attach_biases(graph: gs.Graph) -> None:
    editor = Editor(graph)
    for node in graph.nodes:
        weights = constant(node, 1) if node.op == "MatMul" else None
        add = editor.only_reader(node.outputs[0], "Add") if weights is not None and weights.ndim == 2 else None
        bias = next((tensor for tensor in add.inputs if isinstance(tensor, gs.Constant)), None) if add else None
        if add and weights is not None and bias is not None and tuple(bias.shape) == weights.shape[1:]:
            node.attrs["bias_layer"] = add.name
            node.inputs.append(bias)
            node.outputs[0] = editor.remove(add)
    editor.tidy()


def _large_weights(graph: gs.Graph) -> list[gs.Constant]:
    exposed = Editor(graph).exposed
    floats = (tensor for tensor in graph.tensors().values() if isinstance(tensor, gs.Constant) and is_float(tensor))
    return [tensor for tensor in floats if math.prod(tensor.shape) >= LARGE and tensor.name not in exposed]


def _to_proto(graph: gs.Graph) -> onnx.ModelProto:
    """Large weights go in last, since each level of the message that is built around them copies them."""
    graph, large = graph.copy(), {}
    for tensor in _large_weights(graph):
        large[tensor.name], tensor.values = tensor.values, np.zeros(0, np.float32)
    model: onnx.ModelProto = gs.export_onnx(graph, do_type_check=False)
    for stored in model.graph.initializer:
        if stored.name in large:
            stored.dims[:], stored.raw_data = large[stored.name].shape, large[stored.name].tobytes()
    return model


def export(graph: gs.Graph, *, outputs: Sequence[gs.Variable] | None = None) -> onnx.ModelProto:
    if outputs is not None:
        graph.outputs = list(outputs)
        graph.cleanup(recurse_subgraphs=False)
    model = _to_proto(graph)
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type == "MatMul" and len(node.input) == 3:
            name = node.attribute.pop().s.decode() if node.attribute else f"{node.name}{MARK}bias"
            result, node.output[0] = node.output[0], f"{node.name}{MARK}product"
            nodes.append(onnx.helper.make_node("Add", [node.output[0], node.input.pop()], [result], name))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.graph.ClearField("value_info")
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return model


def export_light(graph: gs.Graph) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model with its large constants as inputs, and their values. Protobuf would copy each several times over."""
    editor, weights = Editor(graph.copy()), {}
    for tensor in _large_weights(editor.graph):
        weights[tensor.name] = tensor.values
        editor.graph.inputs.append(gs.Variable(tensor.name, tensor.dtype, list(tensor.shape)))
        editor.redirect(tensor, editor.graph.inputs[-1])
    return export(editor.graph), weights
