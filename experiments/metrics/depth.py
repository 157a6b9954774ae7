"""Depth error as a metric class. See depth.yaml."""

import numpy as np
from PIL import Image


class AbsRel:
    """The mean of |predicted - true| / true over all pixels that have a depth.

    A label is a .npy file in metres or a 16-bit PNG in millimetres, with 0 where the depth is not known.
    """

    higher_is_better = False

    def measure(self, outputs, sample):
        if sample.label_path is None:
            return 0.0, 0
        is_array = sample.label_path.suffix == ".npy"
        true = np.load(sample.label_path) if is_array else np.asarray(Image.open(sample.label_path)) / 1000
        (depth,) = outputs.values()
        predicted = Image.fromarray(depth.squeeze().astype(np.float32)).resize(true.shape[::-1], Image.BILINEAR)
        known = true > 0
        return float(np.sum(np.abs(np.asarray(predicted) - true)[known] / true[known])), int(known.sum())

    def score(self, records):
        errors, pixels = np.sum(records, axis=0)
        return errors / pixels
