"""Makes one peer's model: `python peers.py PEER MODEL OUTPUT`. Writes its seconds beside it."""

import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import referee

BUDGET = 0.03
STATIC_METHODS = ("MinMax", "Percentile", "Entropy", "Distribution")


def fixed_shape(name: str, path: Path) -> None:
    """Every peer starts from the model at the benchmark's shape, cleaned up as ONNX Runtime recommends."""
    from onnxruntime.quantization import quant_pre_process
    from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

    model = onnx.load(referee.source(name))
    make_input_shape_fixed(model.graph, "x", list(referee.SHAPE))
    onnx.save(model, path)
    quant_pre_process(path, path, skip_symbolic_shape=True)


def calibration() -> list[dict[str, np.ndarray]]:
    return [{"x": tensor} for tensor in referee.tensors(referee.files("calib"))]


def quantize_static(method: str, model: Path, output: Path) -> None:
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        items = calibration()

        def __len__(self) -> int:
            return len(self.items)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.feeds = iter(self.items[start_index:end_index])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    q.quantize_static(
        model,
        output,
        Reader(),
        per_channel=True,
        activation_type=q.QuantType.QUInt8,
        weight_type=q.QuantType.QInt8,
        calibrate_method=q.CalibrationMethod[method],
        extra_options={"CalibStridedMinMax": 8},  # otherwise every activation of every image is held at once
    )


def nncf_options(name: str) -> dict[str, Any]:
    import nncf

    return {"model_type": nncf.ModelType.TRANSFORMER} if name == "segformer" else {}


def nncf(name: str, model: Path, output: Path, *, accuracy_control: bool) -> None:
    import nncf

    options = nncf_options(name)
    if not accuracy_control:
        onnx.save(nncf.quantize(onnx.load(model), nncf.Dataset(calibration()), **options), output)
        return

    paths = referee.files("images")
    items = list(zip(referee.tensors(paths), referee.predict(model, paths), strict=True))
    latest: list[Any] = [None, None]

    def validate(candidate: onnx.ModelProto, data: Iterable[Any]) -> tuple[float, list[float]]:
        if latest[0] is not candidate:  # NNCF asks about one image at a time: spare it a session for each
            latest[:] = candidate, referee.session(candidate.SerializeToString())
        matrices = [referee.confusion(truth, referee.labels(latest[1], tensor)) for tensor, truth in data]
        return referee.miou(np.sum(matrices, axis=0)), [referee.miou(matrix) for matrix in matrices]

    quantized = nncf.quantize_with_accuracy_control(
        onnx.load(model),
        nncf.Dataset(calibration()),
        nncf.Dataset(items, lambda item: {"x": item[0]}),
        validate,
        max_drop=BUDGET,
        **options,
    )
    onnx.save(quantized, output)


def for_openvino(name: str, model: Path, output: Path, *, quantized: bool) -> None:
    import nncf
    import openvino

    graph = openvino.Core().read_model(model)
    if quantized:
        graph = nncf.quantize(graph, nncf.Dataset(calibration()), **nncf_options(name))
    openvino.save_model(graph, output, compress_to_fp16=False)


def modelopt(method: str, model: Path, output: Path) -> None:
    from modelopt.onnx.quantization import quantize

    quantize(
        str(model),
        quantize_mode="int8",
        calibration_data=np.concatenate([feed["x"] for feed in calibration()]),
        calibration_method=method,
        calibration_eps=["cpu"],
        high_precision_dtype="fp32",
        output_path=str(output),
    )


def main(peer: str, name: str, output: Path) -> None:
    model = output.with_suffix(".source.onnx")
    fixed_shape(name, model)
    tool, _, variant = peer.partition("-")
    start = time.perf_counter()
    if tool == "static":
        quantize_static(variant, model, output)
    elif tool == "openvino":
        for_openvino(name, model, output, quantized=variant == "nncf")
    elif tool == "modelopt":
        modelopt(variant, model, output)
    else:
        nncf(name, model, output, accuracy_control=variant == "accuracy")
    output.with_suffix(".json").write_text(json.dumps({"seconds": time.perf_counter() - start}))
    model.unlink()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
