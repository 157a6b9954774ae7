"""Transformers turn images into rows of tokens and back. Each turn is a copy, and these rules spare some."""

import onnx_graphsurgeon as gs

from mpsearch.graph import weights
from mpsearch.graph.editor import TO_NCHW, TO_NHWC, Editor, ints

# The operators of a turn, the last first, each with its permutation.
Turn = tuple[tuple[str, list[int] | None], ...]
SWAP = [0, 2, 1]
TO_TOKENS: tuple[Turn, ...] = ((("Reshape", None), ("Transpose", TO_NHWC)),)
TO_IMAGE: tuple[Turn, ...] = ((("Transpose", TO_NCHW), ("Reshape", None)), (("Reshape", None), ("Transpose", SWAP)))


def tokens_last(editor: Editor, node: gs.Node) -> bool:
    """Transformers flatten an image and then transpose it. The other way round, the transpose cancels with the one
    that a channels-last convolution needs."""
    if node.op != "Transpose" or list(node.attrs.get("perm", ())) != SWAP:
        return False
    reshape = editor.private_producer(node.inputs[0], "Reshape")
    image, flat = (reshape.inputs[0].shape, node.inputs[0].shape) if reshape else (None, None)
    if not reshape or not image or not flat or len(image) != 4 or image[:2] != flat[:2] or image[1] is None:
        return False
    last = editor.op(node.name, "Transpose", reshape.inputs[0], perm=TO_NHWC)
    editor.op(node.name, "Reshape", last, ints(0, -1, image[1]), into=editor.remove(node))
    return True


def _before_turn(editor: Editor, last: gs.Node | None, turns: tuple[Turn, ...]) -> gs.Tensor | None:
    """The tensor that goes into one of these turns, if this node ends one."""
    first = editor.private_producer(last.inputs[0], "Reshape", "Transpose") if last and last.inputs else None
    if last is None or first is None or tuple((node.op, node.attrs.get("perm")) for node in (last, first)) not in turns:
        return None
    tokens, image = sorted((list(first.inputs[0].shape or ()), list(last.outputs[0].shape or ())), key=len)
    return first.inputs[0] if (len(tokens), len(image)) == (3, 4) and tokens[::2] == image[:2] else None


def _between_turns(
    editor: Editor, last: gs.Node, op: str, there: tuple[Turn, ...], back: tuple[Turn, ...]
) -> tuple[gs.Node, gs.Tensor] | None:
    """A layer for whose sake alone a tensor is turned there and back, and that tensor."""
    result = _before_turn(editor, last, back)
    layer = editor.private_producer(result, op) if result is not None else None
    if layer is None or weights.kind(layer) not in ("conv", "matmul"):
        return None
    source = _before_turn(editor, editor.private_producer(layer.inputs[0], "Reshape", "Transpose"), there)
    return None if source is None else (layer, source)


def linear_as_conv(editor: Editor, node: gs.Node) -> bool:
    """A MatMul on a flattened image is a 1x1 convolution."""
    if not (found := _between_turns(editor, node, "MatMul", TO_TOKENS, TO_IMAGE)):
        return False
    layer, image = found
    if image.shape[2:] != node.outputs[0].shape[2:]:
        return False
    matrix = weights.matrix(layer)
    conv = editor.op(layer.name, "Conv", image, matrix[0, ..., None], into=editor.remove(node)).inputs[0]
    weights.assign(editor, conv, matrix, weights.bias(layer))
    return True


def patches_as_matmul(editor: Editor, node: gs.Node) -> bool:
    """A convolution whose windows tile the image is a MatMul on each window's tokens. TensorRT 8.5 was seen to
    fuse only those blocks of attention that have no such convolution, which may be the cause."""
    if not (found := _between_turns(editor, node, "Conv", TO_IMAGE, TO_TOKENS)):
        return False
    layer, tokens = found
    (height, width), (rows, columns) = layer.inputs[0].shape[2:], layer.inputs[1].shape[2:]
    dense = not any(layer.attrs.get("pads", ())) and max(layer.attrs.get("dilations", [1])) == 1
    tiles = height and width and not (height % rows or width % columns)
    if not (dense and tiles) or list(layer.attrs.get("strides", (1, 1))) != [rows, columns]:
        return False
    name, matrix = layer.name, weights.matrix(layer).swapaxes(2, 3).reshape(1, len(weights.bias(layer)), -1, 1)
    strips = editor.op(name, "Reshape", tokens, ints(0, height // rows, rows, width // columns, -1))
    windows = editor.op(name, "Transpose", strips, perm=[0, 1, 3, 2, 4])
    flat = editor.op(name, "Reshape", windows, ints(0, -1, matrix.shape[2]))
    product = editor.op(name, "MatMul", flat, matrix[0, ..., 0].T, into=editor.remove(node)).inputs[0]
    weights.assign(editor, product, matrix, weights.bias(layer))
    return True
