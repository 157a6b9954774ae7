"""What a model's exporter has left about its preprocessing and its classes."""

import ast
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from mpsearch.config import yamlfile
from mpsearch.config.experiment import Input
from mpsearch.errors import InputError

PREPROCESSOR, CONFIG = "preprocessor_config.json", "config.json"


@dataclass(frozen=True)
class Hints:
    origin: str
    input: Input
    class_names: list[str] = field(default_factory=list)
    reduce_zero_label: bool = False
    detects: bool = False


def _in_order(names: dict[Any, Any]) -> list[str]:
    return [str(names[key]) for key in sorted(names, key=int)]


def _ultralytics(metadata: dict[str, str]) -> Hints:
    height, width = ast.literal_eval(metadata["imgsz"])
    resize = "crop" if metadata.get("task") == "classify" else "letterbox"
    settings = Input.model_validate({"shape": [1, 3, height, width], "resize": resize, "interpolation": "opencv"})
    return Hints("Ultralytics' metadata", settings, _in_order(ast.literal_eval(metadata["names"])), detects=True)


def _json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > yamlfile.MAX_BYTES:
        raise ValueError("it is larger than 4 MiB")
    return {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}


def _hugging_face(path: Path) -> Hints:
    given = _json(path)
    crops = given.get("do_center_crop", False)
    size = given.get("crop_size" if crops else "size") or given.get("size") or {}
    size = dict.fromkeys(("height", "width"), size) if isinstance(size, int) else size
    size = dict(zip(("width", "height"), size, strict=True)) if isinstance(size, list) else size
    settings: dict[str, Any] = {"resize": "crop" if crops else "pad" if "longest_edge" in size else "stretch"}
    if "height" in size:
        settings["shape"] = [1, 3, size["height"], size["width"]]
    settings["divide_by"] = round(1 / given.get("rescale_factor", 1 / 255), 3) if given.get("do_rescale", True) else 1
    if given.get("do_normalize", True) and "image_mean" in given:
        settings |= {"mean": given["image_mean"], "std": given.get("image_std")}
    if given.get("do_flip_channel_order"):
        settings["color"] = "bgr"
    names = _json(config).get("id2label", {}) if (config := path.with_name(CONFIG)).is_file() else {}
    reduces = given.get("do_reduce_labels", given.get("reduce_labels", False))
    return Hints(
        PREPROCESSOR, yamlfile.validate(settings, Input, base=Path(), where=str(path)), _in_order(names), reduces
    )


def find_hints(path: Path, model: onnx.ModelProto) -> Hints | None:
    """A Hugging Face repository keeps its ONNX files beside its configuration, or in onnx/."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    folders = [path.parent, *([path.absolute().parent.parent] if path.absolute().parent.name == "onnx" else [])]
    file = next((folder / PREPROCESSOR for folder in folders if (folder / PREPROCESSOR).is_file()), None)
    is_ultralytics = {"imgsz", "names", "stride"} <= metadata.keys()
    try:
        return _ultralytics(metadata) if is_ultralytics else _hugging_face(file) if file else None
    except (ValueError, TypeError, KeyError, AttributeError, SyntaxError, ArithmeticError, RecursionError) as error:
        where = f"The metadata of {path}" if is_ultralytics else f"{file}, or the {CONFIG} beside it,"
        raise InputError(f"{where} cannot be read: {error}. Fix or remove it.") from None
