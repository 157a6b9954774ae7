"""The user's model, as it came."""

import io
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from mpsearch.errors import InputError
from mpsearch.files import digest
from mpsearch.graph import paddle
from mpsearch.graph.session import reason

MAX_BYTES = 2**31 - 2**26  # what one protobuf holds, less room for our additions
MAX_NODES = 50_000
MIN_OPSET = 7


@dataclass(frozen=True)
class Source:
    name: str
    model: onnx.ModelProto
    sha256: str


def opset(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def load_source(given: Path | onnx.ModelProto) -> Source:
    if isinstance(given, onnx.ModelProto):
        name, model, sha256 = "model", given, digest(given.SerializeToString())
    else:
        name, (model, sha256) = given.stem, _read(paddle.convert(given) if paddle.is_export(given) else given)
    if not model.graph.output:
        raise InputError(f"{name} is not an ONNX model: it has no outputs. Export it again.")
    if len(model.graph.node) > MAX_NODES:
        raise InputError(f"{name} has {len(model.graph.node):,} nodes, past the limit of {MAX_NODES:,}.")
    if opset(model) < MIN_OPSET:
        raise InputError(f"{name} uses opset {opset(model)}. Export it with opset {MIN_OPSET} or later.")
    return Source(name, model, sha256)


def _read(path: Path) -> tuple[onnx.ModelProto, str]:
    if not path.is_file():
        raise InputError(f"The model {path} does not exist. Paths are relative to the experiment file.")
    too_large = InputError(f"{path} is larger than {MAX_BYTES / 2**30:.1f} GiB with its weights, which is the limit.")
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    content = path.read_bytes()
    try:
        model = onnx.load(io.BytesIO(content), load_external_data=False)
        outside = {
            path.parent / external_data_helper.ExternalDataInfo(tensor).location
            for tensor in model.graph.initializer
            if external_data_helper.uses_external_data(tensor)
        }
        if sum(file.stat().st_size for file in outside) > MAX_BYTES:
            raise too_large
        onnx.load_external_data_for_model(model, str(path.parent))
    except DecodeError:
        raise InputError(f"{path} is not an ONNX model, or is cut short. Export or copy it again.") from None
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} keeps its weights in a file that cannot be read: {reason(error)}") from None
    return model, digest(model.SerializeToString() if outside else content)
