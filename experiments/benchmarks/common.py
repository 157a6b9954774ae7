"""What the benchmarks share: running mpsearch cold, and publishing figures."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import referee

from mpsearch import __version__
from mpsearch.backends.onnxruntime.processor import processor_name
from mpsearch.graph.session import CORES

PUBLISHED = Path(__file__).parents[2] / "results" / "benchmarks"
MPSEARCH = (sys.executable, "-m", "mpsearch")
WORK = PUBLISHED / "work"
DEMO = Path(__file__).parents[2] / "mpsearch" / "demo" / "model.onnx"


def camvid(name: str, *, masks: bool, batch: int = 1, **more: Any) -> dict[str, Any]:
    """The experiment for one benchmark model: a budget of 0.01 with masks, and 0.03 without."""
    folder = referee.FIXTURES / "camvid"
    data = {"images": str(folder / "images"), "calibration": str(folder / "calib")}
    return {
        "model": str(referee.source(name)),
        "input": {"shape": [batch, *referee.SHAPE[1:]], "mean": referee.MEAN, "std": referee.STD},
        "data": data | ({"masks": str(folder / "masks"), "ignore_index": 11} if masks else {}),
        "max_miou_loss": 0.01 if masks else 0.03,
        "target": "onnxruntime",
    } | more


def backbone(name: str, images: Path) -> dict[str, Any]:
    """The experiment for a model of backbones.py, which is made if it is not there yet."""
    model = WORK / f"{name}.onnx"
    if not model.exists():
        timed(os.environ.get("TORCH_PYTHON", sys.executable), Path(__file__).with_name("backbones.py"), name, model)
    preprocessing = {"mean": referee.MEAN, "std": referee.STD}
    return {"model": str(model), "input": preprocessing, "data": {"images": str(images)}, "target": "onnxruntime"}


def timed(*arguments: object, cwd: Path | None = None, said: Path | None = None) -> tuple[float, float]:
    """Runs a command. Returns its seconds, and the peak of its and its children's summed memory in GB."""
    import psutil

    start, peak = time.perf_counter(), 0
    with said.open("w+b") if said else tempfile.TemporaryFile() as log:
        process = psutil.Popen(list(map(str, arguments)), cwd=cwd, stdout=log, stderr=log)
        while process.poll() is None:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
                process.wait(0.25)
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                continue
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read().decode()[-3000:])
    return time.perf_counter() - start, peak / 1e9


def search(label: str, experiment: dict[str, Any], *, cold: bool = True, output: str = "run") -> dict[str, Any]:
    """`mpsearch run` in a new folder with no caches. Returns its summary, with the whole command's time and memory."""
    folder = WORK / label
    if cold:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "experiment.yaml").write_text(json.dumps(experiment | {"output": output}))
    seconds, memory = timed(*MPSEARCH, "run", "experiment.yaml", cwd=folder, said=folder / f"{output}.log")
    summary = json.loads((folder / output / "summary.json").read_text())
    return summary | {"wall_seconds": seconds, "peak_gb": memory, "folder": folder / output}


def outcome(run: dict[str, Any]) -> dict[str, Any]:
    """What a search found and what it cost, by mpsearch's own measurements."""
    best = run["best"]
    return {
        "fp32_ms": run["baseline"]["latency_ms"],
        "ms": best["latency_ms"],
        "speedup": best["speedup"]["ratio"],
        "metric": run["loss"],
        "budget": run["budget"]["loss"],
        "loss": best["miou_loss"],
        "layers": best["layers"],
        "seconds": run["wall_seconds"],
        "peak_gb": run["peak_gb"],
    }


def geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def publish(name: str, figures: dict[str, Any], folder: Path = PUBLISHED) -> None:
    machine = {
        "cpu": processor_name(),
        "cores": CORES,
        "python": platform.python_version(),
        "onnxruntime": onnxruntime.__version__,
        "mpsearch": __version__,
    }
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = json.dumps({"machine": machine} | rounded, indent=1) + "\n"
    (folder / f"{name}.json").write_text(text)
    print(text)
