"""TensorRT by the layer-level API: a precision for each layer, a range for each INT8 tensor, and float weights that
lie on the builder's grid already."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.backends.interface import LayerSettings
from mpsearch.backends.tensorrt.backend import QdqBackend
from mpsearch.backends.writer import FloatWriter
from mpsearch.config.plan import PRECISIONS
from mpsearch.graph import weights
from mpsearch.graph.editor import MARK, activations
from mpsearch.quantize.capabilities import UNFOLD_SKIPS
from mpsearch.quantize.context import Placement, QuantizationContext, QuantizationPoint
from mpsearch.quantize.rounding import TOP

NEAR_TOP = 120


def reaching_top(levels: np.ndarray) -> np.ndarray:
    """TensorRT takes each channel's scale from its largest weight, which correction may have moved off the top."""
    rows = levels.reshape(-1, levels[0, 0].size).astype(np.int16).clip(-TOP, TOP)
    largest = np.arange(len(rows)), np.abs(rows).argmax(1)
    rows[largest] = np.where(np.abs(rows[largest]) >= NEAR_TOP, np.sign(rows[largest]) * TOP, rows[largest])
    return rows.reshape(levels.shape)


class GriddedWriter(FloatWriter):
    def write(self, node: gs.Node) -> None:
        original = self.context.network.nodes[node.name]
        if QuantizationPoint("weights", node.name) in self.placement.points and (
            config := self.context.config(original, "int8")
        ):
            rounded = self.scales.weights(original, "int8", config)
            rounded = replace(rounded, levels=reaching_top(rounded.levels))
            weights.assign(self.editor, node, rounded.values, rounded.bias)
        super().write(node)


@dataclass(frozen=True)
class LayerApiBackend(QdqBackend):
    writer = GriddedWriter
    constrained = PRECISIONS
    options: ClassVar[Mapping[str, str]] = {name: op for name, op in QdqBackend.options.items() if name != UNFOLD_SKIPS}

    def layer_settings(
        self, context: QuantizationContext, placement: Placement, model: onnx.ModelProto
    ) -> LayerSettings:
        settings = super().layer_settings(context, placement, model)
        ranges, float_outputs = {}, list(settings.float_outputs)
        for name in (name for name in context.units if placement.precisions[name] == "int8"):
            node = context.units[name]
            for tensor in (*activations(node), *context.outputs(node)):
                ranges[tensor.name] = context.scales.span(tensor.name)[1]
            peak = float(np.abs(context.scales.table.extremes.get(node.outputs[0].name, 0)).max())
            ranges.setdefault(node.outputs[0].name, max(peak, ranges[context.outputs(node)[0].name]))
            if node.op == "MatMul" and weights.has_weights(node):  # the parser sees a MatMul and an Add
                ranges[f"{name}{MARK}product"] = ranges[node.outputs[0].name] + float(np.abs(weights.bias(node)).max())
            read_as_floats = all(placement.precisions[reader] != "int8" for reader in context.feeds[name])
            writes_floats = name not in context.tails and not context.rounds_output(node)
            if name in context.network.layers and writes_floats and read_as_floats:
                float_outputs.append(name)
        return replace(settings, float_outputs=float_outputs, ranges=ranges)
