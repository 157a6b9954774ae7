"""Reads a model's output as a mask: logits, probabilities, sigmoid channels or labels, channels first or last, of a
picture or a volume."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.data import iou
from mpsearch.errors import InputError
from mpsearch.graph.editor import producer
from mpsearch.graph.inputs import batch_size
from mpsearch.graph.network import Network

# What may lie between a model's class scores and its output.
DECODING = frozenset(
    {"ArgMax", "Softmax", "LogSoftmax", "Sigmoid", "Greater", "GreaterOrEqual", "Cast", "Identity"}
    | {"Resize", "Squeeze", "Unsqueeze", "Transpose", "Reshape"}
)
THRESHOLDS = frozenset({"Greater", "GreaterOrEqual"})
MAX_CLASSES = 1024
UNKNOWN_CLASSES = 255


@dataclass(frozen=True)
class MaskOutput:
    name: str
    height: int  # the slices of a volume lie one below the other
    width: int
    classes: int
    channels: int
    channels_last: bool
    threshold: float | None  # for channels that each say yes or no
    depth: int = 1
    multilabel: bool = False  # then each channel is a class, and there is none for the background

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its labels."""
        return (self.channels, self.height, self.width) if self.multilabel else (self.height, self.width)

    @property
    def levels(self) -> int:
        """How many values a label can have. In a true mask, the next one means "ignore"."""
        return 2 if self.multilabel else self.classes

    def planes(self, values: np.ndarray) -> np.ndarray:
        """One image's values as (channels, height, width)."""
        if self.channels_last:
            return values.reshape(self.height, self.width, -1).transpose(2, 0, 1)
        return values.reshape(-1, self.height, self.width)

    def labels(self, values: np.ndarray) -> np.ndarray:
        """The mask of one image."""
        dtype, planes = np.min_scalar_type(self.levels), self.planes(values)
        if self.threshold is not None:
            return (planes > self.threshold).astype(dtype).reshape(self.shape)
        if self.channels == 1:
            return planes[0].clip(0, self.classes - 1).astype(dtype)
        if self.channels_last:
            return planes.argmax(0).astype(dtype)
        # argmax over the first axis is several times slower than these three passes. The first maximum wins in both.
        countdown = np.arange(self.channels - 1, -1, -1, dtype=dtype)[:, None, None]
        return (self.channels - 1 - ((planes == planes.max(0)) * countdown).max(0)).astype(dtype)

    def count(self, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return iou.count_planes(truth, predicted) if self.multilabel else iou.count(truth, predicted, self.classes)

    def sized_as(self, values: np.ndarray) -> "MaskOutput":
        """This output at another input size, where it gave these values."""
        has_channels = self.channels_last and values.shape[-1] == self.channels
        *rest, height, width = values.shape[:-1] if has_channels else values.shape
        depth = rest[-1] if self.depth > 1 else 1
        return replace(self, height=depth * height, width=width, depth=depth)


def decoding(tensor: gs.Tensor) -> list[gs.Node]:
    """The nodes that turn class scores into this output, last first."""
    nodes = []
    while (node := producer(tensor)) and node.op in DECODING:
        nodes.append(node)
        tensor = node.inputs[0]
    return nodes


def _layout(network: Network, tensor: gs.Tensor, values: np.ndarray) -> tuple[int, tuple[int, ...], bool]:
    """The channels, the extent and whether channels come last: the reading that is most like the input's shape."""
    entry = max(network.inputs, key=lambda entry: len(entry.shape.opt))
    shape = values.shape[1:] if values.ndim > 2 and len(values) == batch_size(network.inputs) else values.shape

    def distortion(layout: tuple[int, tuple[int, ...], bool]) -> float:
        _, extent, last = layout
        scales = [math.log(own / given) for own, given in zip(extent[::-1], entry.extent[::-1], strict=False)]
        # Where two readings fit alike, the output has the input's layout and as many dimensions.
        return float(np.ptp(scales)) + 0.01 * (last != entry.channels_last) + 0.02 * (len(extent) != len(entry.extent))

    layouts = [(1, shape, False)]
    if shape:
        layouts += [(shape[0], shape[1:], False), (shape[-1], shape[:-1], True)]
    layouts = [
        layout
        for layout in layouts
        if len(layout[1]) in (2, max(2, len(entry.extent))) and min(layout[1]) > 1 and distortion(layout) < math.log(3)
    ]
    if not layouts or min(layouts, key=distortion)[0] > MAX_CLASSES or tensor.name in network.varying_shapes:
        raise InputError(
            f"The output '{tensor.name}' has shape {list(values.shape)}, which is not a mask or scores for up to "
            f"{MAX_CLASSES} classes. Say what it is, with outputs: {{{tensor.name}: values}} (or keep, or drop), or "
            "set metric: similarity, or name your own function."
        )
    return min(layouts, key=distortion)


def mask_output(network: Network, tensor: gs.Tensor, values: np.ndarray, *, multilabel: bool = False) -> MaskOutput:
    """`values` is what FP32 gave for one batch."""
    channels, (*rest, height, width), last = _layout(network, tensor, values)
    steps = {node.op: node for node in decoding(tensor)}
    classes, threshold = channels, None
    if multilabel or (channels == 1 and not holds_labels(tensor, values)):
        unit = values.min() >= 0 and values.max() <= 1
        classes, threshold = channels if multilabel else 2, 0.5 if unit or "Sigmoid" in steps else 0.0
    elif channels == 1 and "ArgMax" in steps:
        classes = network.shapes[steps["ArgMax"].inputs[0].name][steps["ArgMax"].attrs.get("axis", 0)]
    elif channels == 1:
        classes = max(UNKNOWN_CLASSES, int(values.max()) + 1)
    if classes > MAX_CLASSES:
        raise InputError(
            f"The output '{tensor.name}' holds labels up to {classes - 1}, past the limit of {MAX_CLASSES} classes. "
            f"If they are not classes, set outputs: {{{tensor.name}: values}}."
        )
    depth = math.prod(rest)
    return MaskOutput(tensor.name, depth * height, width, classes, channels, last, threshold, depth, multilabel)


def holds_labels(tensor: gs.Tensor, values: np.ndarray) -> bool:
    steps = {node.op for node in decoding(tensor)}
    return "ArgMax" in steps or (values.dtype.kind in "iu" and not steps & THRESHOLDS)
