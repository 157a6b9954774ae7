"""Scores and times any ONNX model on CamVid. It shares no code with mpsearch, so it can judge it."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
from PIL import Image

FIXTURES = Path(os.environ.get("MPSEARCH_FIXTURES", "fixtures")).resolve()
MODELS = ("liteseg", "repvgg", "lraspp", "segformer")
SHAPE = (1, 3, 352, 480)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSES = 11


def source(name: str) -> Path:
    return FIXTURES / "models" / f"{name}.onnx"


def files(folder: str) -> list[Path]:
    return sorted((FIXTURES / "camvid" / folder).iterdir())


def tensors(paths: Sequence[Path], shape: Sequence[int] = SHAPE) -> Iterator[np.ndarray]:
    for path in paths:
        image = Image.open(path).convert("RGB").resize((shape[3], shape[2]), Image.Resampling.BILINEAR)
        pixels = (np.asarray(image) / 255 - MEAN) / STD
        yield np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def masks(paths: Sequence[Path]) -> list[np.ndarray]:
    found = (FIXTURES / "camvid" / "masks" / f"{path.stem}.png" for path in paths)
    return [np.asarray(Image.open(f).resize((SHAPE[3], SHAPE[2]), Image.Resampling.NEAREST)) for f in found]


class OpenVino:
    """Answers as an ONNX Runtime session does."""

    def __init__(self, model: Path, threads: int) -> None:
        import openvino

        self._model = openvino.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads})

    def get_inputs(self) -> list[SimpleNamespace]:
        return [SimpleNamespace(name=port.any_name, shape=list(port.shape)) for port in self._model.inputs]

    def run(self, _: None, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return list(self._model(dict(feed), share_outputs=True).values())


def session(model: Path | bytes, threads: int = 0) -> ort.InferenceSession | OpenVino:
    if isinstance(model, Path) and model.suffix == ".xml":
        return OpenVino(model, threads)
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def input_shape(runner: ort.InferenceSession) -> Sequence[int]:
    shape = runner.get_inputs()[0].shape
    return shape if all(isinstance(size, int) for size in shape) else SHAPE


def labels(runner: ort.InferenceSession, tensor: np.ndarray) -> np.ndarray:
    output = runner.run(None, {"x": tensor})[0][0]
    return (output.argmax(0) if output.ndim == 3 else output).astype(np.uint8)


def predict(model: Path | bytes, paths: Sequence[Path]) -> list[np.ndarray]:
    runner = session(model)
    return [labels(runner, tensor) for tensor in tensors(paths, input_shape(runner))]


def confusion(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    counts = np.bincount((truth.astype(np.intp) * CLASSES + predicted).ravel(), minlength=CLASSES**2)
    return counts[: CLASSES**2].reshape(CLASSES, CLASSES)  # the ignored label, 11, falls off the end


def miou(matrix: np.ndarray) -> float:
    hits, present = np.diag(matrix), matrix.sum(1) > 0
    return float(np.mean(hits[present] / (matrix.sum(0) + matrix.sum(1) - hits)[present]))


def agreement(truth: Sequence[np.ndarray], predicted: Sequence[np.ndarray]) -> float:
    return miou(np.sum([confusion(t, p) for t, p in zip(truth, predicted, strict=True)], axis=0))


def losses(model: Path | bytes, paths: Sequence[Path], reference: Sequence[np.ndarray]) -> dict[str, float]:
    predicted, truth = predict(model, paths), masks(paths)
    return {
        "label_free": 1 - agreement(reference, predicted),
        "with_masks": agreement(truth, reference) - agreement(truth, predicted),
    }


def latencies(
    models: Mapping[str, Path | bytes], rounds: int = 12, feed: Mapping[str, np.ndarray] | None = None
) -> dict[str, float]:
    """Median milliseconds on one thread. The models take turns, so drift reaches all alike."""
    runners = {name: session(path, threads=1) for name, path in models.items()}
    first = next(iter(runners.values()))
    feed = feed or {first.get_inputs()[0].name: next(tensors(files("images"), input_shape(first)))}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, runner in runners.items():
            runner.run(None, feed)
            for _ in range(3):
                start = time.perf_counter()
                runner.run(None, feed)
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: float(np.median(samples)) for name, samples in times.items()}
