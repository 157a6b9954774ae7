"""Small pictures of the images on which the winner differs most from FP32."""

import base64
import colorsys
import io
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image

from mpsearch.data.images import swap_colours
from mpsearch.data.samples import Samples
from mpsearch.evaluate.metrics.interface import Change

WIDTH = 400
PALETTE = np.array([colorsys.hsv_to_rgb(0.58 + n * 0.618, 0.55, 0.9 - 0.25 * (n % 3 == 0)) for n in range(1025)]) * 255


def _encode(pixels: np.ndarray, kind: str) -> str:
    image, buffer = Image.fromarray(pixels.astype(np.uint8)), io.BytesIO()
    image.thumbnail((WIDTH, WIDTH), Image.Resampling.BILINEAR if kind == "jpeg" else Image.Resampling.NEAREST)
    image.save(buffer, kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _photo(samples: Samples, index: int) -> str | None:
    entry = samples.inputs[0]
    if entry.image is None:
        return None
    values = samples.load(index, 0).astype(np.float32)
    values = (swap_colours(values, entry) if entry.settings.color == "bgr" else values)[0]
    values = (values if entry.channels_last else values.transpose(1, 2, 0))[..., : 3 if entry.image[0] >= 3 else 1]
    return _encode(
        np.broadcast_to(255 * (values - values.min()) / (np.ptp(values) or 1), (*values.shape[:2], 3)), "jpeg"
    )


def worst_images(samples: Samples, changes: Sequence[Change]) -> list[dict[str, Any]]:
    rows = []
    for index, output, reference, mask in changes:
        share = float(np.mean(mask != reference))
        # Of a volume's slices, or of a multilabel output's channels, the one that changed most is shown.
        shape = (-1, mask.shape[-2] // output.depth, mask.shape[-1])
        plane = (mask != reference).reshape(shape).sum((1, 2)).argmax()
        mask, reference = mask.reshape(shape)[plane], reference.reshape(shape)[plane]
        changed = mask != reference
        if changed.any():
            rows.append(
                {
                    "name": PurePath(samples.names[index]).name,
                    "output": output.name,
                    "changed": share,
                    "image": _photo(samples, index),
                    "fp32": _encode(PALETTE.take(reference, 0, mode="wrap"), "png"),
                    "best": _encode(PALETTE.take(mask, 0, mode="wrap"), "png"),
                    "difference": _encode(np.where(changed[..., None], [214, 39, 40], 240), "png"),
                }
            )
    return rows
