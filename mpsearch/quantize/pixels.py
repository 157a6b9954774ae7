"""A picture has 8 bits already, so the layer that reads it can be INT8 without rounding it.

Normalizing gives each channel its own spacing and offset, which one scale cannot follow. So the layer undoes both
before it quantizes, and takes them into its weights and bias.
"""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.graph import weights
from mpsearch.graph.editor import Editor, ints

MAX_CHANNELS = 4
MIN_LEVELS = 16  # fewer could be evenly spaced by chance


def may_read_pixels(node: gs.Node) -> bool:
    explicit = node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return weights.kind(node) == "conv" and node.inputs[1].shape[1] <= MAX_CHANNELS and explicit


@dataclass(frozen=True)
class Pixels:
    """value = centre + level * step in each channel, for levels from -128 to 127"""

    steps: np.ndarray
    centres: np.ndarray

    @classmethod
    def find(cls, rows: np.ndarray) -> "Pixels | None":
        """`rows` holds values as (positions, channels), with each channel's extremes among them."""
        steps, centres = [], []
        for values in map(np.unique, rows.astype(float).T):
            if len(values) < MIN_LEVELS or not np.isfinite(values).all():
                return None
            count = round((values[-1] - values[0]) / np.diff(values).min())
            step = (values[-1] - values[0]) / count
            levels = (values - values[0]) / step
            padding = round(-values[0] / step)  # its level has to be in range too
            low, high = min(padding, 0), max(padding, count)
            if high - low > 255 or np.abs(levels - np.rint(levels)).max() > 0.05:
                return None
            steps.append(step)
            centres.append(values[0] + step * ((low + high + 1) // 2))
        return cls(np.array(steps), np.array(centres))

    @property
    def scale(self) -> float:
        """The spacing that all channels are brought to: a power of two, which FP16 holds exactly."""
        return float(2 ** np.rint(np.log2(self.steps.mean())))

    @property
    def stretch(self) -> np.ndarray:
        """What each channel is divided by, and its weights are multiplied by."""
        return (self.steps / self.scale).astype(np.float32)

    def restore(self, editor: Editor, node: gs.Node) -> gs.Variable:
        """The layer's input as level * scale. The layer gives up its padding, which has to come before the offset."""
        name, tensor, pads = node.name, node.inputs[0], node.attrs.pop("pads", ())
        if any(pads):
            half = len(pads) // 2
            tensor = editor.op(name, "Pad", tensor, ints(0, 0, *pads[:half], 0, 0, *pads[half:]))
        ones = np.ones_like(self.stretch)
        numbers = (1 / self.stretch, 0 * ones, self.centres.astype(np.float32), ones)
        restored = editor.op(name, "BatchNormalization", tensor, *numbers, epsilon=0.0)  # both steps in one pass
        restored.dtype = np.float32
        return restored

    def offset(self, matrix: np.ndarray) -> np.ndarray:
        """What the stretched weights make of the centres that `restore` takes away."""
        return (matrix[0].sum(2) @ (self.centres / self.stretch)).astype(np.float32)
