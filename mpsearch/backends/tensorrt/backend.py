"""TensorRT by Q/DQ: in a strongly typed graph, or in an FP32 graph with the builder's flags."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

import onnx
import onnx_graphsurgeon as gs

from mpsearch.backends import depthwise
from mpsearch.backends.backend import Backend
from mpsearch.backends.interface import BuildSpec, LayerSettings
from mpsearch.backends.tensorrt.qdq import SignedWriter
from mpsearch.backends.writer import FloatWriter
from mpsearch.config.plan import EIGHT_BIT, PRECISIONS, Precision
from mpsearch.graph.editor import MARK, activations, is_float
from mpsearch.graph.inputs import ModelInput
from mpsearch.graph.weights import Kind, is_depthwise
from mpsearch.quantize.capabilities import ROUND_DEPTHWISE, ROUND_PIXELS, UNFOLD_SKIPS, QuantizerConfig
from mpsearch.quantize.context import NEVER_FP16, Placement, QuantizationContext
from mpsearch.quantize.identity import holds_skip
from mpsearch.quantize.scales import moves_values

METADATA = "mpsearch.layer_settings"  # a weakly typed plan is not in the graph, so the file carries it here
HELPED = {"Add": 2, "AveragePool": 1}  # with their numbers of inputs: these run in INT8 only if they read Q/DQ


@dataclass(frozen=True)
class QdqBackend(Backend):
    baseline = "fp16"
    writer: ClassVar[type[FloatWriter]] = SignedWriter
    # The layers with weights that are told their precision. TensorRT 8 fails to build FP16 constraints beside Q/DQ.
    constrained: ClassVar[tuple[Precision, ...]] = ("fp32",)
    off_by_default = frozenset({"global pool as window", "output resize by matmul", depthwise.LARGE, UNFOLD_SKIPS})
    quiet = (UNFOLD_SKIPS,)
    only_in_fp16 = frozenset({depthwise.DILATED, depthwise.LARGE})
    options: ClassVar[Mapping[str, str]] = {
        ROUND_PIXELS: "Conv",
        "int8 Add": "Add",
        "int8 AveragePool": "AveragePool",
        "share rounding": "Conv",
        ROUND_DEPTHWISE: "Conv",
        UNFOLD_SKIPS: "Conv",
        depthwise.DILATED: "Conv",
        depthwise.LARGE: "Conv",
        "argmax by planes": "ArgMax",
        "global pool as window": "GlobalAveragePool",
        "output resize by matmul": "Resize",
    }

    def configs(self, precision: Precision, kind: Kind) -> list[QuantizerConfig]:
        weak, configs = self.scheme.weakly_typed, [QuantizerConfig("fp16"), QuantizerConfig("fp32")]
        if precision == "fp8" and (weak or kind in ("grouped conv", "transposed conv")):
            return []
        return [*configs, QuantizerConfig("fp16", per_channel=False)] if kind == "conv" and not weak else configs

    def trusts(self, precision: Precision, kind: Kind, config: QuantizerConfig) -> bool:
        return config.float_type == ("fp16" if precision in EIGHT_BIT and "conv" in kind else "fp32")

    def concerns(self, option: str, node: gs.Node) -> bool:
        if option in (depthwise.DILATED, depthwise.LARGE):
            return depthwise.option_for(node) == option
        if option == UNFOLD_SKIPS:
            return holds_skip(node)
        return is_depthwise(node) if option == ROUND_DEPTHWISE else super().concerns(option, node)

    def propagates(self, context: QuantizationContext, node: gs.Node) -> bool:
        helped = len(activations(node)) == HELPED.get(node.op) and f"int8 {node.op}" in context.capabilities.options
        return helped or moves_values(node) or node.op == "Concat"

    def quantized_inputs(self, context: QuantizationContext, node: gs.Node) -> list[gs.Tensor]:
        """The layer before an Add fuses with it, so only the other operand, the skip, is quantized."""
        read, layers = activations(node), context.network.layers
        if node.op == "Add":
            fused = [t.name for t in read if len(t.outputs) == 1 and t.inputs and t.inputs[0].name in layers]
            return [tensor for tensor in read if tensor.name not in fused[:1]]
        return read if node.name in layers or node.op in HELPED else []

    def write(self, context: QuantizationContext, plan: Mapping[str, Precision]) -> onnx.ModelProto:
        model = super().write(context, plan)
        if self.scheme.weakly_typed:
            settings = self.layer_settings(context, context.place(plan), model)
            model.metadata_props.add(key=METADATA, value=json.dumps(asdict(settings)))
        return model

    def as_it_is(self, model: onnx.ModelProto, inputs: Sequence[ModelInput]) -> BuildSpec:
        spec = super().as_it_is(model, inputs)
        stored = next((json.loads(entry.value) for entry in model.metadata_props if entry.key == METADATA), None)
        if not stored and self.scheme.weakly_typed:
            quantized = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
            halved = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
            stored = {"flags": [flag for flag, needed in (("fp16", halved), ("int8", quantized)) if needed]}
        return replace(spec, layer_settings=LayerSettings(**stored)) if stored else spec

    def layer_settings(
        self, context: QuantizationContext, placement: Placement, model: onnx.ModelProto
    ) -> LayerSettings:
        """Layers without weights are held only where FP16 would do harm."""
        network, used = context.network, {*placement.precisions.values(), *placement.float_types.values()}
        flags = [flag for flag in PRECISIONS[1:] if flag in used]
        precisions: dict[str, Precision] = {}
        for node in model.graph.node if flags and not context.capabilities.plain else ():
            name = node.name if node.name in network.nodes else node.name.rpartition(MARK)[0]
            if (own := network.nodes.get(name)) is None or not activations(own) or not all(map(is_float, own.outputs)):
                continue
            precision = placement.precisions[name]
            held = node.op_type not in NEVER_FP16 and name in (context.held | context.overflowing)
            if (node.name in network.layers and precision in self.constrained) or (held and precision == "fp32"):
                precisions[node.name] = precision
        return LayerSettings(flags, precisions, [name for name in precisions if precisions[name] == "fp32"])
