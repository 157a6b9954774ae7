"""The preprocessing that a Paddle export lists in its deploy.yaml or inference.yml. Each step is followed, or refused
by its name."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mpsearch.config import yamlfile
from mpsearch.config.experiment import Input
from mpsearch.errors import InputError

FILES = ("deploy.yaml", "inference.yml")
MAX_DISTORTION = 0.06  # of the aspect ratio: what rounding to a multiple of 32 does to a usual size
Size = tuple[int, int]  # width and height
Step = tuple[str, Mapping[str, Any]]
# The options of each step that are understood, or that do not change a picture.
OPTIONS = {
    "Normalize": {"mean", "std"},
    "NormalizeImage": {"mean", "std", "scale", "order", "channel_num"},
    "DecodeImage": {"img_mode", "channel_first", "to_rgb"},
    "ToCHWImage": set(),
    "DetLabelEncode": set(),
    "KeepKeys": {"keep_keys"},
    "Resize": {"target_size", "keep_ratio", "size_divisor", "interp"},
    "ResizeByShort": {"short_size", "max_size"},
    "ResizeByLong": {"long_size"},
    "LimitLong": {"max_long", "min_long"},
    "Padding": {"target_size", "im_padding_value", "label_padding_value"},
    "DetResizeForTest": {"image_shape", "keep_ratio", "resize_long", "limit_side_len", "limit_type", "max_side_limit"},
}
SIZING = ("Resize", "ResizeByShort", "ResizeByLong", "LimitLong", "Padding", "DetResizeForTest")
CURE = "Set both input.shape and input.resize (such as stretch or pad) to what you deploy with, which replaces it."


def read_transforms(path: Path, sizes: Sequence[Size], wanted: Size | None, *, replaced: bool) -> Input:
    """`sizes` are the pictures', and `wanted` is the input's if the user or the model fixes it. With `replaced`, the
    user has said how pictures get there, and only the colours are read."""
    content = yamlfile.read(path)[0]
    try:
        steps = _steps(content)
        for name, options in () if replaced else steps:
            if name not in OPTIONS:
                raise InputError(f"{path} has the step {name}, which mpsearch cannot follow. {CURE}")
            if unknown := sorted(options.keys() - OPTIONS[name]):
                raise InputError(f"{path} has {name} with {unknown[0]}, which mpsearch cannot follow. {CURE}")
        settings = _colours(steps)
        sizing = [step for step in steps if step[0] in SIZING]
        if sizing and not replaced and (size := _size(path, sizing, sizes, wanted)):
            settings["shape"] = [1, 3, size[1], size[0]]
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError):
        if replaced and path.name != FILES[0]:
            return Input()
        raise InputError(
            f"{path} has no Deploy.transforms or PreProcess.transform_ops as Paddle writes them. Fix or remove it."
        ) from None
    return yamlfile.validate(settings, Input, base=path.parent, where=str(path))


def _steps(content: Mapping[str, Any]) -> list[Step]:
    """PaddleSeg names a step by its `type`, and PaddleOCR by the one key above its options."""
    if "Deploy" in content:
        pairs = [(step["type"], step) for step in content["Deploy"]["transforms"]]
    else:
        pairs = [pair for step in content["PreProcess"]["transform_ops"] for pair in step.items()]
    return [
        (str(name), {key: value for key, value in (options or {}).items() if key != "type" and value is not None})
        for name, options in pairs
    ]


def _is_true(text: str) -> bool:
    return {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}[text.lower()]


def _colours(steps: Sequence[Step]) -> dict[str, Any]:
    settings: dict[str, Any] = {"divide_by": 1}
    for name, options in steps:
        if name == "Normalize":
            settings |= {"divide_by": 255, "mean": options.get("mean", 0.5), "std": options.get("std", 0.5)}
        elif name == "NormalizeImage":
            above, _, below = options.get("scale", "1/255").partition("/")
            settings["divide_by"] = round(float(below or 1) / float(above), 3)
            settings["mean"] = options.get("mean", (0.485, 0.456, 0.406))
            settings["std"] = options.get("std", (0.229, 0.224, 0.225))
        elif name == "DecodeImage":
            settings["color"] = options.get("img_mode", "rgb") if _is_true(options.get("to_rgb", "true")) else "bgr"
    return settings


def _size(path: Path, steps: Sequence[Step], sizes: Sequence[Size], wanted: Size | None) -> Size | None:
    """The one size to which stretching does what these steps do."""
    label = " and ".join(map(_label, steps))
    ends = {}
    starts: Sequence[Size | None] = sizes or (None,)
    for start in starts:
        size: Size | None = start
        for name, options in steps:
            if str(options.get("interp", "LINEAR")).upper() != "LINEAR":
                raise InputError(f"{path} has {name} with interp: {options['interp']}, and not LINEAR. {CURE}")
            before, size = size, _resized(name, options, size)
            if name == "Padding" and size != before:
                raise InputError(f"{path} has Padding, which adds bars that mpsearch cannot reproduce. {CURE}")
        ends[start] = size
    if not all(map(_keeps_ratio, steps)):  # all pictures are stretched alike from there on
        return next(iter(ends.values()))
    if wanted is None:
        (first, *others) = set(ends.values())
        if first is None or others:
            raise InputError(f"{path} has {label}, which gives each picture a size of its own. {CURE}")
        return first
    for start, end in ends.items():
        if start and end != wanted and abs(math.log(start[0] / start[1] * wanted[1] / wanted[0])) > MAX_DISTORTION:
            raise InputError(
                f"{path} has {label}, which keeps the aspect ratio, but a {start[0]}x{start[1]} picture would be "
                f"stretched to the input's {wanted[0]}x{wanted[1]}. {CURE}"
            )
    return None


def _keeps_ratio(step: Step) -> bool:
    name, options = step
    if name == "Resize" or (name == "DetResizeForTest" and "image_shape" in options):
        return _is_true(options.get("keep_ratio", "false"))
    return True


def _label(step: Step) -> str:
    name, options = step
    return f"{name} with keep_ratio" if "keep_ratio" in options else name


def _resized(name: str, options: Mapping[str, Any], size: Size | None) -> Size | None:
    """What a step makes of a picture's size, or None where that is not known."""
    if name == "Padding":
        width, height = map(int, options["target_size"])
        return width, height
    if name == "DetResizeForTest":  # PaddleOCR and PaddleX read its limits differently
        if _keeps_ratio((name, options)):
            return None
        height, width = map(int, options["image_shape"])
        return width, height
    if name == "Resize":
        width, height = map(int, options.get("target_size", (512, 512)))
        if _keeps_ratio((name, options)):
            if size is None:
                return None
            width, height = _scaled(size, min(max(width, height) / max(size), min(width, height) / min(size)))
        unit = int(options.get("size_divisor", 1))
        return math.ceil(width / unit) * unit, math.ceil(height / unit) * unit
    if size is None:
        return None
    if name == "ResizeByShort":
        short = min(int(options["short_size"]), int(float(options.get("max_size", 1e10)) / max(size) * min(size)))
        return _scaled(size, short / min(size))
    if name == "ResizeByLong":
        return _scaled(size, int(options["long_size"]) / max(size))
    long = min(max(max(size), int(options.get("min_long", 0))), int(options.get("max_long", 2**31)))
    return _scaled(size, long / max(size))


def _scaled(size: Size, factor: float) -> Size:
    return round(size[0] * factor), round(size[1] * factor)
