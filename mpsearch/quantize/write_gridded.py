"""For a builder that rounds the weights itself: float weights that lie on its grid already."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.model import weights
from mpsearch.quantize.placement import Site
from mpsearch.quantize.rounding import TOP
from mpsearch.quantize.write_float import FloatWriter

NEAR_TOP = 120


def reaching_top(levels: np.ndarray) -> np.ndarray:
    """TensorRT takes each channel's scale from its largest weight, which correction may have moved off the top."""
    rows = levels.reshape(-1, levels[0, 0].size).astype(np.int16).clip(-TOP, TOP)
    largest = np.arange(len(rows)), np.abs(rows).argmax(1)
    rows[largest] = np.where(np.abs(rows[largest]) >= NEAR_TOP, np.sign(rows[largest]) * TOP, rows[largest])
    return rows.reshape(levels.shape)


class GriddedWriter(FloatWriter):
    def write(self, node: gs.Node) -> None:
        original = self.layout.network.nodes[node.name]
        if Site("weights", node.name) in self.placement.sites and (form := self.layout.form(original, "int8")):
            rounded = self.scales.weights(original, "int8", form)
            rounded = replace(rounded, levels=reaching_top(rounded.levels))
            weights.assign(self.editor, node, rounded.values, rounded.bias)
        super().write(node)
