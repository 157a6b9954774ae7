"""Writes a plan into a graph: casts for FP16, Q/DQ for INT8 and FP8."""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from mpsearch.model.graph import export
from mpsearch.model.opset import lower
from mpsearch.plan import Precision
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.write_gridded import GriddedWriter
from mpsearch.quantize.write_signed import SignedWriter
from mpsearch.quantize.write_unsigned import UnsignedWriter


def write(layout: Layout, plan: Mapping[str, Precision]) -> onnx.ModelProto:
    placement, dialect = layout.place(plan), layout.rules.dialect
    if dialect.precisions != "graph":  # the builder picks the float types
        placement = replace(placement, float_types=dict.fromkeys(placement.float_types, "fp32"))
    signed = GriddedWriter if dialect.precisions == "layers" else SignedWriter
    writer = (UnsignedWriter if layout.rules.unsigned else signed)(layout, placement)
    for node in list(writer.editor.graph.nodes):
        writer.write(node)
    lower(writer.editor, dialect.opset, dialect.missing)
    return export(writer.editor.tidy())
