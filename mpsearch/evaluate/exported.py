"""The prepared model with the input and the outputs that `export` asks for, which is the one that is searched."""

from dataclasses import dataclass, replace

import onnx

from mpsearch.data.images import for_source
from mpsearch.data.label_output import with_label_outputs
from mpsearch.data.outputs import MaskOutput
from mpsearch.evaluate.sizes import Inputs
from mpsearch.graph.network import Feed, Network
from mpsearch.graph.pixel_input import source_signature, with_pixel_input
from mpsearch.graph.prepare import prepare
from mpsearch.graph.prequantized import KnownScales


@dataclass(frozen=True)
class Exported:
    network: Network
    known: KnownScales
    feed: Feed
    own: Network | None = None  # the model before it was made to take pixels
    labelled: tuple[MaskOutput, ...] = ()

    @classmethod
    def of(cls, model: onnx.ModelProto, inputs: Inputs, feed: Feed) -> "Exported":
        source = inputs[0].source
        if source is None or source_signature(model):
            return cls(*prepare(model, inputs, feed), feed)
        own, known = prepare(model, (source,), _for_source(feed, inputs))
        return cls(with_pixel_input(own, feed), known, feed, own)

    def with_labels(self, outputs: tuple[MaskOutput, ...]) -> "Exported":
        return replace(self, network=with_label_outputs(self.network, outputs, self.feed), labelled=outputs)

    def unnormalized(self) -> Network | None:
        """The same outputs from an input that the caller normalizes. An export alone cannot give that."""
        if self.own is None:
            return None if self.network.inputs[0].source else self.network
        feed = _for_source(self.feed, self.network.inputs)
        return with_label_outputs(self.own, self.labelled, feed) if self.labelled else self.own


def _for_source(feed: Feed, inputs: Inputs) -> Feed:
    return {entry.name: for_source(feed[entry.name], entry) for entry in inputs}
