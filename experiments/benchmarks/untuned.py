"""The time of everything that users call, on a small and a large model and data set that no other benchmark uses."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import av
import common
from common import MPSEARCH

SAMPLES = Path(os.environ.get("OPENCV_SAMPLES", "/usr/share/doc/opencv-doc/examples/data"))


def frames(video: Path) -> Path:
    folder = common.WORK / video.stem
    folder.mkdir(exist_ok=True)
    with av.open(video) as container:
        for number, frame in enumerate(container.decode(video=0)):
            frame.to_image().save(folder / f"{number:04}.jpg", quality=95)
    return folder


def calls(run: dict[str, Any], experiment: dict[str, Any]) -> dict[str, float]:
    """Seconds for each, in a new process, so with its imports."""
    folder, (port,) = run["folder"].parent, run["inputs"].values()

    def python(code: str) -> tuple[str, ...]:
        return sys.executable, "-c", f"import mpsearch; {code}"

    commands = {
        "--help": (*MPSEARCH, "--help"),
        "import mpsearch": python("pass"),
        "init": (*MPSEARCH, "init", experiment["model"], "--output", "new.yaml"),
        "run, when finished": (*MPSEARCH, "run", "experiment.yaml"),
        "build": (*MPSEARCH, "build", "run/plan.yaml"),
        "build --gpu sm89": (*MPSEARCH, "build", "run/plan.yaml", "--gpu", "sm89", "--output", "sm89"),
        "inspect": (*MPSEARCH, "inspect", "run/best.onnx"),
        "inspect --profile": (*MPSEARCH, "inspect", "run/best.onnx", "--profile", "--target", "onnxruntime"),
        "report": (*MPSEARCH, "report", "run"),
        "load and one call": python(f"import numpy; mpsearch.load('run')(numpy.zeros({port['opt']}, 'f'))"),
        "open_run, front and trials": python("r = mpsearch.open_run('run'); r.front, r.trials"),
        "evaluate": python("mpsearch.open_run('run').evaluate({'*': 'int8'})"),
    }
    seconds = {"run": run["wall_seconds"]}
    for name, command in commands.items():
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds[name] = time.perf_counter() - start
    resumed = common.search(folder.name, experiment | {"max_miou_loss": 1.5 * run["budget"]["loss"]}, cold=False)
    return seconds | {"run, resumed with another budget": resumed["wall_seconds"]}


def main() -> None:
    results = {}
    for name, images in (("resnet18", SAMPLES), ("vit", frames(SAMPLES / "vtest.avi"))):
        experiment = common.backbone(name, images)
        run = common.search(name, experiment)
        results[name] = common.outcome(run) | {"calls": calls(run, experiment)}
    common.publish("untuned", results)
