"""Resize written as the linear map that it is, since runtimes multiply and gather faster than they interpolate."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.graph.editor import TO_NCHW, TO_NHWC, Editor, constant, ints
from mpsearch.graph.prepare import OPSET
from mpsearch.graph.session import session

MAX_DENSE_WIDTH = 128  # wider rows cost more to multiply than to interpolate
MAX_SIZE = 4096


def is_upsampling(node: gs.Node) -> bool:
    """A Resize that enlarges a fixed height and width and nothing else."""
    if (
        node.op != "Resize"
        or "axes" in node.attrs
        or node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        return False
    before, after = list(node.inputs[0].shape or ()), list(node.outputs[0].shape or ())
    if len(before) != 4 or before[:2] != after[:2] or None in before[1:] + after[1:]:
        return False
    return all(1 < small < large <= MAX_SIZE for small, large in zip(before[2:], after[2:], strict=True))


def _along(node: gs.Node, axis: int, shape: tuple[int, ...]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The scales or the sizes with which this Resize acts on one axis of a tensor of this shape."""
    scales, mask = constant(node, 2), np.arange(4) == axis
    if scales is not None and scales.size:
        return np.where(mask, scales, 1).astype(np.float32), None
    return None, np.where(mask, node.outputs[0].shape[axis], shape).astype(np.int64)


def _matrix(node: gs.Node, axis: int) -> np.ndarray:
    """(new size, old size), found by resizing an identity matrix, which is right for every mode."""
    size = node.inputs[0].shape[axis]
    identity = np.eye(size, dtype=np.float32)[None, None]
    editor = Editor(gs.Graph(inputs=[gs.Variable("x", np.float32, identity.shape)], opset=OPSET))
    result = editor.op(
        "probe", "Resize", editor.graph.inputs[0], None, *_along(node, axis, identity.shape), **node.attrs
    )
    editor.graph.outputs = [result]
    model: onnx.ModelProto = gs.export_onnx(editor.graph, do_type_check=False, ir_version=9)
    resized = session(model).run(None, {"x": identity})[0][0, 0]
    return resized if axis == 2 else resized.T


def by_dense_matmul(editor: Editor, original: gs.Node, source: gs.Tensor, into: gs.Variable, dtype: type) -> None:
    """For a GPU: the whole matrices, and the width last, which is one large product."""
    tall = editor.op(original.name, "MatMul", np.ascontiguousarray(_matrix(original, 2), dtype), source)
    editor.op(original.name, "MatMul", tall, np.ascontiguousarray(_matrix(original, 3).T, dtype), into=into)


def by_block_matmul(editor: Editor, original: gs.Node, source: gs.Tensor, into: gs.Variable, dtype: type) -> None:
    """For a CPU: the width first, while the image is still short, and then each block of rows from the few that it
    needs."""
    name, (_, channels, _, width) = original.name, original.inputs[0].shape
    rows = _matrix(original, 2)
    if width <= MAX_DENSE_WIDTH or original.inputs[0].shape[0] is None:
        wide = editor.op(name, "MatMul", source, np.ascontiguousarray(_matrix(original, 3).T, dtype))
    else:
        wide = editor.op(name, "Resize", source, None, *_along(original, 3, original.inputs[0].shape), **original.attrs)
    block = max(size for size in range(1, 33) if len(rows) % size == 0)
    if rows.shape[1] <= 24 or block < 4:
        editor.op(name, "MatMul", np.ascontiguousarray(rows, dtype), wide, into=into)
        return
    blocks = rows.reshape(-1, block, rows.shape[1])
    used = np.asarray(blocks.any(1))
    first = used.argmax(1)
    span = int((rows.shape[1] - used[:, ::-1].argmax(1) - first).max())
    picks = np.minimum(first, rows.shape[1] - span)[:, None] + np.arange(span)
    mixed = editor.op(
        name,
        "MatMul",
        np.take_along_axis(blocks, picks[:, None], 2).astype(dtype),
        editor.op(name, "Gather", wide, picks, axis=2),
    )
    editor.op(name, "Reshape", mixed, ints(0, channels, *original.outputs[0].shape[2:]), into=into)


def ends_channels_last(editor: Editor, node: gs.Node) -> bool:
    transpose = editor.only_reader(node.outputs[0], "Transpose")
    return transpose is not None and list(transpose.attrs.get("perm", ())) == TO_NHWC


def channels_last(editor: Editor, node: gs.Node) -> None:
    """The small image is transposed in place of the large one, since the second transpose cancels the model's own."""
    name, (source, _, *steering) = node.name, node.inputs
    steering = [editor.op(name, "Gather", t, ints(*TO_NHWC)) if t.name and t.shape != (0,) else None for t in steering]
    resized = editor.op(
        name, "Resize", editor.op(name, "Transpose", source, perm=TO_NHWC), None, *steering, **node.attrs
    )
    editor.op(name, "Transpose", resized, into=editor.remove(node), perm=TO_NCHW)


def by_gather(editor: Editor, original: gs.Node, source: gs.Tensor) -> gs.Variable:
    """Nearest neighbour, channels last: whole pixels are copied, and the transposes cancel with the convolutions'."""
    tensor = editor.op(original.name, "Transpose", source, perm=TO_NHWC)
    for axis in (3, 2):
        tensor = editor.op(original.name, "Gather", tensor, _matrix(original, axis).argmax(1), axis=axis - 1)
    return editor.op(original.name, "Transpose", tensor, perm=TO_NCHW)
