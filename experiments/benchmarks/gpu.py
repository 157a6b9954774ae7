"""On a GPU: default runs at batch 16 beside plain FP16 and TensorRT's own INT8, and how well the search predicts."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import common
import numpy as np
import referee
from ablation import task_of

from mpsearch.experiment import Target
from mpsearch.model.rewrite import rewrite
from mpsearch.plan import Plan, Precision
from mpsearch.quantize.calibrate import calibrate
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.scales import Scales
from mpsearch.search.budget import Budget
from mpsearch.search.gated import GatedScorer
from mpsearch.search.judge import Judge
from mpsearch.search.predict import LatencyModel, Structure
from mpsearch.search.space import make_space
from mpsearch.targets.base import Blueprint
from mpsearch.targets.bench import Built
from mpsearch.targets.blueprint import make_blueprint
from mpsearch.targets.choose import open_bench
from mpsearch.targets.probe import find_rules
from mpsearch.targets.runtimes import open_runtime
from mpsearch.targets.tensorrt.builder import LIBRARIES, Build

MODELS = os.environ.get("MODELS", " ".join(referee.MODELS)).split()
COLD = not os.environ.get("WARM")  # otherwise the caches of an earlier run stay, and its seconds say little
ROUNDS = 21


def experiment(name: str, **target: str) -> dict[str, Any]:
    settings = common.camvid(name, masks=False, batch=16, target={"name": "tensorrt", **target})
    del settings["max_miou_loss"]
    return settings


@contextmanager
def judged(name: str) -> Iterator[Judge]:
    """In the folder of this model's runs, whose caches it shares."""
    folder = common.WORK / f"gpu-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as scratch, closing(open_bench(Target(name="tensorrt"))[0]) as bench:
        judge = Judge(bench, task_of(experiment(name), Path(scratch)))
        judge.check_fp32(range(len(judge.task.samples)))
        yield judge


def own_int8(blueprint: Blueprint, feeds: list[dict[str, np.ndarray]]) -> bytes:
    """What `trtexec --fp16 --int8` makes of the model with an entropy calibrator. It runs in the bench's process."""
    runtime = open_runtime("tensorrt", Target())
    backend, (timings,) = runtime.backend, Path("calib").glob("timing-*.cache")
    parsed = backend.network_from_onnx_bytes(blueprint.model)
    config = backend.CreateConfig(load_timing_cache=str(timings), profiles=[])(*parsed[:2])
    config.set_flag(runtime.trt.BuilderFlag.INT8)
    config.int8_calibrator = backend.Calibrator(feeds, BaseClass=runtime.trt.IInt8EntropyCalibrator2)
    libraries = LIBRARIES[:2] if any(layer.type.name == "MATRIX_MULTIPLY" for layer in parsed[1]) else ()
    Build(blueprint, Target(), libraries).configure(runtime.trt, parsed[0], parsed[1], config)
    return bytes(backend.engine_bytes_from_network(parsed, config, save_timing_cache=str(timings)))


def peer(judge: Judge, blueprint: Blueprint) -> Built:
    if not (stored := Path("own-int8.engine")).exists():
        images = judge.task.calibration
        feeds = [images.feed(batch) for batch in images.batches(range(len(images)))]
        stored.write_bytes(judge.bench.call(own_int8, [], blueprint, feeds))
    return judge.bench.build(stored.read_bytes())


def side_by_side(name: str, *, with_peer: bool, with_layer_api: bool) -> dict[str, Any]:
    """Losses are label-free, against ONNX Runtime's FP32 on all images."""
    runs = {"mpsearch": common.search(f"gpu-{name}", experiment(name), cold=COLD)}
    if with_layer_api:
        settings = experiment(name, precision_api="layer")
        runs["mpsearch, layer-level API"] = common.search(f"gpu-{name}", settings, cold=False, output="layer")
    with judged(name) as judge:
        images, fp16 = range(len(judge.task.samples)), make_blueprint(*judge.plain("fp16"))
        engines = {"plain FP32": judge.anchor, "plain FP16": judge.bench.build(fp16)}
        engines |= {key: judge.bench.build((run["folder"] / "best.engine").read_bytes()) for key, run in runs.items()}
        if with_peer and judge.bench.features.layer_api:
            engines["TensorRT's INT8"] = peer(judge, fp16)
        times = np.median(judge.bench.time(list(engines.values()), judge.task.feed, ROUNDS), 1).tolist()
        rows = {
            key: {"ms": ms, "loss": judge.task.metric.loss(images, judge.tallies(engine, images)).value}
            for (key, engine), ms in zip(engines.items(), times, strict=True)
        }
    for key, run in runs.items():
        rows[key] |= {"layers": run["best"]["layers"], "options": run["options"], "findings": run["findings"]}
    if COLD:
        rows["mpsearch"]["seconds"] = runs["mpsearch"]["wall_seconds"]
    return {"runtime": str(judge.bench.info), "engines": rows}


def predictions(name: str) -> dict[str, Any]:
    """Mixed plans: what the latency model and the gated graph say of each before it is built, and what it then does."""
    with judged(name) as judge:
        task, images = judge.task, range(len(judge.task.samples))
        network, settings = rewrite(task.plain, (), task.feed, task.fp32), task.experiment.calibration
        table = calibrate(network, *task.calibration_set(task.split()), settings, task.known)
        scales = Scales(equalize(network, table.gains), table, settings, unsigned=False)
        layout = Layout(scales, find_rules(judge.bench, network, ["int8"]))
        layout = layout.with_options(json.loads(Path("run/summary.json").read_text())["options"])
        structure = Structure(layout, make_space(layout, ["int8", "fp16"], {}), {})
        scorer = GatedScorer(judge.bench, layout, task.metric, images, judge.reference(images))
        layers, anchor_ms, rows, known = list(network.layers), judge.anchor_ms(), [], []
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
            plan, row, start = Plan(kinds), {"plan": label}, time.perf_counter()
            if chosen:
                row |= {"gated_loss": scorer.loss(plan).value, "gated_seconds": time.perf_counter() - start}
            if len(known) >= 2:
                model = LatencyModel(structure, known)
                row["predicted_ms"] = known[0][1].latency.ms + model.predict(plan) - model.predict(known[0][0])
            start = time.perf_counter()
            known.append((plan, found := judge.measure(layout, plan, images, anchor_ms, Budget(1), finish=True)))
            rows.append(
                row | {"ms": found.latency.ms, "loss": found.loss.value, "seconds": time.perf_counter() - start}
            )
    return {"runtime": str(judge.bench.info), "plans": rows}


def main() -> None:
    for name in MODELS:
        dense = name in ("repvgg", "liteseg")
        common.publish(f"gpu-{name}", side_by_side(name, with_peer=dense, with_layer_api=name == "repvgg"))


def main_predictions() -> None:
    common.publish("gpu-predictions", predictions(MODELS[0]))
