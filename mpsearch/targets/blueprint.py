"""From a plan to what a runtime builds."""

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.experiment import Calibration, Target
from mpsearch.model import weights
from mpsearch.model.graph import MARK, is_float
from mpsearch.model.network import Network
from mpsearch.plan import Plan, Precision
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.rules import Rules
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import Table
from mpsearch.quantize.write import write
from mpsearch.targets.base import Blueprint, LayerSettings


def make_blueprint(layout: Layout, plan: Mapping[str, Precision], target: Target) -> Blueprint:
    shapes = {entry.name: entry.shape for entry in layout.network.inputs}
    if target.precision_api == "layer":
        return Blueprint(layout.network.serialize(), shapes, layer_settings(layout, plan))
    return Blueprint(write(layout, plan).SerializeToString(), shapes)


def plain(network: Network, precision: Precision) -> tuple[Layout, Plan]:
    """What users get for free: the model as it is, all in one float type, with no care for overflow."""
    layout = Layout(Scales(network, Table(), Calibration(), unsigned=False), Rules(unsigned=False, fp16=True))
    return layout, Plan(dict.fromkeys(network.layers, precision))


def layer_settings(layout: Layout, plan: Mapping[str, Precision]) -> LayerSettings:
    table = layout.scales.table
    ranges = {
        name: max(float(np.abs(ends).max()), 1e-6) for name, ends in table.extremes.items() if np.isfinite(ends).all()
    }
    ranges |= {name: layout.scales.span(name)[1] for name in table.histograms}
    for name, tensor in layout.network.graph.tensors().items():
        if isinstance(tensor, gs.Constant) and is_float(tensor) and np.isfinite(tensor.values).all():
            ranges[name] = max(float(np.abs(tensor.values).max(initial=0)), 1e-6)
    precisions = dict(layout.place(plan).precisions)
    for name, node in layout.network.layers.items():
        if node.op == "MatMul" and len(node.inputs) == 3:  # the parser sees a MatMul and an Add
            precisions[node.attrs.get("bias_layer", f"{name}{MARK}bias")] = precisions[name]
            if node.outputs[0].name in ranges:
                ranges[f"{name}{MARK}product"] = ranges[node.outputs[0].name] + float(np.abs(weights.bias(node)).max())
    return LayerSettings(precisions, ranges)
