"""Models that already hold Q/DQ nodes: the float model underneath, and the scales that they chose."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.errors import InputError
from mpsearch.graph.editor import SEARCHABLE, Editor, constant, export, producer

PAIR = ("QuantizeLinear", "DequantizeLinear")
INTEGER_OPS = ("QLinear", "QGemm", "ConvInteger", "MatMulInteger", "DynamicQuantize")


@dataclass(frozen=True)
class KnownScales:
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # by tensor: its lowest and highest level
    weights: dict[str, list[float]] = field(default_factory=dict)  # by layer


def strip(model: onnx.ModelProto) -> tuple[onnx.ModelProto, KnownScales]:
    """Weights keep their rounded values; activations are no longer rounded."""
    known = KnownScales()
    for node in model.graph.node:
        if node.op_type.startswith(INTEGER_OPS):
            raise InputError(
                f"Layer '{node.name}' is a {node.op_type}, an integer operator that TensorRT cannot read. Give the "
                "float model, or quantize it in the QDQ format."
            )
    if not any(node.op_type in PAIR for node in model.graph.node):
        return model, known
    editor = Editor(gs.import_onnx(model).fold_constants(should_exclude_node=lambda node: node.op in PAIR).cleanup())
    restored: dict[str, gs.Tensor] = {}
    for node in [node for node in editor.graph.nodes if node.op == "DequantizeLinear"]:
        quantize, scale = producer(node.inputs[0]), constant(node, 1)
        quantize = quantize if quantize and quantize.op == "QuantizeLinear" else None
        source = (quantize or node).inputs[0]
        if scale is None or (quantize is None and not isinstance(source, gs.Constant)):
            continue
        zero = constant(node, 2)
        zero = np.zeros((), np.uint8 if quantize else source.dtype) if zero is None else zero
        if isinstance(source, gs.Constant):
            value = editor.constant(node.name, _weights(node, source.values, scale, zero, rounded=quantize is None))
            known.weights.update({n.name: scale.ravel().tolist() for n in _layers_reading(node.outputs[0])})
        else:
            if source.name not in restored:
                restored[source.name] = _activation(editor, source, scale, zero, known)
            value = restored[source.name]
        old = editor.remove(node)
        if old.name in editor.exposed:
            editor.op(node.name, "Identity", value, into=old)
        else:
            editor.redirect(old, value)
    return export(editor.tidy()), known


def _layers_reading(tensor: gs.Tensor) -> list[gs.Node]:
    return [node for node in tensor.outputs if node.op in SEARCHABLE and node.inputs[1] is tensor]


def _weights(node: gs.Node, values: np.ndarray, scale: np.ndarray, zero: np.ndarray, *, rounded: bool) -> np.ndarray:
    shape = [1] * values.ndim
    if scale.size > 1:
        shape[node.attrs.get("axis", 1)] = -1
    step, offset = (
        scale.reshape(shape).astype(np.float64),
        zero.astype(np.float64).reshape(shape if zero.size > 1 else ()),
    )
    if not rounded and zero.dtype.kind in "iu":
        values = np.clip(np.rint(values / step) + offset, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
    elif not rounded:
        values = np.clip(values / step, -448, 448).astype(zero.dtype)
    return ((values.astype(np.float64) - offset) * step).astype(scale.dtype)


def _activation(
    editor: Editor, tensor: gs.Variable, scale: np.ndarray, zero: np.ndarray, known: KnownScales
) -> gs.Tensor:
    if scale.size > 1 or zero.dtype not in (np.int8, np.uint8):
        return tensor
    limits = np.iinfo(zero.dtype)
    low, high = ((level - int(zero.item())) * float(scale.item()) for level in (limits.min, limits.max))
    source = producer(tensor)
    # ONNX Runtime's quantizer deletes a ReLU or ReLU6 and lets the range do its work, so it has to come back.
    if low == 0 and source and source.op in (*SEARCHABLE, "Add", "BatchNormalization", "InstanceNormalization"):
        bounds = [np.zeros((), scale.dtype), np.full((), 6, scale.dtype)] if abs(high - 6) < 1e-3 else []
        tensor = editor.op(source.name, "Clip" if bounds else "Relu", tensor, *bounds)
    known.ranges[tensor.name] = (low, high)
    return tensor
