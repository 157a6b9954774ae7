"""On a GPU: default runs at batch 16, what each option is worth, and the gated graph beside building each plan."""

import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import common
import numpy as np
import referee
from ablation import TENSORRT, task_of, turned_over

from mpsearch.experiment import Target
from mpsearch.model.rewrite import rewrite
from mpsearch.plan import Plan
from mpsearch.quantize.calibrate import calibrate
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.scales import Scales
from mpsearch.search.gated import GatedScorer
from mpsearch.search.judge import Judge
from mpsearch.search.tuning import with_options
from mpsearch.targets.bench import Bench
from mpsearch.targets.blueprint import make_blueprint, plain
from mpsearch.targets.choose import open_bench
from mpsearch.targets.probe import find_rules

SHARES = (0.1, 0.3, 0.5, 0.75, 1.0)  # of the layers that can be INT8


def default_run(name: str) -> dict[str, Any]:
    run = common.search(f"gpu-{name}", common.camvid(name, masks=True, batch=16, target="tensorrt"))
    best, uniform = (
        run["best"],
        {t["purpose"]: t["latency_ms"] for t in run["trials"] if t["purpose"] in ("all INT8", "all FP8")},
    )
    return {
        "runtime": "{library} {version} on {device}".format(**run["runtime"]),
        "seconds": run["wall_seconds"],
        "ms": {
            "FP32": run["baseline"]["latency_ms"],
            "FP16": run["fp16"]["latency_ms"],
            **uniform,
            "best": best["latency_ms"],
        },
        "speedup_over_fp16": best["speedup"]["ratio"],
        "loss_with_masks": best["miou_loss"],
        "label_free_loss": best["label_free_loss"],
        "layers": best["layers"],
        "options": run["options"],
    }


def options(name: str, scratch: Path) -> dict[str, Any]:
    """The FP16 plan's milliseconds, with each option turned over that changes its graph."""
    task = task_of(common.camvid(name, masks=False, batch=16), scratch)
    layout, plan = plain(rewrite(task.plain, (), task.feed, task.fp32), "fp16")
    target = Target(name="tensorrt")
    usual, changed = turned_over(lambda on: make_blueprint(with_options(layout, on), plan, target), unsigned=False)
    blueprints = {"default": usual} | changed
    with closing(open_bench(target)[0]) as bench:
        times = bench.time(list(map(bench.build, blueprints.values())), task.feed, rounds=11)
    return {"runtime": str(bench.info), "ms": dict(zip(blueprints, np.median(times, 1).tolist(), strict=True))}


def gated(name: str, scratch: Path, *, built_on_gpu: bool) -> dict[str, Any]:
    """Random INT8 plans, scored both ways. Where the GPU cannot build them, ONNX Runtime runs the same Q/DQ graph, and
    the cost of a build is that of FP16 and FP32 mixes of the same layers."""
    task = task_of(common.camvid(name, masks=False, batch=16), scratch)
    experiment = task.experiment
    table = calibrate(task.plain, task.calibration, range(16), experiment.calibration, task.known)
    scales = Scales(equalize(task.plain, table.gains), table, experiment.calibration, unsigned=False)
    images, random, rows = range(len(task.samples)), np.random.default_rng(0), []
    with (
        closing(open_bench(Target(name="tensorrt"))[0]) as bench,
        closing(Bench("onnxruntime", Target(threads=8))) as cpu,
    ):
        rules = find_rules(bench, task.plain, ["int8"]) if built_on_gpu else replace(TENSORRT, fp16=True)
        layout, judge = Layout(scales, rules), Judge.on(bench, task)
        scorer = GatedScorer(bench, layout, task.metric, images, judge.reference(images))
        possible = [layer for layer in task.plain.layers if not layout.obstacle(layer, "int8")]
        start = time.perf_counter()
        scorer.loss(Plan(dict.fromkeys(task.plain.layers, "fp32")))
        set_up = time.perf_counter() - start

        def built(on: Judge, plan: Plan) -> tuple[float, float]:
            start = time.perf_counter()
            with on.build(layout, plan) as engine:
                return task.metric.loss(images, on.tallies(engine, images)).value, time.perf_counter() - start

        for share in SHARES if not built_on_gpu else SHARES[::2]:
            chosen = set(random.choice(possible, round(share * len(possible)), replace=False))
            plan, halves = (
                Plan({n: low if n in chosen else "fp32" for n in task.plain.layers}) for low in ("int8", "fp16")
            )
            start = time.perf_counter()
            row = {
                "int8_layers": len(chosen),
                "gated_loss": scorer.loss(plan).value,
                "gated_seconds": time.perf_counter() - start,
            }
            loss, row["built_seconds"] = built(judge, plan if built_on_gpu else halves)
            rows.append(row | {"built_loss": loss if built_on_gpu else built(Judge.on(cpu, task), plan)[0]})
    faster = sum(row["built_seconds"] for row in rows) / sum(row["gated_seconds"] for row in rows)
    return {"runtime": str(bench.info), "set_up_seconds": set_up, "times_faster": faster, "plans": rows}


def main() -> None:
    common.publish("gpu", {name: default_run(name) for name in referee.MODELS})


def main_options() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        common.publish("gpu_options", {name: options(name, Path(scratch, name)) for name in referee.MODELS})


def main_gated() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        results = {
            name: gated(name, Path(scratch, name), built_on_gpu=name == "segformer") for name in ("repvgg", "segformer")
        }
    common.publish("gated", results)
