"""Changes at a model's edges: outputs that are dropped, and bytes that are rearranged before they are cast."""

import json
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.config.experiment import OutputKind
from mpsearch.errors import InputError, suggest
from mpsearch.graph.editor import Editor, export, name_layers

# A prepared model stands in for its source when a plan is built elsewhere, and must then know what it has lost.
DROPPED = "Dropped outputs: "
# Operators that only move the values of their first input, or of all.
MOVING = frozenset(
    {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Slice", "Gather", "Split", "Concat"}
    | {"Expand", "Tile", "SpaceToDepth", "DepthToSpace"}
)


def drop_outputs(model: onnx.ModelProto, kinds: Mapping[str, OutputKind]) -> onnx.ModelProto:
    """The model without the outputs to drop, and without the layers and inputs that only they need."""
    names, note = [value.name for value in model.graph.output], model.graph.doc_string
    for name, kind in kinds.items():
        gone = kind == "drop" and note.startswith(DROPPED) and json.dumps(name) in note
        if name not in names and not gone:
            raise InputError(f"outputs names '{name}', which is not an output of the model. {suggest(name, names)}")
    if all(kinds.get(name) in ("keep", "drop") for name in names):
        raise InputError("outputs keeps or drops every output, which leaves nothing to hold to the budget.")
    dropped = [name for name in names if kinds.get(name) == "drop"]
    if not dropped:
        return model
    named = onnx.ModelProto()
    named.CopyFrom(model)
    name_layers(named.graph)  # first, so that a layer's number does not depend on what is dropped
    graph = gs.import_onnx(named)
    graph.outputs = [tensor for tensor in graph.outputs if tensor.name not in dropped]
    graph.doc_string = DROPPED + json.dumps(dropped)
    return gs.export_onnx(graph.cleanup(remove_unused_graph_inputs=True, recurse_subgraphs=False), do_type_check=False)


def cast_bytes_first(model: onnx.ModelProto) -> onnx.ModelProto:
    """TensorRT lets nothing but a Cast read a uint8 input, so a Cast that follows rearranging moves before it."""
    if all(value.type.tensor_type.elem_type != onnx.TensorProto.UINT8 for value in model.graph.input):
        return model
    editor = Editor(gs.import_onnx(model))
    for port in editor.graph.inputs:
        if port.dtype != np.uint8 or not (found := _moved_bytes(editor, port)):
            continue
        tensors, casts = found
        readers = list(port.outputs)
        wide = editor.op(port.name, "Cast", port, to=onnx.TensorProto.FLOAT)
        editor.redirect(port, wide, readers)
        for tensor in tensors:
            tensor.dtype = None
        if idle := next((cast for cast in casts if cast.attrs["to"] == onnx.TensorProto.FLOAT), None):
            wide.inputs[0].name = idle.name  # users may have pinned it
        for cast in casts:
            if cast.attrs["to"] == onnx.TensorProto.FLOAT and cast.outputs[0].name not in editor.exposed:
                source = cast.inputs[0]
                output = editor.remove(cast)
                editor.redirect(output, source)
                source.name = output.name
    return export(editor.tidy())


def _only_moves(node: gs.Node) -> bool:
    if node.op == "Resize":
        return node.attrs.get("mode", "nearest") == "nearest"
    return node.op in MOVING or (node.op == "Pad" and len(node.inputs) == 2)  # a third has the bytes' type


def _moved_bytes(editor: Editor, port: gs.Variable) -> tuple[list[gs.Variable], list[gs.Node]] | None:
    """The rearranged copies of this input and the casts that end them, unless anything else reads one."""
    tensors, casts, names = [], [], {port.name}
    for node in editor.graph.nodes:
        if node.op in ("Shape", "Size") or not any(tensor.name in names for tensor in node.inputs):
            continue
        moved = node.inputs if node.op == "Concat" else node.inputs[:1]
        if node.op == "Cast":
            casts.append(node)
        elif _only_moves(node) and all(tensor.name in names for tensor in moved):
            tensors += node.outputs
            names.update(tensor.name for tensor in node.outputs)
        else:
            return None
    return (tensors, casts) if tensors and not names & editor.exposed else None
