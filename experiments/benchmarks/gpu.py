"""On a GPU: default runs at batch 16 beside plain FP16 and TensorRT's own INT8, how well the search predicts, and
the time from frame to mask."""

import json
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import common
import numpy as np
import referee
from ablation import task_of
from PIL import Image

import mpsearch
from mpsearch.backends.interface import BuildSpec
from mpsearch.backends.provider import provider
from mpsearch.backends.tensorrt.builder import LIBRARIES, Build
from mpsearch.config.experiment import Target
from mpsearch.config.plan import Plan, Precision
from mpsearch.evaluate import jobs
from mpsearch.evaluate.budget import Budget
from mpsearch.evaluate.choose import open_worker
from mpsearch.evaluate.evaluator import Evaluator
from mpsearch.evaluate.probe import find_capabilities
from mpsearch.evaluate.worker import EngineHandle
from mpsearch.graph.editor import export
from mpsearch.graph.rewrite import rewrite
from mpsearch.quantize.calibrate import calibrate
from mpsearch.quantize.context import QuantizationContext
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.simulate import add_rounding
from mpsearch.search.predict import CostGraph, LatencyModel
from mpsearch.search.space import make_space

MODELS = os.environ.get("MODELS", " ".join(referee.MODELS)).split()
COLD = not os.environ.get("WARM")  # otherwise the caches of an earlier run stay, and its seconds say little
ROUNDS = 21


def experiment(name: str, batch: int = 16, **target: str) -> dict[str, Any]:
    settings = common.camvid(name, masks=False, batch=batch, target={"name": "tensorrt", **target})
    del settings["max_miou_loss"]
    return settings


@contextmanager
def evaluating(name: str, batch: int = 16) -> Iterator[Evaluator]:
    """In the folder of this model's runs, whose caches it shares."""
    folder = common.WORK / f"gpu-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as scratch, closing(open_worker(Target(name="tensorrt"))[0]) as worker:
        evaluator = Evaluator(worker, task_of(experiment(name, batch), Path(scratch)))
        evaluator.check_fp32(range(len(evaluator.task.samples)))
        yield evaluator


def own_int8(spec: BuildSpec, feeds: list[dict[str, np.ndarray]]) -> bytes:
    """What `trtexec --fp16 --int8` makes of the model with an entropy calibrator. It runs in the worker's process."""
    runtime = provider("tensorrt").open("tensorrt", Target())
    backend, (timings,) = runtime.polygraphy, Path("calib").glob("timing-*.cache")
    parsed = backend.network_from_onnx_bytes(spec.model)
    config = backend.CreateConfig(load_timing_cache=str(timings), profiles=[])(*parsed[:2])
    config.set_flag(runtime.trt.BuilderFlag.INT8)
    config.int8_calibrator = backend.Calibrator(feeds, BaseClass=runtime.trt.IInt8EntropyCalibrator2)
    libraries = LIBRARIES[:2] if any(layer.type.name == "MATRIX_MULTIPLY" for layer in parsed[1]) else ()
    Build(spec, Target(), libraries).configure(runtime.trt, parsed[0], parsed[1], config)
    return bytes(backend.engine_bytes_from_network(parsed, config, save_timing_cache=str(timings)))


def peer(evaluator: Evaluator, spec: BuildSpec) -> EngineHandle:
    if not (stored := Path("own-int8.engine")).exists():
        images = evaluator.task.calibration
        feeds = [images.feed(batch) for batch in images.batches(range(len(images)))]
        stored.write_bytes(evaluator.worker.call(own_int8, [], spec, feeds))
    return evaluator.worker.build(stored.read_bytes())


def side_by_side(name: str, *, with_peer: bool, with_layer_api: bool) -> dict[str, Any]:
    """Losses are label-free, against ONNX Runtime's FP32 on all images."""
    runs = {"mpsearch": common.search(f"gpu-{name}", experiment(name), cold=COLD)}
    if with_layer_api:
        settings = experiment(name, precision_api="layer")
        runs["mpsearch, layer-level API"] = common.search(f"gpu-{name}", settings, cold=False, output="layer")
    with evaluating(name) as evaluator:
        images, fp16 = range(len(evaluator.task.samples)), evaluator.worker.backend.lower(*evaluator.plain("fp16"))
        engines = {"plain FP32": evaluator.baseline, "plain FP16": evaluator.worker.build(fp16)}
        engines |= {
            key: evaluator.worker.build((run["folder"] / "best.engine").read_bytes()) for key, run in runs.items()
        }
        if with_peer and evaluator.worker.backend.scheme.weakly_typed:
            engines["TensorRT's INT8"] = peer(evaluator, fp16)
        times = np.median(evaluator.worker.time(list(engines.values()), evaluator.task.feed, ROUNDS), 1).tolist()
        rows = {
            key: {"ms": ms, "loss": evaluator.loss(images, evaluator.records(engine, images)).value}
            for (key, engine), ms in zip(engines.items(), times, strict=True)
        }
    for key, run in runs.items():
        rows[key] |= {"layers": run["best"]["layers"], "options": run["options"], "findings": run["findings"]}
    if COLD:
        rows["mpsearch"]["seconds"] = runs["mpsearch"]["wall_seconds"]
    return {"runtime": str(evaluator.worker.info), "engines": rows}


def simulated_loss(evaluator: Evaluator, context: QuantizationContext, plan: Plan, images: range) -> float:
    """With the gated graph's rounding, on the CPU."""
    add_rounding(editor := context.network.edit(), context, list(context.place(plan).points))
    spec = BuildSpec(export(editor.tidy()).SerializeToString(), {}, profiled=False, on_cpu=True)
    with evaluator.worker.build(spec) as engine:
        return evaluator.loss(images, evaluator.records(engine, images)).value


def predictions(name: str) -> dict[str, Any]:
    """Mixed plans: what the latency model and simulated rounding say of each, and what it does once built."""
    with evaluating(name) as evaluator:
        task, images = evaluator.task, range(len(evaluator.task.samples))
        network, settings = rewrite(task.prepared, (), task.feed, task.dataset.fp32), task.experiment.calibration
        table = calibrate(network, *task.calibration_set(task.split()), settings, task.known)
        scales = Scales(equalize(network, table.gains), table, settings, evaluator.worker.backend.scheme)
        context = QuantizationContext(scales, find_capabilities(evaluator.worker, network, ["int8"]))
        context = context.with_options(json.loads(Path("run/summary.json").read_text())["options"])
        cost_graph = CostGraph(context, make_space(context, ["int8", "fp16"], {}), {})
        layers, baseline_ms, rows, known = list(network.layers), evaluator.baseline_ms(), [], []
        count = len(layers)
        mixes: dict[str, list[str]] = {
            "all INT8": layers,
            "all FP16": [],
            "first layer FP16": layers[1:],
            "first half INT8": layers[: count // 2],
            "every fourth FP16": [layer for number, layer in enumerate(layers) if number % 4 != 3],
            "middle third FP16": layers[: count // 3] + layers[2 * count // 3 :],
        }
        for label, chosen in mixes.items():
            kinds: dict[str, Precision] = {layer: "int8" if layer in chosen else "fp16" for layer in layers}
            plan = Plan(kinds)
            row: dict[str, Any] = {"plan": label}
            if chosen:
                row["simulated_loss"] = simulated_loss(evaluator, context, plan, images)
            if len(known) >= 2:
                model = LatencyModel(cost_graph, known)
                row["predicted_ms"] = known[0][1].latency.ms + model.predict(plan) - model.predict(known[0][0])
            start = time.perf_counter()
            known.append((plan, found := evaluator.measure(context, plan, images, baseline_ms, Budget(1), finish=True)))
            rows.append(
                row | {"ms": found.latency.ms, "loss": found.loss.value, "seconds": time.perf_counter() - start}
            )
    return {"runtime": str(evaluator.worker.info), "plans": rows}


def frame_to_mask(name: str, batch: int) -> dict[str, Any]:
    """From page-locked host memory and back: plain FP16 with the source's input and output, and the export of pixels
    and labels. `bare_ms` is the export's engine and its two copies, by CUDA events."""
    settings = experiment(name, batch) | {"export": {"input": "uint8", "output": "labels"}}
    run = common.search(f"gpu-{name}", settings, cold=False, output=f"frames-{batch}")
    model = mpsearch.load(run["folder"])
    ((port, _),), buffer = run["inputs"].items(), model.buffer()
    buffer[...] = [Image.open(path).resize(buffer.shape[2:0:-1]) for path in referee.files("images")[:batch]]
    pixels = np.array(buffer)
    with evaluating(name, batch) as evaluator:
        worker = evaluator.worker
        engines = [evaluator.build(*evaluator.plain("fp16"), "plain FP16")]
        engines.append(worker.build((run["folder"] / "best.engine").read_bytes()))
        numbers, feeds = [engine.number for engine in engines], [evaluator.task.feed, {port: pixels}]
        fp16_ms, ms = np.median(worker.call(jobs.time_trips, engines, numbers, feeds, ROUNDS), 1).tolist()
        engine_ms = float(np.median(worker.time(engines[1:], feeds[1], ROUNDS)))
        sizes = {True: pixels.nbytes, False: model(pixels).nbytes}
        copies = [engines[1].do(jobs.time_copy, size, upward) for upward, size in sizes.items()]
    loaded = {
        key: 1000 * statistics.median(timeit.repeat(partial(model, frames), number=1, repeat=300))
        for key, frames in (("load_ms", buffer), ("load_ordinary_array_ms", pixels))
    }
    figures = {"fp16_ms": fp16_ms, "ms": ms, "engine_ms": engine_ms, "bare_ms": engine_ms + sum(copies), **loaded}
    return {"runtime": str(worker.info), **figures, "loss": run["best"]["miou_loss"], "layers": run["best"]["layers"]}


def main() -> None:
    for name in MODELS:
        dense = name in ("repvgg", "liteseg")
        common.publish(f"gpu-{name}", side_by_side(name, with_peer=dense, with_layer_api=name == "repvgg"))


def main_predictions() -> None:
    common.publish("gpu-predictions", predictions(MODELS[0]))


def main_frames() -> None:
    for batch in map(int, os.environ.get("BATCHES", "16 1").split()):
        common.publish(f"gpu-frames-{batch}", frame_to_mask(MODELS[0], batch))
