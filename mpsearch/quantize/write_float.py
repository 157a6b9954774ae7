"""The part of writing that both kinds of target share: nodes in FP32 and FP16."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.model.graph import is_float
from mpsearch.plan import Precision
from mpsearch.quantize import pointwise, resize
from mpsearch.quantize.placement import Layout, Placement

CONVERSION = "convert"  # the owner of casts and Q/DQ nodes
DTYPES: dict[Precision, type] = {"fp32": np.float32, "fp16": np.float16}


class FloatWriter:
    """Edits a copy of the graph node by node. A tensor's own name always stands for its FP32 value, so outputs and
    control flow need no care; casts that nothing reads are cleaned away."""

    def __init__(self, layout: Layout, placement: Placement) -> None:
        self.layout, self.placement, self.scales = layout, placement, layout.scales
        self.editor = layout.network.edit()
        self._halves: dict[str, gs.Tensor] = {}

    def typed(self, tensor: gs.Tensor, float_type: Precision) -> gs.Tensor:
        if float_type == "fp32" or not is_float(tensor):
            return tensor
        if tensor.name not in self._halves:
            if isinstance(tensor, gs.Constant):
                with np.errstate(over="ignore"):  # only the plain FP16 build lets this happen, and is meant to
                    half = self.editor.constant(tensor.name, tensor.values.astype(np.float16))
            else:
                half = self.editor.op(CONVERSION, "Cast", tensor, to=onnx.TensorProto.FLOAT16)
            self._halves[tensor.name] = half
        return self._halves[tensor.name]

    def retype(self, node: gs.Node) -> None:
        float_type = self.placement.float_types[node.name]
        if node.op == "Shape":
            node.inputs[0] = self._halves.get(node.inputs[0].name, node.inputs[0])
        for index in range(1 if node.op == "Resize" else len(node.inputs)):
            node.inputs[index] = self.typed(node.inputs[index], float_type)
        for index, tensor in enumerate(node.outputs):
            if float_type == "fp16" and is_float(tensor):
                half, _ = self.editor.detach(node, index)
                half.dtype, self._halves[tensor.name] = np.float16, half
                self.editor.op(CONVERSION, "Cast", half, into=tensor, to=onnx.TensorProto.FLOAT)

    def write(self, node: gs.Node) -> None:
        self.retype(node)
        original = self.layout.network.nodes[node.name]
        option, replace = pointwise.REPLACEMENTS.get(node.op, ("", None))
        if replace and option in self.layout.rules.options:
            replace(self.editor, node, original)
        if node.attrs.get("mode", "nearest") != "nearest" and resize.is_upsampling(original):
            self._interpolate(node, original)

    def _interpolate(self, node: gs.Node, original: gs.Node) -> None:
        rules = self.layout.rules
        if "argmax by planes" in rules.options and self.layout.network.view.only_reader(original.outputs[0], "ArgMax"):
            return  # the planes are read where the Resize leaves them
        if "resize channels last" in rules.options and resize.ends_channels_last(self.layout.network.view, original):
            resize.channels_last(self.editor, node)
        elif f"{'output' if node.name in self.layout.decoding else 'inner'} resize by matmul" in rules.options:
            source, dtype = node.inputs[0], DTYPES[self.placement.float_types[node.name]]
            resize.by_matmul(self.editor, original, source, self.editor.remove(node), dtype, dense=not rules.unsigned)
