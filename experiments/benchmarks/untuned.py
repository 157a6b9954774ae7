"""Models that mpsearch was not developed on, and the time of everything that users call, on a small and a large one."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import common
import numpy as np
import referee
from PIL import Image, ImageDraw, ImageFont

MPSEARCH = (sys.executable, "-m", "mpsearch")
SMALL, LARGE = "pphumanseg_lite", "resnet50"


def pages(folder: Path) -> str:
    """Pictures of text, for the text detector."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(60):
        page = Image.new("RGB", (480, 320), tuple(random.integers(190, 256, 3).tolist()))
        for top in range(10, 290, 50):
            text = "".join(random.choice(list("abcdefghiklmnoprstu ABC 123"), 20))
            ImageDraw.Draw(page).text(
                (random.integers(150), top), text, "black", ImageFont.load_default(int(random.integers(14, 30)))
            )
        page.save(folder / f"{number}.png")
    return str(folder)


def experiments() -> dict[str, dict[str, Any]]:
    people, unit = referee.FIXTURES / "pedestrians", {"mean": 0.5, "std": 0.5}
    streets = {"images": str(referee.FIXTURES / "camvid" / "calib")}
    photos = {"images": str(people / "images")}
    labelled = photos | {"masks": str(people / "masks"), "label_map": {0: 0, "other": 1}}
    found = {
        "pphumanseg_lite": {"input": unit | {"shape": [1, 3, 224, 398]}, "data": labelled},
        "ppocrv4_det": {
            "input": unit | {"shape": [1, 3, 320, 480], "color": "bgr"},
            "data": {"images": pages(common.WORK / "pages")},
        },
        "twinlitenet": {"data": streets},
        "deeplabv3_voc": {"input": unit, "data": photos},
        "yolox_nano": {
            "input": {"divide_by": 1, "color": "bgr", "resize": "letterbox"},
            "data": photos,
            "metric": "similarity",
        },
    }
    resnet = common.WORK / "resnet50.onnx"
    if not resnet.exists():
        subprocess.run(
            [os.environ.get("TORCH_PYTHON", sys.executable), Path(__file__).with_name("resnet.py"), resnet], check=True
        )
    found = {name: own | {"model": str(referee.source(name)), "target": "onnxruntime"} for name, own in found.items()}
    return found | {LARGE: common.camvid(LARGE, masks=False, model=str(resnet), data=streets, max_miou_loss=0.05)}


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
    models, times = {}, {}
    for name, experiment in experiments().items():
        run = common.search(name, experiment)
        best = run["best"]
        models[name] = {
            "fp32_ms": run["baseline"]["latency_ms"],
            "ms": best["latency_ms"],
            "speedup": best["speedup"]["ratio"],
        }
        models[name] |= {
            "metric": run["loss"],
            "budget": run["budget"]["loss"],
            "loss": best["miou_loss"],
            "layers": best["layers"],
        }
        models[name] |= {"seconds": run["wall_seconds"], "peak_gb": run["peak_gb"]}
        common.timed(
            *MPSEARCH, "build", run["folder"] / "plan.yaml", "--gpu", "sm89", "--output", run["folder"] / "accepted"
        )
        if name in (SMALL, LARGE):
            times[name] = calls(run, experiment)
    common.publish("untuned", {"models": models, "seconds": times})
