"""`export.input: uint8`: the model takes pixels, channels last, and normalizes them itself."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.config.experiment import ShapeRange
from mpsearch.errors import InputError
from mpsearch.graph import weights
from mpsearch.graph.editor import TO_NCHW, TO_NHWC, Editor
from mpsearch.graph.inputs import ModelInput, declared
from mpsearch.graph.network import Feed, Network, annotate

# A prepared model stands in for its source when a plan is built elsewhere, and must then know what that took.
TAKES_PIXELS = "Takes pixels in place of: "


def source_signature(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """For a model that was made to take pixels, an empty one with the input that its source had."""
    if not (note := model.graph.doc_string.partition(TAKES_PIXELS)[2]):
        return None
    (dtype, channels_last), ((name, (_, dims)),) = json.loads(note), declared(model).items()
    shape = [(dims or ())[axis] for axis in (range(4) if channels_last else TO_NCHW)]
    port = onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
    return onnx.helper.make_model(onnx.helper.make_graph([], "signature", [port], []))


def as_pixels(inputs: tuple[ModelInput, ...]) -> tuple[ModelInput, ...]:
    entry, *others = inputs
    if others or entry.image is None:
        raise InputError("export.input: uint8 needs a model with one input, which takes pictures. Remove it.")
    if entry.settings.divide_by > 256:
        raise InputError("export.input: uint8 holds 8 bits, and input.divide_by is for more. Remove one of the two.")
    order = range(4) if entry.channels_last else TO_NHWC
    ends = {end: tuple(sizes[axis] for axis in order) for end, sizes in entry.shape.model_dump().items()}
    shape = ShapeRange(**ends)
    return (replace(entry, dtype=np.dtype(np.uint8), shape=shape, source=entry),)


def with_pixel_input(network: Network, feed: Feed) -> Network:
    """`feed` holds pixels."""
    (source,), (entry,), editor = network.inputs, as_pixels(network.inputs), network.edit()
    graph, name = editor.graph, source.name
    old = graph.inputs[0]
    dims = list(old.shape) if source.channels_last else [old.shape[axis] for axis in TO_NHWC]
    port = gs.Variable(name, np.uint8, [f"{name}_{axis}" if size is None else size for axis, size in enumerate(dims)])
    graph.inputs, old.name = [port], editor.name(name, "normalized")
    tensor = editor.op(name, "Cast", port, to=onnx.TensorProto.FLOAT)  # TensorRT lets nothing else read bytes
    if (cast := editor.only_reader(old, "Cast")) and cast.attrs["to"] == onnx.TensorProto.FLOAT:
        old = editor.remove(cast)
    last = source.channels_last
    if last and (turn := editor.only_reader(old, "Transpose")) and list(turn.attrs.get("perm", ())) == TO_NCHW:
        old, last = editor.remove(turn), False
    if not last:
        tensor = editor.op(name, "Transpose", tensor, perm=TO_NCHW)
    if source.dtype.kind == "f":
        tensor = _normalized(editor, source, tensor, old, channels_last=last)
    if old.dtype != np.float32:
        tensor = editor.op(name, "Cast", tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(old.dtype)))
    tensor.inputs[0].outputs[0] = old
    note = TAKES_PIXELS + json.dumps([source.dtype.name, source.channels_last])
    graph.doc_string = f"{graph.doc_string or ''}\n{note}".strip()
    return annotate(editor.tidy(), [entry], feed)


def _normalized(
    editor: Editor, source: ModelInput, tensor: gs.Variable, old: gs.Variable, *, channels_last: bool
) -> gs.Variable:
    """What the readers of `old` get instead. Convolutions take the scale into their weights, and the shift into their
    bias unless they pad: a border of zeros stands for the mean, and not for black."""
    settings, channels = source.settings, source.shape.opt[-1 if source.channels_last else 1]
    shift = np.broadcast_to(np.multiply(settings.mean, settings.divide_by), channels)
    scale = np.broadcast_to(1 / np.multiply(settings.std, settings.divide_by), channels)
    readers = [node for node in old.outputs if node.op != "Shape"]
    if not channels_last and old.name not in editor.exposed and all(weights.kind(node) == "conv" for node in readers):
        padded = any(any(n.attrs.get("pads", ())) or "SAME" in n.attrs.get("auto_pad", "") for n in readers)
        for node in readers:
            matrix = weights.matrix(node) * scale[:, None]
            weights.assign(editor, node, matrix, weights.bias(node) - (0 if padded else matrix[0].sum(2) @ shift))
        scale, shift = np.ones(1), shift if padded else np.zeros(1)
    for op, numbers, idle in (("Sub", shift, 0), ("Mul", scale, 1)):
        if (numbers != idle).any():
            operand = numbers.astype(np.float32).reshape((1, 1, 1, -1) if channels_last else (1, -1, 1, 1))
            tensor = editor.op(source.name, op, tensor, operand)
    return tensor
