"""Reads a model's output as a mask: logits, probabilities, one sigmoid channel or labels, channels first or last."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.errors import InputError
from mpsearch.model.graph import producer
from mpsearch.model.inputs import batch_size
from mpsearch.model.network import Network

# What may lie between a model's class scores and its output.
DECODING = frozenset(
    {"ArgMax", "Softmax", "LogSoftmax", "Sigmoid", "Greater", "GreaterOrEqual", "Cast", "Identity"}
    | {"Resize", "Squeeze", "Unsqueeze", "Transpose", "Reshape"}
)
MAX_CLASSES = 1024
UNKNOWN_CLASSES = 255


@dataclass(frozen=True)
class MaskOutput:
    name: str
    height: int
    width: int
    classes: int
    channels: int
    channels_last: bool
    threshold: float | None  # for a single channel of scores

    def labels(self, values: np.ndarray) -> np.ndarray:
        """The mask of one image."""
        dtype = np.min_scalar_type(self.classes)
        if self.channels == 1:
            flat = values.reshape(self.height, self.width)
            return (flat.clip(0, self.classes - 1) if self.threshold is None else flat > self.threshold).astype(dtype)
        if self.channels_last:
            return values.reshape(self.height, self.width, -1).argmax(2).astype(dtype)
        # argmax over the first axis is several times slower than these three passes. The first maximum wins in both.
        planes = values.reshape(-1, self.height, self.width)
        countdown = np.arange(self.channels - 1, -1, -1, dtype=dtype)[:, None, None]
        return (self.channels - 1 - ((planes == planes.max(0)) * countdown).max(0)).astype(dtype)


def decoding(tensor: gs.Tensor) -> list[gs.Node]:
    """The nodes that turn class scores into this output, last first."""
    nodes = []
    while (node := producer(tensor)) and node.op in DECODING:
        nodes.append(node)
        tensor = node.inputs[0]
    return nodes


def mask_output(network: Network, tensor: gs.Tensor, values: np.ndarray) -> MaskOutput:
    """`values` is what FP32 gave for one batch."""
    entry = max(network.inputs, key=lambda entry: len(entry.shape.opt))
    shape = values.shape[1:] if values.ndim > 2 and len(values) == batch_size(network.inputs) else values.shape
    picture = entry.image[1:] if entry.image else entry.shape.opt[-2:]

    def distortion(layout: tuple[int, int, int, bool]) -> float:
        return abs(math.log(layout[1] / layout[2] * picture[-1] / picture[0])) + 0.01 * (
            layout[3] != entry.channels_last
        )

    layouts = [(1, shape[0], shape[1], False)] if len(shape) == 2 else []
    if len(shape) == 3:
        layouts = [(shape[0], shape[1], shape[2], False), (shape[2], shape[0], shape[1], True)]
    layouts = [layout for layout in layouts if min(layout[1:3]) > 1 and distortion(layout) < math.log(3)]
    if not layouts or min(layouts, key=distortion)[0] > MAX_CLASSES:
        raise InputError(
            f"The output '{tensor.name}' has shape {list(values.shape)}, which is not a mask or scores for up to "
            f"{MAX_CLASSES} classes. For such a model set metric: similarity, or name your own function."
        )
    channels, height, width, last = min(layouts, key=distortion)
    steps = {node.op: node for node in decoding(tensor)}
    classes, threshold = channels, None
    if channels == 1 and "ArgMax" in steps:
        classes = network.shapes[steps["ArgMax"].inputs[0].name][steps["ArgMax"].attrs.get("axis", 0)]
    elif channels == 1 and values.dtype.kind in "iu" and not steps.keys() & {"Greater", "GreaterOrEqual"}:
        classes = max(UNKNOWN_CLASSES, int(values.max()) + 1)
    elif channels == 1:
        unit = values.min() >= 0 and values.max() <= 1
        classes, threshold = 2, 0.5 if unit or "Sigmoid" in steps else 0.0
    return MaskOutput(tensor.name, height, width, classes, channels, last, threshold)
