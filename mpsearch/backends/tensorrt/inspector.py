"""Reads the engine inspector's JSON, as TensorRT 8.5 to 11 and TensorRT-RTX write it."""

import re
from collections.abc import Mapping
from typing import Any

from mpsearch.backends.interface import Kernel

# 11 and RTX give a type's name. Earlier ones may give a sentence, such as "Row major linear FP32".
TYPES = {
    "fp8": "fp8|e4m3",
    "uint8": "uint8",
    "int8": "int8",
    "bf16": "bf16|bfloat16",
    "fp16": "fp16|half",
    "fp32": "fp32|float",
    "int32": "int32",
    "int64": "int64",
    "int4": "int4",
    "fp4": "fp4",
    "bool": "bool",
}
# A generated kernel is named after its steps, three or four letters each. These only move, scale or retype values.
MOVING_STEPS = re.compile(r"__myl_(Cast?|Move?|Tran?|Resh?|Conc?|Slic?|Repl?|Mul|Div|Roun?|Minm?|Maxm?)+(_|$)")


def names_within(kernel: str) -> tuple[str, ...]:
    """Before 8.6 there is no metadata, but a kernel's name joins those of its nodes, or names the tensor it copies."""
    text = re.sub(r"^Reformatting CopyNode for \w+ Tensor \d+ to ", "", kernel)
    if ends := re.fullmatch(r"\{ForeignNode\[(.*)\]\}", text):
        text = ends[1].replace("...", " + ")
    text = re.sub(r"\(Unnamed Layer\* \d+\) \[\w+\]", "", text)
    pointwise = "PWN(" in text
    parts = re.split(r" \+ | \|\| |PWN\(|, " if pointwise else r" \+ | \|\| ", text)
    names = (re.sub(r"(_clone_\d+)*( copy)?$", "", part.rstrip(")") if pointwise else part) for part in parts)
    return tuple(dict.fromkeys(filter(None, names)))


def onnx_names(metadata: str) -> tuple[str, ...]:
    names = re.findall(r"\[ONNX Layer: (.*?)\](?=[\x00-\x1f]*\[ONNX Layer: |[\x00-\x1f]*$)", metadata)
    return tuple(dict.fromkeys(names))


def _types(tensors: list[dict[str, Any]]) -> tuple[str, ...]:
    texts = (str(t.get("Datatype") or t.get("Format/Datatype") or t.get("Type") or "").lower() for t in tensors)
    return tuple(next((name for name, words in TYPES.items() if re.search(words, text)), "") for text in texts)


def read(information: Mapping[str, Any], times: Mapping[str, float] = {}) -> list[Kernel]:
    """An engine built without detailed profiling verbosity lists names only, and its kernels have no `op`."""
    kernels = []
    for layer in information["Layers"]:
        if isinstance(layer, str):
            kernels.append(Kernel(layer, "", ms=times.get(layer)))
            continue
        name, op = layer["Name"], layer.get("LayerType", "")
        constants = sorted(layer.get("Constants", []), key=lambda tensor: -len(tensor.get("Dimensions", ())))
        constants = [layer["Weights"]] if layer.get("Weights", {}).get("Count") else constants
        inputs, outputs = _types(layer.get("Inputs", [])), _types(layer.get("Outputs", []))
        sources = onnx_names(layer["Metadata"]) if layer.get("Metadata") else ()
        moves = bool(MOVING_STEPS.match(name)) and (set(inputs) != set(outputs) or not sources)
        conversion = op in ("Reformat", "Cast") or moves or name.startswith("Reformatting CopyNode")
        if "Metadata" not in layer or (not sources and not name.startswith("_")):
            sources = names_within(name)
        kernels.append(Kernel(name, op, sources, inputs, _types(constants[:1]), outputs, conversion, times.get(name)))
    return kernels
