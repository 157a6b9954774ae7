"""Default runs on models of other kinds and from other exporters."""

from pathlib import Path
from typing import Any

import common
import numpy as np
import referee
from PIL import Image, ImageDraw, ImageFont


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
    streets = referee.FIXTURES / "camvid" / "calib"
    photos = {"images": str(people / "images")}
    labelled = photos | {"masks": str(people / "masks"), "label_map": {0: 0, "other": 1}}
    found = {
        "pphumanseg_lite": {"input": unit | {"shape": [1, 3, 224, 398]}, "data": labelled},
        "ppocrv4_det": {
            "input": unit | {"shape": [1, 3, 320, 480], "color": "bgr"},
            "data": {"images": pages(common.WORK / "pages")},
        },
        "twinlitenet": {"data": {"images": str(streets)}},
        "deeplabv3_voc": {"input": unit, "data": photos},
        "yolox_nano": {
            "input": {"divide_by": 1, "color": "bgr", "resize": "letterbox"},
            "data": photos,
            "metric": "similarity",
        },
    }
    found = {name: own | {"model": str(referee.source(name)), "target": "onnxruntime"} for name, own in found.items()}
    return found | {name: common.backbone(name, streets) for name in ("resnet50", "dinov2")}


def main() -> None:
    models = {}
    for name, experiment in experiments().items():
        run = common.search(name, experiment)
        models[name] = common.outcome(run)
        common.timed(*common.MPSEARCH, "build", "plan.yaml", "--gpu", "sm89", "--output", "sm89", cwd=run["folder"])
    common.publish("others", models)
