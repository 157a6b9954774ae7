"""RepVGG and its kin fold a skip into a convolution. One weight of each channel is then several times the others, and
leaves them few levels. Taken out again, the skip is a residual Add, in the form that TensorRT can fuse."""

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.graph import weights

SHARES = np.geomspace(0.25, 4, 33)
NOISE_LEFT = 0.5  # of the weights' own, above which the Add is not worth its time


def identity(matrix: np.ndarray) -> np.ndarray:
    """The weights of this shape that hand the input on."""
    _, channels, _, taps = matrix.shape
    return np.eye(channels, dtype=np.float32)[None, :, :, None] * (np.arange(taps) == taps // 2)


def may_hold_skip(node: gs.Node) -> bool:
    """Whether each value of the output has a value of the input in its place, at the centre of its window."""
    if weights.kind(node) != "conv":
        return False
    outputs, inputs, *kernel = node.inputs[1].shape
    reach = (np.array(kernel) - 1) * node.attrs.get("dilations", 1) / 2
    centred = all(size % 2 for size in kernel) and np.array_equal(node.attrs.get("pads", ()), [*reach, *reach])
    return outputs == inputs and centred and max(node.attrs.get("strides", [1])) == 1


def best_share(matrix: np.ndarray, shares: np.ndarray = SHARES) -> float | None:
    """How much of the identity to take out, if any of these leaves the weights far finer steps."""
    place = identity(matrix)[0] > 0
    diagonal, rest = matrix[0][place], np.where(place, 0, np.abs(matrix[0])).max((1, 2))
    whole, *left = np.square(np.maximum(np.abs(diagonal - np.append(0, shares)[:, None]), rest)).sum(1)
    return float(shares[np.argmin(left)]) if min(left) < NOISE_LEFT * whole else None


def holds_skip(node: gs.Node) -> bool:
    """Equalizing has brought such a layer's share to 1."""
    return may_hold_skip(node) and best_share(weights.matrix(node), np.ones(1)) is not None
