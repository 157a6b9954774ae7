"""Finds the tensors whose size depends on what the picture shows, such as those after non-maximum suppression."""

import onnx_graphsurgeon as gs

from mpsearch.graph.editor import captured

EVERY = slice(None)
# The inputs of an operator whose values decide its output's shape.
SIZING = {
    **dict.fromkeys(("NonZero", "NonMaxSuppression", "Unique", "Range", "ConstantOfShape", "Loop", "If"), EVERY),
    **dict.fromkeys(("Compress", "TopK", "Reshape", "Expand", "Tile", "Pad", "Split", "OneHot"), slice(1, 2)),
    "Slice": slice(1, None),
    "Resize": slice(2, None),
}


def varying_tensors(graph: gs.Graph) -> frozenset[str]:
    """These may vary. Whether a dimension of one does is for shape inference to say."""
    from_values = {tensor.name for tensor in graph.inputs}
    varying: set[str] = set()
    for node in graph.nodes:
        read = {tensor.name for tensor in (*node.inputs, *captured(node))}
        made = {tensor.name for tensor in node.outputs if tensor.name}
        sizing = {tensor.name for tensor in node.inputs[SIZING[node.op]]} if node.op in SIZING else set()
        if read & varying or sizing & from_values:
            varying |= made
        if read & (varying if node.op in ("Shape", "Size") else from_values):
            from_values |= made
    return frozenset(varying)
