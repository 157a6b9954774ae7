"""`export.output: labels`: the model gives one class a pixel, at its input's size."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.data.outputs import UNKNOWN_CLASSES, MaskOutput, decoding
from mpsearch.errors import InputError
from mpsearch.graph.editor import TO_NCHW, Editor, constant, ints, producer
from mpsearch.graph.inputs import batch_size
from mpsearch.graph.network import Feed, Network, annotate

FLOAT = onnx.TensorProto.FLOAT


def with_label_outputs(network: Network, outputs: Sequence[MaskOutput], feed: Feed) -> Network:
    """Outputs that are not one class a pixel stay as they are."""
    chosen = {output.name: output for output in outputs if not output.multilabel}
    if not chosen or any(output.depth > 1 for output in chosen.values()) or _picture(network) is None:
        raise InputError(
            "export.output: labels needs a model that gives one class for each pixel of a picture. Remove it, or name "
            "such an output with outputs: {NAME: classes}."
        )
    editor = network.edit()
    for number, tensor in enumerate(editor.graph.outputs):
        if output := chosen.get(tensor.name):
            editor.graph.outputs[number] = _labels(editor, network, output, tensor)
    return annotate(editor.tidy(), network.inputs, feed)


def _picture(network: Network) -> int | None:
    """Which input holds the picture."""
    pictures = [number for number, entry in enumerate(network.inputs) if entry.image]
    return max(pictures, key=lambda number: np.prod(network.inputs[number].extent), default=None)


def _labels(editor: Editor, network: Network, output: MaskOutput, tensor: gs.Variable) -> gs.Variable:
    name, number = output.name, _picture(network) or 0
    entry, shape, steps = network.inputs[number], network.shapes[name], decoding(tensor)
    fixed = entry.shape.min[1:] == entry.shape.max[1:]
    # Where the size varies, only a Resize to computed sizes can be trusted to keep up with it.
    follows = fixed or any(n.op == "Resize" and len(n.inputs) > 3 and constant(n, 3) is None for n in steps)
    full_size = follows and (output.height, output.width) == entry.extent
    are_labels = output.channels == 1 and output.threshold is None
    dtype = np.dtype(np.uint8 if output.classes <= 256 else np.int32)
    if are_labels and output.classes == UNKNOWN_CLASSES and all(node.op != "ArgMax" for node in steps):
        dtype = np.dtype(np.uint8 if tensor.dtype == np.uint8 else np.int32)  # nothing says that they fit in a byte
    if full_size and len(shape) == 3 and tensor.dtype == dtype and output.channels == 1:
        return tensor
    tensor.name, threshold = editor.name(name, "scores"), output.threshold
    last = producer(tensor)
    if last and full_size and _keeps_order(last, output, len(shape)):
        tensor, threshold = last.inputs[0], threshold and 0.0
    if tensor.dtype != np.float32:
        tensor = editor.op(name, "Cast", tensor, to=FLOAT)
    if are_labels and full_size and len(shape) == 3:
        return _cast(editor, name, tensor, dtype)
    if len(shape) < 4:  # it has no axis for channels, or none for the batch
        batched = len(shape) == 3 and shape[0] == batch_size(network.inputs) and output.channels == 1
        tensor = editor.op(name, "Unsqueeze", tensor, ints(1) if batched else ints(*range(4 - len(shape))))
    last_axis = output.channels_last and len(shape) > 2 and shape[-1] == output.channels
    if not full_size:
        tensor, last_axis = editor.op(name, "Transpose", tensor, perm=TO_NCHW) if last_axis else tensor, False
        first = 1 if entry.channels_last else 2
        extent = editor.op(name, "Shape", editor.graph.inputs[number], start=first, end=first + 2)
        sizes = editor.op(name, "Concat", editor.op(name, "Shape", tensor, end=2), extent, axis=0)
        if entry.shape.min == entry.shape.max:
            sizes = editor.constant(name, ints(entry.shape.opt[0], output.channels, *entry.extent))
        tensor = editor.op(name, "Resize", tensor, None, None, sizes, mode="nearest" if are_labels else "linear")
    axis = 3 if last_axis else 1
    if output.channels > 1:
        tensor = editor.op(name, "ArgMax", tensor, axis=axis, keepdims=0)
    else:
        tensor = editor.op(name, "Squeeze", tensor, ints(axis))
    if threshold is not None:
        tensor = editor.op(name, "Greater", tensor, np.float32(threshold))
    if not are_labels and dtype == np.uint8:  # TensorRT makes bytes only from floats
        tensor = editor.op(name, "Cast", tensor, to=FLOAT)
    return _cast(editor, name, tensor, dtype)


def _keeps_order(node: gs.Node, output: MaskOutput, rank: int) -> bool:
    """Whether the classes can be read from this node's input as well as from its output."""
    if node.op == "Sigmoid":
        return output.channels == 1
    over_classes = node.attrs.get("axis", -1) % rank == (rank - 1 if output.channels_last else rank - 3)
    return node.op in ("Softmax", "LogSoftmax") and output.channels > 1 and over_classes


def _cast(editor: Editor, name: str, tensor: gs.Tensor, dtype: np.dtype) -> gs.Variable:
    result = gs.Variable(name, dtype)
    return editor.op(name, "Cast", tensor, into=result, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))
