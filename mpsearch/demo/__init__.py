"""The demo: a small trained model, and generated images that it has not seen."""

import io
from importlib import resources
from pathlib import Path

from PIL import Image

from mpsearch.demo.scenes import MEAN, STD, scene
from mpsearch.files import write_whole

IMAGES = 120  # seeds 0 to 119; training starts at a million
EXPERIMENT = f"""\
model: model.onnx
input:
  mean: {list(MEAN)}
  std: {list(STD)}
data:
  images: images
  # masks: masks  # with them, the loss is FP32's mIoU minus the plan's; without, it is the stricter label-free one
max_miou_loss: 0.0015
target: onnxruntime
output: ../demo
"""


def write_demo(results: Path) -> Path:
    """Writes the model, images and masks into `results`/demo-data, and returns the experiment file. Files that are
    there already are kept, so the demo can be edited and run again."""
    folder = results / "demo-data"
    files = {
        "experiment.yaml": EXPERIMENT.encode(),
        "model.onnx": (resources.files(__name__) / "model.onnx").read_bytes(),
    }
    for seed in range(IMAGES):
        names = [f"{kind}/{seed:03}.png" for kind in ("images", "masks")]
        if not all((folder / name).exists() for name in names):
            for name, pixels in zip(names, scene(seed), strict=True):
                Image.fromarray(pixels).save(buffer := io.BytesIO(), "png", compress_level=1)
                files[name] = buffer.getvalue()
    for name, content in files.items():
        if not (folder / name).exists():
            write_whole(folder / name, content)
    return folder / "experiment.yaml"
