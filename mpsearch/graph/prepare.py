"""From the user's model to one that is simple, named, in FP32 and proven equal to it."""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf

from mpsearch.errors import InputError, MpsearchError
from mpsearch.graph import prequantized
from mpsearch.graph.editor import Editor, export, export_light, name_layers
from mpsearch.graph.inputs import ModelInput, ends, listing, resample
from mpsearch.graph.network import Feed, Network, annotate
from mpsearch.graph.ports import cast_bytes_first
from mpsearch.graph.prequantized import KnownScales
from mpsearch.graph.session import CORES, reason, session
from mpsearch.graph.source import opset

OPSET = 19  # the first with FP16 scales and FP8
# These would remove or rename layers that the user may want to pin.
RENAMING_OPTIMIZERS = ("MatMulAddFusion", "MatMul_BatchNormalization_Fusion", "GemmSumFusion", "GemmTransposeFusion")


def prepare(source: onnx.ModelProto, inputs: Sequence[ModelInput], feed: Feed) -> tuple[Network, KnownScales]:
    model = onnx.ModelProto()
    model.CopyFrom(source)
    name_layers(model.graph)
    _fix_inputs(model, inputs)
    model, known = prequantized.strip(model)
    expected = _run_source(model, inputs, feed, listing(source))
    half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    model = _simplify(_widen(_upgrade(model)))
    name_layers(model.graph)
    network = annotate(gs.import_onnx(cast_bytes_first(model)), inputs, feed)
    if mismatch := difference(network, feed, expected, tolerance=2e-2 if half else 1e-3):
        raise MpsearchError(f"Preparing the model changed it: {mismatch}. Export it with opset 17 or later.")
    return network, known


def run_fp32(network: Network, feed: Feed) -> dict[str, np.ndarray]:
    model, weights = export_light(network.graph)
    results = session(model, intra_op_num_threads=CORES).run(None, {**feed, **weights})
    return {tensor.name: values for tensor, values in zip(network.graph.outputs, results, strict=True)}


def fp32_runner(network: Network) -> Callable[[Feed], dict[str, np.ndarray]]:
    """For many batches: slower to load than `run_fp32`, and faster to run, since its weights are packed."""
    runner, names = session(network.serialize(), intra_op_num_threads=CORES), [t.name for t in network.graph.outputs]
    return lambda feed: dict(zip(names, runner.run(names, dict(feed)), strict=True))


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """For floats the error's norm over the signal's, and for labels the share that differ."""
    if found.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return float(np.count_nonzero(found != expected) / max(expected.size, 1))
    signal = np.square(expected, dtype=np.float32).sum(dtype=np.float64)
    error = np.square(np.subtract(found, expected, dtype=np.float32)).sum(dtype=np.float64)
    return float(np.sqrt(error / max(signal, 1e-30))) if np.isfinite(error) else np.inf


def difference(network: Network, feed: Feed, expected: Feed, tolerance: float = 1e-3) -> str | None:
    for name, values in run_fp32(network, feed).items():
        if (error := relative_error(values, expected[name])) > tolerance:
            return f"output '{name}' differs by {error:.2%}"
    return None


def _fix_inputs(model: onnx.ModelProto, inputs: Sequence[ModelInput]) -> None:
    model.ir_version = max(4, onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
    model.graph.ClearField("input")
    for entry in inputs:
        bounds = enumerate(zip(entry.shape.min, entry.shape.max, strict=True))
        dims = [low if low == high else f"{entry.name}_{axis}" for axis, (low, high) in bounds]
        element = onnx.helper.np_dtype_to_tensor_dtype(entry.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(entry.name, element, dims))
    for value in (*model.graph.value_info, *model.graph.output):  # stale shapes would be trusted
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def _run_source(model: onnx.ModelProto, inputs: Sequence[ModelInput], feed: Feed, real: str) -> Feed:
    try:
        runner = session(model, intra_op_num_threads=CORES)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        for node in model.graph.node:
            if re.search(
                rf"\b{re.escape(node.op_type)}\(-?\d+\)|No Op registered for {re.escape(node.op_type)}\b", str(error)
            ):
                raise InputError(
                    f"Layer '{node.name}' is a {node.op_type}, an operator that ONNX Runtime lacks, and calibration "
                    "runs there. Export the model with standard ONNX operators, or cut it before that layer."
                ) from None
        raise InputError(f"The model does not load at input.shape: {reason(error)} {real}") from None
    results = {}
    for end, shapes in ends(inputs).items():
        try:
            results[end] = runner.run(None, resample(feed, shapes))
        except Exception as error:
            raise InputError(
                f"The model does not run at its {end} shape {shapes}. Many need sizes that are multiples of 32. "
                f"{real} ONNX Runtime says: {reason(error)}"
            ) from None
    outputs = {value.name: values for value, values in zip(model.graph.output, results["opt"], strict=True)}
    for name, values in outputs.items():
        if not isinstance(values, np.ndarray) or not np.isfinite(values).all():
            raise InputError(
                f"The FP32 model's output '{name}' is not a tensor of finite numbers. Check the preprocessing."
            )
    return outputs


def _upgrade(model: onnx.ModelProto) -> onnx.ModelProto:
    old = opset(model)
    if old >= OPSET:
        return model
    try:
        model = onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(f"Opset {old} could not be upgraded: {reason(error)} Export with opset {OPSET}.") from None
    for node in model.graph.node:
        if node.op_type == "Resize" and old < 11:  # the converter leaves opset 11's defaults, which sample differently
            mode = [attribute for attribute in node.attribute if attribute.name == "mode"]
            legacy = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            node.ClearField("attribute")
            node.attribute.extend([*mode, *(onnx.helper.make_attribute(key, value) for key, value in legacy.items())])
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return model


def _widen(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP16 model becomes an FP32 one between casts, so that its inputs and outputs keep their types."""
    values = (*model.graph.input, *model.graph.output)
    types = [value.type.tensor_type.elem_type for value in values] + [t.data_type for t in model.graph.initializer]
    if onnx.TensorProto.FLOAT16 not in types:
        return model
    editor = Editor(gs.import_onnx(model))
    graph = editor.graph
    ports = {tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    for tensor in graph.tensors().values():
        if isinstance(tensor, gs.Constant) and tensor.dtype == np.float16:
            tensor.values = tensor.values.astype(np.float32)
        elif isinstance(tensor, gs.Variable) and tensor.name not in ports:
            tensor.dtype = None
    for node in graph.nodes:
        if node.op == "Cast" and node.attrs["to"] == onnx.TensorProto.FLOAT16:
            node.attrs["to"] = onnx.TensorProto.FLOAT
        if isinstance(value := node.attrs.get("value"), gs.Constant) and value.dtype == np.float16:
            value.values = value.values.astype(np.float32)
    for port in (tensor for tensor in (*graph.inputs, *graph.outputs) if tensor.dtype == np.float16):
        readers = list(port.outputs)
        if port.inputs:
            wide, _ = editor.detach(port.inputs[0], port.inputs[0].outputs.index(port))
            wide.dtype = None
            editor.op(port.name, "Cast", wide, into=port, to=onnx.TensorProto.FLOAT16)
        else:
            wide = editor.op(port.name, "Cast", port, to=onnx.TensorProto.FLOAT)
        editor.redirect(port, wide, readers)
    return export(editor.tidy())


def _simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's basic level folds constants, shapes and BatchNorm, and writes only standard operators."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "simple.onnx")
        level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        try:
            session(model, skip=RENAMING_OPTIMIZERS, graph_optimization_level=level, optimized_model_filepath=str(path))
        except InvalidProtobuf:  # its word for a failed write
            raise OSError(f"No space to write the prepared model in {path.parents[1]}") from None
        simple = onnx.load(path)
    used = {entry.domain for entry in model.opset_import} & ({""} | {node.domain for node in simple.graph.node})
    entries = [entry for entry in simple.opset_import if entry.domain in used]
    simple.ClearField("opset_import")
    simple.opset_import.extend(entries)
    return simple
