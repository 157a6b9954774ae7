"""A 1x1 convolution and an upsampling commute, so the convolution can run on the small image."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.graph import weights
from mpsearch.graph.editor import Editor, constant, ints
from mpsearch.graph.network import Network

MIN_SAVING = 0.03  # of all multiplications


def conv_before_resize(editor: Editor, node: gs.Node, network: Network, *, to_copy_less: bool) -> bool:
    """After a Concat it becomes a sum of convolutions, one for each part. That has to save many multiplications or,
    with `to_copy_less`, to add fewer channels at the full size than are no longer enlarged and copied."""
    if not weights.is_pointwise(node):
        return False
    concat = editor.private_producer(node.inputs[0], "Concat")
    parts = list(concat.inputs) if concat and concat.attrs["axis"] in (1, -3) else [node.inputs[0]]
    if any(part.name not in network.shapes for part in parts):
        return False
    resizes = [_upsampling(editor, part, network) for part in parts]
    matrix, offsets = weights.matrix(node), weights.bias(node)
    saved = len(offsets) * sum(network.size(r.outputs[0].name) - network.size(r.inputs[0].name) for r in resizes if r)
    enlarged = sum(network.shapes[resize.outputs[0].name][1] for resize in resizes if resize)
    narrows = (len(parts) == 1 or to_copy_less) and len(offsets) * max(len(parts) - 1, 1) <= enlarged
    if not saved or not (narrows or saved >= MIN_SAVING * network.multiplications):
        return False
    columns = np.split(matrix, np.cumsum([network.shapes[part.name][1] for part in parts])[:-1], axis=2)
    terms = []
    for index, (part, resize, block) in enumerate(zip(parts, resizes, columns, strict=True)):
        is_last = index == len(parts) - 1
        term = editor.op(node.name, "Conv", resize.inputs[0] if resize else part, node.inputs[1])
        weights.assign(editor, term.inputs[0], block, offsets * is_last)
        if is_last:
            term.inputs[0].name = node.name
        if resize:
            resize.inputs[0] = term
            if len(resize.inputs) > 3 and resize.inputs[3].name:  # its sizes include the number of channels
                where, sizes = (np.arange(4) == 1, ints(len(offsets))), constant(resize, 3)
                if sizes is None:
                    resize.inputs[3] = editor.op(resize.name, "Where", *where, resize.inputs[3])
                else:
                    resize.inputs[3] = editor.constant(resize.name, np.where(*where, sizes))
            term, _ = editor.detach(resize)
        terms.append(term)
    total = terms[0]
    for term in terms[1:]:
        total = editor.op(node.name, "Add", total, term)
    total.inputs[0].outputs[0] = editor.remove(node)
    return True


def _upsampling(editor: Editor, tensor: gs.Tensor, network: Network) -> gs.Node | None:
    node = editor.private_producer(tensor, "Resize")
    if node is None or "axes" in node.attrs or node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    before, after = network.shapes.get(node.inputs[0].name, ()), network.shapes[tensor.name]
    return node if before[:2] == after[:2] and math.prod(before) < math.prod(after) else None
