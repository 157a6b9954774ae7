"""Where a plan puts its conversions: the precision of every node, with or without weights.

A layer without weights runs in INT8 when it lies on a path between two INT8 layers and the target gains by it.
Otherwise it runs in FP16 if something that feeds it does, and else in FP32.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.config.plan import EIGHT_BIT, Precision
from mpsearch.data.outputs import decoding
from mpsearch.graph import weights
from mpsearch.graph.editor import activations, captured, is_float, producer, scalar
from mpsearch.quantize.capabilities import ROUND_DEPTHWISE, ROUND_PIXELS, UNFOLD_SKIPS, Capabilities, QuantizerConfig
from mpsearch.quantize.scales import FP16_MAX, SMALLEST_FP16, Scales

HEADROOM = 1.25  # other images reach further than the calibration images did
DEAD = 1e-12  # weights that training has decayed this far may as well be zero
FP8_ALIGNMENT = 16
NEVER_FP16 = frozenset({"Cast", "CastLike", "Range", "QuantizeLinear", "DequantizeLinear", "Shape", "Size", "Dropout"})


class QuantizationPoint(NamedTuple):
    """A place where values are rounded to 8 bits: a tensor as it is made, one node's read of one, or its weights."""

    kind: Literal["tensor", "read", "weights"]
    name: str
    port: int = 0  # which input, for a read


@dataclass(frozen=True)
class Placement:
    precisions: Mapping[str, Precision]  # of every node
    float_types: Mapping[str, Precision]  # of what each node reads and writes around its 8-bit core, if it has one
    points: Mapping[QuantizationPoint, Precision]


class QuantizationContext:
    """All about placement that does not depend on the plan. A unit is a node with the activation fused into it."""

    def __init__(self, scales: Scales, capabilities: Capabilities, held: Collection[str] = ()) -> None:
        self._given, self.capabilities, self.network = scales, capabilities, scales.network
        self.scheme = capabilities.policy.scheme
        rounds_pixels = ROUND_PIXELS in capabilities.options or not self.scheme.exact_pixels
        scales = scales.rounding_pixels if rounds_pixels else scales
        self.scales = scales.unfolding_skips if UNFOLD_SKIPS in capabilities.options else scales
        nodes = self.network.nodes
        self.tails = {name: tail for name, node in nodes.items() if (tail := self._tail(node))}
        self.unit_of = {name: name for name in nodes} | {tail.name: name for name, tail in self.tails.items()}
        self.units = {name: node for name, node in nodes.items() if self.unit_of[name] == name}
        self.makers = {tensor.name: self.unit_of[name] for name, node in nodes.items() for tensor in node.outputs}
        self.overflowing = {name for name, node in nodes.items() if self._overflows(node)}
        self.held = frozenset(held)
        self.decoding = {node.name for tensor in self.network.graph.outputs for node in decoding(tensor)}
        self.followers = [name for name, node in self.units.items() if name not in self.held and self._follows(node)]
        self.feeds: dict[str, list[str]] = {name: [] for name in self.units}
        self.fed_by: dict[str, list[str]] = {name: [] for name in self.units}
        for name, node in self.units.items():
            for source in filter(None, map(producer, activations(node))):
                self.fed_by[name].append(self.unit_of[source.name])
                self.feeds[self.unit_of[source.name]].append(name)

    def with_options(self, options: Iterable[str]) -> "QuantizationContext":
        return QuantizationContext(self._given, replace(self.capabilities, options=frozenset(options)), self.held)

    def _tail(self, node: gs.Node) -> gs.Node | None:
        if node.op != "Add" and node.name not in self.network.layers:
            return None
        tail = self.network.view.only_reader(node.outputs[0], "Relu", "Clip")
        return tail if tail and (tail.op == "Relu" or scalar(tail, 1) == 0) else None

    def outputs(self, node: gs.Node) -> list[gs.Variable]:
        return list(self.tails.get(node.name, node).outputs)

    def _overflows(self, node: gs.Node) -> bool:
        extremes = self.scales.table.extremes
        if not extremes:
            return False
        for tensor in filter(is_float, (*node.inputs, *node.outputs)):
            values = (
                tensor.values if isinstance(tensor, gs.Constant) else extremes.get(tensor.name, np.zeros(1)) * HEADROOM
            )
            peak = max(-values.min(initial=0), values.max(initial=0))
            is_bias = node.name in self.network.layers and any(tensor is other for other in node.inputs[2:])
            if not peak <= FP16_MAX or (DEAD < peak < SMALLEST_FP16 and not is_bias):
                return True
        return False

    def calibrated(self, node: gs.Node) -> bool:
        return all(t.name in self.scales.table.histograms for t in (*activations(node), *self.outputs(node)))

    def _follows(self, node: gs.Node) -> bool:
        weightless = node.name not in self.network.layers and bool(activations(node))
        return weightless and self.calibrated(node) and self.capabilities.policy.propagates(self, node)

    def config(self, node: gs.Node, precision: Precision) -> QuantizerConfig | None:
        kind = weights.kind(node)
        return self.capabilities.configs.get((precision, kind)) if kind else None

    def obstacle(self, name: str, precision: Precision) -> str | None:
        """Why this layer cannot have this precision, if it cannot."""
        node = self.network.layers[name]
        config = self.config(node, precision)
        if precision == "fp32":
            return None
        if precision == "fp16" and not self.capabilities.fp16:
            return "the target has no working FP16 kernels"
        if precision in self.capabilities.excluded:
            return f"{precision.upper()} is not in `precisions`"
        if precision != "fp16" and config is None:
            return f"the target has no working {precision.upper()} kernel for {weights.kind(node) or 'such'} layers"
        if name in self.overflowing and (config is None or config.float_type == "fp16"):
            return "its values are outside FP16's range"
        if config and not (
            self.calibrated(node) and (name in self.scales.table.weight_levels or not weights.has_weights(node))
        ):
            return "its values are not finite"
        if (
            precision == "fp8"
            and weights.has_weights(node)
            and any(n % FP8_ALIGNMENT for n in weights.matrix(node).shape[1:3])
        ):
            return f"FP8 needs channel counts that are multiples of {FP8_ALIGNMENT}"
        return None

    def rounds_output(self, node: gs.Node) -> bool:
        """Whether this unit, in 8 bits, can only give 8 bits."""
        if self.scheme.quantizes_outputs:
            return node.op not in ("MatMul", "Gemm")
        return ROUND_DEPTHWISE in self.capabilities.options and weights.is_depthwise(node)

    def points(self, node: gs.Node) -> list[QuantizationPoint]:
        """Where this unit rounds, when it runs in 8 bits."""
        read = {tensor.name for tensor in self.capabilities.policy.quantized_inputs(self, node)}
        points = [QuantizationPoint("read", node.name, i) for i, t in enumerate(node.inputs) if t.name in read]
        if weights.has_weights(node):
            points.append(QuantizationPoint("weights", node.name))
        if self.rounds_output(node):
            points += [QuantizationPoint("tensor", tensor.name) for tensor in self.outputs(node)]
        return points

    def int8_points(self) -> list[QuantizationPoint]:
        """Every one that some INT8 plan could use, in running order."""
        plan: dict[str, Precision] = dict.fromkeys(self.network.layers, "fp32")
        for name, node in self.network.layers.items():
            if self.calibrated(node) and (name in self.scales.table.weight_levels or weights.kind(node) == "attention"):
                plan[name] = "int8"
        return list(self.place(plan).points)

    def noise_sources(self, point: QuantizationPoint) -> list[QuantizationPoint]:
        """Points that round the same values add the same noise, once."""
        if point.kind == "weights":
            return [point]
        if point.kind == "read" and point.name in self.scales.table.pixel_grids:
            return []
        name = point.name if point.kind == "tensor" else self.network.nodes[point.name].inputs[point.port].name
        return [QuantizationPoint("tensor", origin) for origin in self.scales.origins(name)]

    def place(self, plan: Mapping[str, Precision]) -> Placement:
        eight = {name: plan[name] for name in self.network.layers if plan[name] in EIGHT_BIT}
        below = {name for name, precision in eight.items() if precision == "int8"}
        above = set(below)
        for name in self.followers:
            below.update([name] if below.intersection(self.fed_by[name]) else [])
        for name in reversed(self.followers):
            above.update([name] if above.intersection(self.feeds[name]) else [])
        eight |= {name: "int8" for name in self.followers if name in below and name in above}

        float_types: dict[str, Precision] = {}
        for name, node in self.network.nodes.items():
            if name in self.network.layers:
                config = self.config(node, plan[name])
                float_types[name] = config.float_type if config else plan[name]
            else:
                fed = any(
                    float_types[source.name] == "fp16" for source in filter(None, map(producer, activations(node)))
                )
                free = fed and name not in self.held and name not in self.overflowing and _takes_fp16(node)
                float_types[name] = "fp16" if free else "fp32"
        precisions = {name: eight.get(self.unit_of[name], float_types[name]) for name in float_types}
        points = {point: precision for name, precision in eight.items() for point in self.points(self.units[name])}
        if "share rounding" in self.capabilities.options:
            points |= self._shared(points, precisions)
        return Placement(precisions, float_types, points)

    def _shared(
        self, points: Mapping[QuantizationPoint, Precision], precisions: Mapping[str, Precision]
    ) -> dict[QuantizationPoint, Precision]:
        """Where one reader rounds an INT8 layer's output, all do. The layer then writes 8 bits, and no floats."""
        read = (self.network.nodes[name].inputs[port] for kind, name, port in points if kind == "read")
        rounded = {tensor.name for tensor in read if (maker := producer(tensor)) and precisions[maker.name] == "int8"}
        return {
            QuantizationPoint("read", name, port): "int8"
            for name, node in self.units.items()
            if precisions[name] != "fp8" and node.op not in NEVER_FP16 and name not in self.held
            for port, tensor in enumerate(node.inputs)
            if tensor.name in rounded and any(tensor is own for own in activations(node))
        }


def _takes_fp16(node: gs.Node) -> bool:
    if node.op in NEVER_FP16 or node.domain or captured(node) or not onnx.defs.has(node.op):
        return False
    schema = onnx.defs.get_schema(node.op)
    data = next(port for port in schema.inputs if "tensor(bool)" not in port.types or len(port.types) > 1)
    floats = [port for port, tensor in zip(schema.outputs, node.outputs, strict=False) if is_float(tensor)]
    return "tensor(float16)" in data.types and all(port.type_str == data.type_str for port in floats)
