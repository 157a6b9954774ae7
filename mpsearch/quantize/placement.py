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

from mpsearch.data.outputs import decoding
from mpsearch.model import weights
from mpsearch.model.graph import activations, captured, is_float, producer, scalar
from mpsearch.plan import EIGHT_BIT, Precision
from mpsearch.quantize.equalize import FP16_MAX
from mpsearch.quantize.rules import ROUND_PIXELS, Form, Rules
from mpsearch.quantize.scales import SMALLEST_FP16, Scales, moves_values

HEADROOM = 1.25  # other images reach further than the calibration images did
DEAD = 1e-12  # weights that training has decayed this far may as well be zero
FP8_ALIGNMENT = 16
HELPED = {"Add": 2, "AveragePool": 1}  # with their numbers of inputs: TensorRT runs these in INT8 if they read Q/DQ
NEVER_FP16 = frozenset({"Cast", "CastLike", "Range", "QuantizeLinear", "DequantizeLinear", "Shape", "Size", "Dropout"})


class Site(NamedTuple):
    """A place where values are rounded to 8 bits: a tensor as it is made, one node's read of one, or its weights."""

    kind: Literal["tensor", "read", "weights"]
    name: str
    port: int = 0  # which input, for a read


@dataclass(frozen=True)
class Placement:
    precisions: Mapping[str, Precision]  # of every node
    float_types: Mapping[str, Precision]  # of what each node reads and writes around its 8-bit core, if it has one
    sites: Mapping[Site, Precision]


class Layout:
    """All about placement that does not depend on the plan. A unit is a node with the activation fused into it."""

    def __init__(self, scales: Scales, rules: Rules, held: Collection[str] = ()) -> None:
        self._given, self.rules, self.network = scales, rules, scales.network
        rounds_pixels = ROUND_PIXELS in rules.options or rules.dialect.precisions == "layers"
        self.scales = scales.rounding_pixels if rounds_pixels else scales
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

    def with_options(self, options: Iterable[str]) -> "Layout":
        return Layout(self._given, replace(self.rules, options=frozenset(options)), self.held)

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
        if node.name in self.network.layers or not activations(node) or not self.calibrated(node):
            return False
        if not self.rules.unsigned:  # TensorRT carries 8 bits through these by itself, and needs help at the others
            helped = len(activations(node)) == HELPED.get(node.op) and f"int8 {node.op}" in self.rules.options
            return helped or moves_values(node) or node.op == "Concat"
        if node.op == "Resize":
            return moves_values(node) and "int8 Resize" in self.rules.options
        if node.op == "HardSwish":
            grid = self.scales.grid(node.inputs[0].name)
            return abs(grid.zero * grid.scale - 3) < 1e-4 and "int8 HardSwish" in self.rules.options
        constants = [tensor for tensor in node.inputs if isinstance(tensor, gs.Constant)]
        simple = not constants or (node.op in ("Add", "Mul") and constants[0].values.size == 1)
        return moves_values(node) or (simple and f"int8 {node.op}" in self.rules.options)

    def form(self, node: gs.Node, precision: Precision) -> Form | None:
        kind = weights.kind(node)
        return self.rules.forms.get((precision, kind)) if kind else None

    def obstacle(self, name: str, precision: Precision) -> str | None:
        """Why this layer cannot have this precision, if it cannot."""
        node = self.network.layers[name]
        form = self.form(node, precision)
        if precision == "fp32":
            return None
        if precision == "fp16" and not self.rules.fp16:
            return "the target has no working FP16 kernels"
        if precision in self.rules.excluded:
            return f"{precision.upper()} is not in `precisions`"
        if precision != "fp16" and form is None:
            return f"the target has no working {precision.upper()} kernel for {weights.kind(node) or 'such'} layers"
        if name in self.overflowing and (form is None or form.float_type == "fp16"):
            return "its values are outside FP16's range"
        if form and not (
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
        return self.rules.unsigned and node.op not in ("MatMul", "Gemm")

    def sites(self, node: gs.Node) -> list[Site]:
        """Where this unit rounds, when it runs in 8 bits."""
        read = activations(node)
        if not self.rules.unsigned and node.name not in self.network.layers:
            # The layer before an Add fuses with it, so only the other operand, the skip, is quantized.
            fused = [t for t in read if len(t.outputs) == 1 and t.inputs and t.inputs[0].name in self.network.layers]
            fused = fused[:1] if node.op == "Add" else []
            read = [tensor for tensor in read if node.op in HELPED and not any(tensor is first for first in fused)]
        sites = [Site("read", node.name, i) for i, tensor in enumerate(node.inputs) if any(tensor is t for t in read)]
        sites += [Site("weights", node.name)] * weights.has_weights(node)
        return sites + [Site("tensor", tensor.name) for tensor in self.outputs(node) if self.rounds_output(node)]

    def noise_sources(self, site: Site) -> list[Site]:
        """Sites that round the same values add the same noise, once."""
        if site.kind == "weights":
            return [site]
        if site.kind == "read" and site.name in self.scales.table.pixel_grids:
            return []
        name = site.name if site.kind == "tensor" else self.network.nodes[site.name].inputs[site.port].name
        return [Site("tensor", origin) for origin in self.scales.origins(name)]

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
                form = self.form(node, plan[name])
                float_types[name] = form.float_type if form else plan[name]
            else:
                fed = any(
                    float_types[source.name] == "fp16" for source in filter(None, map(producer, activations(node)))
                )
                free = fed and name not in self.held and name not in self.overflowing and _takes_fp16(node)
                float_types[name] = "fp16" if free else "fp32"
        precisions = {name: eight.get(self.unit_of[name], float_types[name]) for name in float_types}
        sites = {site: precision for name, precision in eight.items() for site in self.sites(self.units[name])}
        if "share rounding" in self.rules.options:
            sites |= self._shared(sites, precisions)
        return Placement(precisions, float_types, sites)

    def _shared(self, sites: Mapping[Site, Precision], precisions: Mapping[str, Precision]) -> dict[Site, Precision]:
        """Where one reader rounds an INT8 layer's output, all do. The layer then writes 8 bits, and no floats."""
        read = (self.network.nodes[name].inputs[port] for kind, name, port in sites if kind == "read")
        rounded = {tensor.name for tensor in read if (maker := producer(tensor)) and precisions[maker.name] == "int8"}
        return {
            Site("read", name, port): "int8"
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
