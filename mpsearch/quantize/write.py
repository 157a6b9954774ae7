"""Writes a plan into a graph: casts for FP16, Q/DQ for INT8 and FP8."""

from collections.abc import Mapping

import onnx

from mpsearch.model.graph import export
from mpsearch.plan import Precision
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.write_signed import SignedWriter
from mpsearch.quantize.write_unsigned import UnsignedWriter


def write(layout: Layout, plan: Mapping[str, Precision]) -> onnx.ModelProto:
    writer = (UnsignedWriter if layout.rules.unsigned else SignedWriter)(layout, layout.place(plan))
    for node in list(writer.editor.graph.nodes):
        writer.write(node)
    return export(writer.editor.tidy())
