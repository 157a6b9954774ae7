"""Ten times the images, Cityscapes' image size, and a thousand layers."""

import itertools
from pathlib import Path
from typing import Any

import common
import numpy as np
import onnx
import referee
from PIL import Image, ImageEnhance


def more_images(folder: Path, times: int) -> Path:
    """CamVid again and again, each time a little darker."""
    folder.mkdir(exist_ok=True)
    for path, copy in itertools.product(referee.files("images"), range(times)):
        ImageEnhance.Brightness(Image.open(path)).enhance(1 - 0.01 * copy).save(
            folder / f"{path.stem}_{copy}.jpg", quality=92
        )
    return folder


def deep_model(path: Path, blocks: int = 499) -> Path:
    """A residual network with random weights, and 1,000 convolutions."""
    random, weights, lines = np.random.default_rng(0), {}, ["x0 = Conv<strides=[4,4]>(x, stem)"]
    for n in range(blocks):
        weights |= {f"v{n}": random.normal(0, 0.08, (32, 32, 3, 3)), f"w{n}": random.normal(0, 0.005, (32, 32, 1, 1))}
        lines.append(f"a{n} = Conv<pads=[1,1,1,1]>(x{n}, v{n}) r{n} = Relu(a{n})")
        lines.append(f"b{n} = Conv(r{n}, w{n}) x{n + 1} = Add(x{n}, b{n})")
    weights |= {"stem": random.normal(0, 0.15, (32, 3, 4, 4)), "head": random.normal(0, 0.2, (3, 32, 1, 1))}
    signature = '<ir_version: 8, opset_import: ["": 17]> deep (float[1,3,64,96] x) => (float[1,3,16,24] y)'
    model = onnx.parser.parse_model(f"{signature} {{ {' '.join(lines)} y = Conv(x{blocks}, head) }}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()
    )
    onnx.save(model, path)
    return path


def figures(run: dict[str, Any]) -> dict[str, Any]:
    ends = [trial["seconds"] for trial in run["trials"]]
    return common.outcome(run) | {
        "trials": len(ends),
        "seconds_a_trial": float(np.median(np.diff(ends))),
        "seconds_to_plan": max(trial["planning_seconds"] for trial in run["trials"]),
    }


def main() -> None:
    base, few = common.camvid("lraspp", masks=False), {"images": str(referee.FIXTURES / "camvid" / "calib")}
    normalized = {"mean": referee.MEAN, "std": referee.STD}
    experiments = {
        "lraspp, 143 images": base,
        "lraspp, 1430 images": base | {"data": base["data"] | {"images": str(more_images(common.WORK / "many", 10))}},
        "liteseg at 1024x2048, 64 images": common.camvid(
            "liteseg", masks=False, data=few, input=normalized | {"shape": [1, 3, 1024, 2048]}
        ),
    }
    common.publish(
        "scale", {name: figures(common.search("scale", experiment)) for name, experiment in experiments.items()}
    )


def main_deep() -> None:
    model, images = deep_model(common.WORK / "deep.onnx"), {"images": str(referee.FIXTURES / "camvid" / "calib")}
    experiment = {"model": str(model), "input": {"mean": referee.MEAN, "std": referee.STD}, "data": images}
    limits = {"target": "onnxruntime", "max_miou_loss": 0.1, "calibration": {"images": 16}, "search": {"trials": 4}}
    common.publish("deep", {"1000 layers, 64 images": figures(common.search("deep", experiment | limits))})
