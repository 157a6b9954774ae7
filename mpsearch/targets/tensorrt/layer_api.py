"""TensorRT 10's layer-level precision API: a weakly typed network, obeyed constraints and a range for each tensor."""

from dataclasses import dataclass
from typing import Any

from mpsearch.plan import Precision
from mpsearch.targets.base import LayerSettings
from mpsearch.targets.tensorrt.inspector import onnx_names

# Layers that only carry shapes, constants or types: a precision on them is refused or means nothing.
UNTYPED = ("SHAPE", "CONSTANT", "CAST", "IDENTITY", "ASSERTION", "FILL")


@dataclass(frozen=True)
class Constraints:
    """By the names that the parser gave, since it makes several layers of one ONNX node."""

    precisions: dict[str, Precision]
    output_types: dict[str, Precision]
    ranges: dict[str, float]


def builder_options(settings: LayerSettings) -> dict[str, Any]:
    used = set(settings.precisions.values())
    return {"fp16": "fp16" in used, "int8": "int8" in used, "precision_constraints": "obey"}


def _ports(layer: Any, side: str) -> list[Any]:
    tensors = (getattr(layer, f"get_{side}")(index) for index in range(getattr(layer, f"num_{side}s")))
    return [tensor for tensor in tensors if tensor is not None and tensor.dtype.name == "FLOAT"]


def constraints(network: Any, settings: LayerSettings) -> Constraints:
    """A layer is INT8 only if every float tensor that it touches has a range."""
    found = Constraints({}, {}, {})
    for layer in network:
        inputs, outputs = _ports(layer, "input"), _ports(layer, "output")
        for tensor in (*inputs, *outputs):
            if tensor.name in settings.ranges:
                found.ranges[tensor.name] = settings.ranges[tensor.name]
        if layer.type.name == "CONSTANT" and layer.name in settings.ranges:  # a constant's layer has its name
            found.ranges[layer.get_output(0).name] = settings.ranges[layer.name]
    for layer in network:  # reshapes that the parser added pass a range forwards
        if layer.type.name == "SHUFFLE" and layer.get_input(0).name in found.ranges:
            found.ranges.setdefault(layer.get_output(0).name, found.ranges[layer.get_input(0).name])
    for layer in reversed(list(network)):  # and backwards
        if layer.type.name == "SHUFFLE" and layer.get_output(0).name in found.ranges:
            found.ranges.setdefault(layer.get_input(0).name, found.ranges[layer.get_output(0).name])
    for layer in network:
        inputs, outputs = _ports(layer, "input"), _ports(layer, "output")
        node = next((name for name in (*onnx_names(layer.metadata), layer.name) if name in settings.precisions), None)
        if node is None or layer.type.name in UNTYPED or not inputs or not outputs:
            continue
        precision = settings.precisions[node]
        data = inputs[:1] if layer.type.name == "RESIZE" else inputs
        if precision == "int8" and not all(tensor.name in found.ranges for tensor in (*data, *outputs)):
            precision = "fp32"
        found.precisions[layer.name] = precision
        # An INT8 layer's output is left to the builder, which fuses the conversion that the next layer needs.
        if precision != "int8" and len(outputs) == layer.num_outputs and not any(t.is_network_output for t in outputs):
            found.output_types[layer.name] = precision
    return found


def apply(trt: Any, backend: Any, parsed: tuple[Any, ...], settings: LayerSettings) -> None:
    network = parsed[1]
    found = constraints(network, settings)
    types = {"fp32": trt.float32, "fp16": trt.float16, "int8": trt.int8}
    backend.set_layer_precisions(parsed, {name: types[precision] for name, precision in found.precisions.items()})
    for layer in network:
        for index in range(layer.num_outputs if layer.name in found.output_types else 0):
            layer.set_output_type(index, types[found.output_types[layer.name]])
        for tensor in (*_ports(layer, "input"), *_ports(layer, "output")):
            if "int8" in found.precisions.values() and tensor.name in found.ranges:
                tensor.set_dynamic_range(-found.ranges[tensor.name], found.ranges[tensor.name])
