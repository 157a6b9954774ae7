"""What a runtime wants of a plan. The worker's runtime picks its backend, and sends it to the search."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import onnx
import onnx_graphsurgeon as gs

from mpsearch.backends.interface import BuildSpec
from mpsearch.backends.writer import FloatWriter
from mpsearch.config.experiment import Calibration
from mpsearch.config.plan import Plan, Precision
from mpsearch.graph.editor import activations, export
from mpsearch.graph.inputs import ModelInput
from mpsearch.graph.network import Network
from mpsearch.graph.opset import lower
from mpsearch.graph.weights import Kind
from mpsearch.quantize.capabilities import Capabilities, QuantizerConfig, Scheme
from mpsearch.quantize.context import QuantizationContext
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import CalibrationTable


@dataclass(frozen=True)
class Backend(ABC):
    scheme: Scheme
    slow_builds: bool = False  # it times kernels as it builds, which takes far longer than scoring the result
    baseline: ClassVar[Precision] = "fp32"  # what users get for free, and speed-ups are stated against
    writer: ClassVar[type[FloatWriter]]
    # Choices that change speed and not the plan, each with the operator that it concerns. The search times them.
    options: ClassVar[Mapping[str, str]] = {}
    off_by_default: ClassVar[frozenset[str]] = frozenset()
    only_in_fp16: ClassVar[frozenset[str]] = frozenset()
    noisy: ClassVar[tuple[str, ...]] = ()  # options whose rounding can cost more of the budget than they are worth
    quiet: ClassVar[tuple[str, ...]] = ()  # options that cost time, and are taken only for the noise that they spare

    @abstractmethod
    def configs(self, precision: Precision, kind: Kind) -> list[QuantizerConfig]:
        """The ways to probe for an 8-bit layer of this kind, the best first."""

    @abstractmethod
    def propagates(self, context: QuantizationContext, node: gs.Node) -> bool: ...

    def quantized_inputs(self, context: QuantizationContext, node: gs.Node) -> list[gs.Tensor]:
        return activations(node)

    def trusts(self, precision: Precision, kind: Kind, config: QuantizerConfig) -> bool:
        """Stands in for the probe when building for a device that is not here."""
        return config == QuantizerConfig()

    @property
    def default_options(self) -> frozenset[str]:
        return frozenset(self.options) - self.off_by_default

    def concerns(self, option: str, node: gs.Node) -> bool:
        return node.op == self.options[option]

    def options_for(self, network: Network) -> list[str]:
        return [option for option in self.options if any(self.concerns(option, node) for node in network.graph.nodes)]

    def write(self, context: QuantizationContext, plan: Mapping[str, Precision]) -> onnx.ModelProto:
        """The plan as a graph. The same arguments give the same bytes."""
        placement = context.place(plan)
        if self.scheme.weakly_typed:
            placement = replace(placement, float_types=dict.fromkeys(placement.float_types, "fp32"))
        writer = self.writer(context, placement)
        for node in list(writer.editor.graph.nodes):
            writer.write(node)
        lower(writer.editor, self.scheme.opset, self.scheme.missing)
        return export(writer.editor.tidy())

    def lower(self, context: QuantizationContext, plan: Mapping[str, Precision]) -> BuildSpec:
        # The all-FP32 plan is the answer when nothing else is accurate enough, so it has to be exact.
        tf32 = context.capabilities.plain or set(plan.values()) != {"fp32"}
        return replace(self.as_it_is(self.write(context, plan), context.network.inputs), tf32=tf32)

    def as_it_is(self, model: onnx.ModelProto, inputs: Sequence[ModelInput]) -> BuildSpec:
        """For any ONNX file."""
        values = {entry.name: entry.settings.values for entry in inputs if entry.settings.values}
        return BuildSpec(model.SerializeToString(), {entry.name: entry.shape for entry in inputs}, values=values)

    def plain(self, network: Network, precision: Precision) -> tuple[QuantizationContext, Plan]:
        """What users get for free: the model as it is, all in one float type, with no care for overflow."""
        scales = Scales(network, CalibrationTable(), Calibration(), self.scheme)
        context = QuantizationContext(scales, Capabilities(self, fp16=True, plain=True))
        return context, Plan(dict.fromkeys(network.layers, precision))
