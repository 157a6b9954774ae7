"""The precision that each layer of an engine or an ONNX file really has."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx

from mpsearch.backends.interface import Kernel, type_name
from mpsearch.config.experiment import Input, Target
from mpsearch.config.registry import RUNTIMES
from mpsearch.errors import BuildError, InputError
from mpsearch.evaluate import jobs
from mpsearch.evaluate.choose import engine_target, open_worker
from mpsearch.graph.editor import SEARCHABLE
from mpsearch.graph.inputs import random_feed, resolve_inputs
from mpsearch.graph.source import load_source

SIGNATURE = b"trt"  # a serialized engine starts with a letter and this
CONVERTING = ("QuantizeLinear", "DequantizeLinear", "Cast")


def inspect(
    path: str | os.PathLike[str],
    *,
    profile: bool = False,
    target: str | None = None,
    shape: tuple[int, ...] | None = None,
) -> list[Kernel]:
    """A row for each kernel of an engine, or for each node of an ONNX file as it is written.

    With `profile` or `target`, an ONNX file is built first, at `shape` if it is dynamic, and the rows are the kernels
    that the runtime made of it. `profile` adds their times.
    """
    file = Path(path)
    if not file.is_file():
        raise InputError(f"{file} is not a file. Name an engine or an ONNX model.")
    if target not in (None, "auto", *RUNTIMES):
        raise InputError(f"'{target}' is not a target. Use one of auto, {', '.join(RUNTIMES)}.")
    with file.open("rb") as stream:
        is_engine = stream.read(4)[1:] == SIGNATURE or file.suffix.lower() in (".engine", ".plan", ".trt")
    feed: dict[str, np.ndarray] = {}
    if is_engine:
        target = engine_target()
    else:
        model = load_source(file).model
        if not (profile or target):
            return _as_written(model)
        try:
            inputs = resolve_inputs(model, [Input.model_validate({"shape": shape})] if shape else [])
        except InputError as error:
            raise InputError(
                str(error).replace("input.shape", "--shape").replace(", or min, opt and max", "")
            ) from None
        feed = random_feed(inputs)
    try:
        worker, _ = open_worker(Target.model_validate({"name": target or "auto"}))
    except InputError as error:
        cure = " An engine opens only on its own kind of GPU; without one, inspect its ONNX file."
        raise InputError(str(error).rpartition(". ")[0] + "." + (cure if is_engine else "")) from None
    built = file.read_bytes() if is_engine else worker.backend.as_it_is(model, inputs)
    with closing(worker), worker.build(built) as engine:
        try:
            return engine.do(jobs.kernels, feed if profile or not worker.provider.on_gpu else None)
        except BuildError as error:
            cure = " An engine opens only with the TensorRT version and the kind of GPU that built it."
            raise InputError(f"{worker.info} cannot open {file}: {error}{cure if is_engine else ''}") from None


def _as_written(model: onnx.ModelProto) -> list[Kernel]:
    """A node counts as 8-bit if all its operands are dequantized and, lacking weights, its output is quantized."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    codes = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    types = {name: type_name(onnx.TensorProto.DataType.Name(code)) for name, code in codes.items()}
    constants = {tensor.name for tensor in graph.initializer}
    readers: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    as_read, rows, fused = dict(types), [], set()
    for node in graph.node:
        if node.op_type == "DequantizeLinear":
            as_read[node.output[0]] = types.get(node.input[0], "")
        if all(name in constants for name in node.input if name):
            constants.update(node.output)
        if node.output[0] in constants or node.output[0] in fused:
            continue
        last, following = node, readers.get(node.output[0], [])
        if node.op_type in SEARCHABLE and len(following) == 1 and following[0].op_type in ("Relu", "Clip"):
            last, following = following[0], readers.get(following[0].output[0], [])
            fused.add(last.output[0])
        conversion = node.op_type in CONVERTING
        quantized = not conversion and following and all(reader.op_type == "QuantizeLinear" for reader in following)
        operands = [
            name
            for name in node.input[: 2 if node.op_type in SEARCHABLE else None]
            if types.get(name, "").startswith("fp")
        ]
        eight_bit = all(as_read[name] != types[name] for name in operands) and (quantized or node.op_type in SEARCHABLE)
        rows.append(
            Kernel(
                node.name or node.output[0],
                node.op_type,
                tuple(dict.fromkeys(step.name or step.output[0] for step in (node, last))),
                tuple((as_read if eight_bit else types).get(n, "") for n in node.input if n and n not in constants),
                tuple(
                    (as_read if eight_bit else types).get(name, "")
                    for name in node.input[1:2]
                    if name in constants and node.op_type in SEARCHABLE
                ),
                (types.get((following[0] if quantized else last).output[0], ""),),
                conversion,
            )
        )
    return rows
