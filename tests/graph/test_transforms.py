"""Each step in a Paddle export's settings is followed, or refused by its name."""

from pathlib import Path

import onnx
import pytest

from mpsearch import InputError
from mpsearch.cli.scaffold import write_experiment
from mpsearch.config import yamlfile
from mpsearch.config.experiment import Input
from mpsearch.graph import paddle
from tests.scenes import colour_model

STREET, PHONE = (2048, 1024), (600, 800)
KEEP_RATIO = "{type: Resize, target_size: [2048, 512], keep_ratio: true}"
OCR = """
PreProcess:
  transform_ops:
  - DecodeImage: {channel_first: false, img_mode: BGR}
  - DetLabelEncode: null
  - DetResizeForTest: {%s}
  - NormalizeImage: {mean: [0.1, 0.2, 0.3], std: [0.5, 0.5, 0.5], order: hwc, scale: 1./255.}
  - ToCHWImage: null
"""


def deployed(steps, sizes=(STREET,), **given):
    Path("deploy.yaml").write_text(f"Deploy:\n  transforms: [{steps}, {{type: Normalize}}]\n")
    return paddle.preprocessing(Path(), [Input.model_validate(given)], sizes)


@pytest.mark.parametrize(
    ("steps", "height", "width"),
    [
        (KEEP_RATIO, 512, 1024),
        ("{type: Resize, target_size: [500, 300], size_divisor: 32}", 320, 512),
        ("{type: Resize, target_size: [2048, 500], keep_ratio: true, size_divisor: 32}", 512, 1024),
        ("{type: ResizeByShort, short_size: 256}", 256, 512),
        ("{type: ResizeByLong, long_size: 256}", 128, 256),
        ("{type: LimitLong, max_long: 512}", 256, 512),
    ],
)
def test_sizes_are_those_that_paddle_would_give(steps, height, width):
    assert deployed(steps).shape.opt == (1, 3, height, width)


@pytest.mark.parametrize(
    ("steps", "more", "name"),
    [
        (KEEP_RATIO, {"sizes": [STREET, PHONE]}, "Resize with keep_ratio"),
        (KEEP_RATIO, {"shape": [1, 3, 512, 2048]}, "Resize with keep_ratio"),
        ("{type: ResizeByShort, short_size: 256}", {"sizes": [STREET, PHONE]}, "ResizeByShort"),
        ("{type: ResizeByLong, long_size: 512}, {type: Padding, target_size: [512, 512]}", {}, "Padding"),
        ("{type: Resize, target_size: [64, 64], interp: NEAREST}", {}, "interp: NEAREST"),
        ("{type: Resize, target_size: [64, 64], antialias: true}", {}, "antialias"),
        ("{type: CenterCrop}", {}, "CenterCrop"),
    ],
)
def test_steps_that_cannot_be_followed_are_named_and_can_be_replaced(steps, more, name):
    with pytest.raises(InputError, match=name):
        deployed(steps, **more)
    replaced = deployed(steps, shape=[1, 3, 512, 512], resize="pad")
    assert (replaced.shape, replaced.mean) == (None, (0.5,))


def test_inference_yml_is_read():
    Path("inference.yml").write_text(OCR % "image_shape: [736, 1280]")
    found = paddle.preprocessing(Path())
    assert (found.shape.opt, found.color, found.divide_by) == ((1, 3, 736, 1280), "bgr", 255)
    assert found.mean == (0.1, 0.2, 0.3)
    Path("inference.yml").write_text(OCR % "resize_long: 960")
    with pytest.raises(InputError, match="DetResizeForTest"):
        paddle.preprocessing(Path(), (), [STREET])


def test_init_leaves_sizing_that_it_cannot_follow_as_a_question(monkeypatch):
    onnx.save(colour_model(shape=("n", 3, "h", "w")), "converted.onnx")
    monkeypatch.setattr(paddle, "convert", lambda given: Path("converted.onnx"))
    deployed(KEEP_RATIO)
    write_experiment(Path.cwd(), Path("experiment.yaml"))
    assert "Resize with keep_ratio" in Path("experiment.yaml").read_text()
    settings = yamlfile.read(Path("experiment.yaml"))[0]["input"]
    assert settings.keys().isdisjoint({"shape", "resize"})
    assert Input.model_validate(settings).mean[0] == 0.5
