"""The part of writing that all backends share: nodes in FP32 and FP16."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.backends import depthwise, pointwise, resize
from mpsearch.config.plan import EIGHT_BIT, Precision
from mpsearch.graph import weights
from mpsearch.graph.editor import is_float
from mpsearch.quantize.context import Placement, QuantizationContext

CONVERSION = "convert"  # the owner of casts and Q/DQ nodes
DTYPES: dict[Precision, type] = {"fp32": np.float32, "fp16": np.float16}


class FloatWriter:
    """Edits a copy of the graph node by node. A tensor's own name always stands for its FP32 value, so outputs and
    control flow need no care; casts that nothing reads are cleaned away."""

    resize_by_matmul = staticmethod(resize.by_dense_matmul)

    def __init__(self, context: QuantizationContext, placement: Placement) -> None:
        self.context, self.placement, self.scales = context, placement, context.scales
        self.editor = context.network.edit()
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
        original, options = self.context.network.nodes[node.name], self.context.capabilities.options
        if weights.is_gains(original) and self._fold_gains(node):
            return
        if self.placement.precisions[node.name] == "fp16" and depthwise.option_for(original) in options:
            depthwise.in_groups(self.editor, node)
        self.retype(node)
        option, replace = pointwise.REPLACEMENTS.get(node.op, ("", None))
        if replace and option in options:
            replace(self.editor, node, original)
        if node.attrs.get("mode", "nearest") != "nearest" and resize.is_upsampling(original):
            self._interpolate(node, original)

    def _fold_gains(self, node: gs.Node) -> bool:
        """Only 8-bit layers gain by the Mul that equalizing put before them. Others take it into their weights."""
        readers, gains = list(node.outputs[0].outputs), node.inputs[1].values
        if any(self.placement.precisions[reader.name] in EIGHT_BIT for reader in readers):
            return False
        for reader in readers:
            reader.inputs[0] = node.inputs[0]
            weights.assign(self.editor, reader, weights.matrix(reader) * gains[:, None], weights.bias(reader))
        return True

    def _interpolate(self, node: gs.Node, original: gs.Node) -> None:
        options, view = self.context.capabilities.options, self.context.network.view
        if "argmax by planes" in options and view.only_reader(original.outputs[0], "ArgMax"):
            return  # the planes are read where the Resize leaves them
        if "resize channels last" in options and resize.ends_channels_last(view, original):
            resize.channels_last(self.editor, node)
        elif f"{'output' if node.name in self.context.decoding else 'inner'} resize by matmul" in options:
            source, dtype = node.inputs[0], DTYPES[self.placement.float_types[node.name]]
            self.resize_by_matmul(self.editor, original, source, self.editor.remove(node), dtype)
