"""What each output means: as the experiment says, or as the graph and FP32's values make certain. The rest is asked."""

import itertools
import re
from collections.abc import Collection, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.config.experiment import OutputKind
from mpsearch.data import iou
from mpsearch.data.outputs import THRESHOLDS, MaskOutput, decoding, holds_labels, mask_output
from mpsearch.errors import InputError
from mpsearch.graph.inputs import batch_size, one_image
from mpsearch.graph.network import Feed, Network

MAX_ODD_PIXELS = 0.02  # the share at which classes that exclude each other may seem not to
SAME_ANSWER = 0.6  # agreement beyond chance above which two outputs are two heads for one task
AUXILIARY = re.compile(r"(?<![a-z])aux", re.IGNORECASE)


def mask_outputs(
    network: Network, fp32: Feed, kinds: Mapping[str, OutputKind], masked: Collection[str]
) -> tuple[MaskOutput, ...]:
    """The outputs that are scored by their IoU. Those in `masked` have true masks."""
    first = one_image(fp32, 0, batch_size(network.inputs))
    outputs = []
    for tensor in network.graph.outputs:
        kind = kinds.get(tensor.name)
        if kind is None:
            output = mask_output(network, tensor, fp32[tensor.name])
            kind = _recognized(output, tensor, first[tensor.name], has_masks=tensor.name in masked)
        if kind in ("classes", "multilabel"):
            outputs.append(mask_output(network, tensor, fp32[tensor.name], multilabel=kind == "multilabel"))
    for main, other in itertools.permutations(outputs, 2):
        if other.name not in kinds and other.name not in masked and _repeats(other, main, first, masked):
            raise InputError(
                f"The output '{other.name}' may be a second head for the classes of '{main.name}', used only in "
                f"training. Say what it is: outputs: {{{other.name}: drop}} removes it, keep exports it unscored, and "
                "classes holds it to the budget."
            )
    return tuple(outputs)


def _recognized(output: MaskOutput, tensor: gs.Tensor, values: np.ndarray, *, has_masks: bool) -> OutputKind:
    steps = {node.op for node in decoding(tensor)}
    yes_or_no = bool(steps & {"Sigmoid", *THRESHOLDS}) or values.dtype == bool
    if output.channels == 1:
        if yes_or_no or has_masks or holds_labels(tensor, values):
            return "classes"
        raise InputError(
            f"The output '{output.name}' has one channel, with neither a Sigmoid nor masks, so it may be a mask or a "
            f"quantity such as depth. Say which: outputs: {{{output.name}: classes}} or {{{output.name}: values}}."
        )
    if steps & {"Softmax", "LogSoftmax"}:
        return "classes"
    if yes_or_no and not has_masks:
        return "multilabel"
    planes = output.planes(values)
    # Masks say that there is one class a pixel, and then only channels that both say yes speak against it.
    odd = np.mean((planes > 0.5).sum(0) > 1 if has_masks else np.abs(planes.sum(0) - 1) > 0.1)
    if values.min() >= 0 and values.max() <= 1 and odd > MAX_ODD_PIXELS:
        raise InputError(
            f"The output '{output.name}' lies between 0 and 1, but its channels do not add up to 1 at {odd:.0%} of "
            f"the pixels. Say what it is: outputs: {{{output.name}: multilabel}} for a yes or no in each channel, "
            "classes for one class a pixel, or values."
        )
    return "classes"


def _repeats(other: MaskOutput, main: MaskOutput, values: Feed, masked: Collection[str]) -> bool:
    """Whether `other` looks like a training-time head beside `main`."""
    if (other.classes, other.multilabel) != (main.classes, main.multilabel):
        return False
    if main.name in masked or AUXILIARY.search(other.name):
        return True
    if AUXILIARY.search(main.name):
        return False
    labels = [output.labels(values[output.name]) for output in (main, other)]
    return iou.kappa(iou.count_resized(labels[0], labels[1], main.levels)) > SAME_ANSWER
