"""From a plan to what a runtime builds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np
import onnx

from mpsearch.experiment import Calibration
from mpsearch.model import weights
from mpsearch.model.graph import MARK, activations, is_float
from mpsearch.model.inputs import ModelInput
from mpsearch.model.network import Network
from mpsearch.plan import PRECISIONS, Plan, Precision
from mpsearch.quantize.placement import NEVER_FP16, Layout, Placement
from mpsearch.quantize.rules import Dialect, Rules
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import Table
from mpsearch.quantize.write import write
from mpsearch.targets.base import Blueprint, LayerSettings

METADATA = "mpsearch.layer_settings"  # a weakly typed plan is not in the graph, so the file carries it here


def make_blueprint(layout: Layout, plan: Mapping[str, Precision]) -> Blueprint:
    model, settings = write(layout, plan), None
    if layout.rules.dialect.precisions != "graph":
        settings = layer_settings(layout, layout.place(plan), model)
        model.metadata_props.add(key=METADATA, value=json.dumps(asdict(settings)))
    # The all-FP32 plan is the answer when nothing else is accurate enough, so it has to be exact.
    tf32 = layout.rules.plain or set(plan.values()) != {"fp32"}
    return replace(blueprint_of(model, layout.network.inputs, settings), tf32=tf32)


def blueprint_of(
    model: onnx.ModelProto, inputs: Sequence[ModelInput], settings: LayerSettings | None = None
) -> Blueprint:
    values = {entry.name: entry.settings.values for entry in inputs if entry.settings.values}
    return Blueprint(model.SerializeToString(), {entry.name: entry.shape for entry in inputs}, settings, values)


def as_it_is(model: onnx.ModelProto, inputs: Sequence[ModelInput], dialect: Dialect) -> Blueprint:
    """For any ONNX file."""
    stored = next((json.loads(entry.value) for entry in model.metadata_props if entry.key == METADATA), None)
    settings = None
    if stored or dialect.precisions != "graph":
        quantized = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
        halved = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
        flags = [flag for flag, needed in (("fp16", halved), ("int8", quantized)) if needed]
        settings = LayerSettings(**stored or {"flags": flags})
    return blueprint_of(model, inputs, settings)


def plain(network: Network, precision: Precision, dialect: Dialect) -> tuple[Layout, Plan]:
    """What users get for free: the model as it is, all in one float type, with no care for overflow."""
    rules = Rules(unsigned=False, fp16=True, dialect=dialect, plain=True)
    layout = Layout(Scales(network, Table(), Calibration(), unsigned=False), rules)
    return layout, Plan(dict.fromkeys(network.layers, precision))


def layer_settings(layout: Layout, placement: Placement, model: onnx.ModelProto) -> LayerSettings:
    """The layer-level API gives each layer with weights its precision. Beside Q/DQ, only FP32 is asked for, since
    TensorRT 8 fails to build FP16 constraints there. Other layers are held only where FP16 would do harm."""
    used = {*placement.precisions.values(), *placement.float_types.values()}
    flags = [flag for flag in PRECISIONS[1:] if flag in used]
    if layout.rules.plain or not flags:
        return LayerSettings(flags)
    network, by_ranges = layout.network, layout.rules.dialect.precisions == "layers"
    precisions: dict[str, Precision] = {}
    for node in model.graph.node:
        name = node.name if node.name in network.nodes else node.name.rpartition(MARK)[0]
        if (own := network.nodes.get(name)) is None or not activations(own) or not all(map(is_float, own.outputs)):
            continue
        precision = placement.precisions[name]
        weighted = node.name in network.layers and (by_ranges or precision == "fp32")
        held = precision == "fp32" and node.op_type not in NEVER_FP16 and name in (layout.held | layout.overflowing)
        if weighted or held:
            precisions[node.name] = precision
    float_outputs = [name for name, precision in precisions.items() if precision == "fp32"]
    if not by_ranges:
        return LayerSettings(flags, precisions, float_outputs)

    ranges = {}
    for name in (name for name in layout.units if placement.precisions[name] == "int8"):
        node = layout.units[name]
        for tensor in (*activations(node), *layout.outputs(node)):
            ranges[tensor.name] = layout.scales.span(tensor.name)[1]
        peak = float(np.abs(layout.scales.table.extremes.get(node.outputs[0].name, 0)).max())
        ranges.setdefault(node.outputs[0].name, max(peak, ranges[layout.outputs(node)[0].name]))
        if node.op == "MatMul" and weights.has_weights(node):  # the parser sees a MatMul and an Add
            ranges[f"{name}{MARK}product"] = ranges[node.outputs[0].name] + float(np.abs(weights.bias(node)).max())
        read_as_floats = all(placement.precisions[reader] != "int8" for reader in layout.feeds[name])
        if name in network.layers and name not in layout.tails and read_as_floats:
            float_outputs.append(name)
    return LayerSettings(flags, precisions, float_outputs, ranges)
