"""A depthwise convolution written as a grouped one whose other weights are zero. TensorRT has a fast FP16 kernel for
the usual depthwise layers and a very slow one for the rest, while groups of eight run on tensor cores."""

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.graph import weights
from mpsearch.graph.editor import Editor

GROUP = 8
DILATED, LARGE = "group dilated depthwise", "group large depthwise"


def option_for(node: gs.Node) -> str | None:
    if not weights.is_depthwise(node) or node.attrs["group"] % GROUP:
        return None
    if max(node.attrs.get("dilations", [1])) > 1:
        return DILATED
    return LARGE if max(node.inputs[1].shape[2:]) > 3 else None


def in_groups(editor: Editor, node: gs.Node) -> None:
    filters = weights.matrix(node)
    blocks = filters.reshape(-1, GROUP, 1, filters.shape[3]) * np.eye(GROUP, dtype=np.float32)[:, :, None]
    weights.assign(editor, node, blocks, weights.bias(node))
    node.attrs["group"] = len(blocks)
