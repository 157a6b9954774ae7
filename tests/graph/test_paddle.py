import importlib.util
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import mpsearch
from mpsearch.graph import paddle
from tests.support import cli


def test_deploy_yaml_gives_the_preprocessing(tmp_path):
    steps = "  - {type: Resize, target_size: [398, 224]}\n  - {type: Normalize, mean: [0.4, 0.5, 0.6]}\n"
    (tmp_path / "deploy.yaml").write_text(f"Deploy:\n  transforms:\n{steps}")
    found = paddle.preprocessing(tmp_path)
    assert (found.shape.opt, found.mean, found.std, found.divide_by) == ((1, 3, 224, 398), (0.4, 0.5, 0.6), (0.5,), 255)


def test_missing_weights_are_named(fixtures):
    done = cli("init", fixtures / "paddle" / "ppliteseg_no_weights")
    assert done.returncode == 2
    assert "model.pdiparams is missing" in done.stderr


@pytest.mark.skipif(not (importlib.util.find_spec("uv") or shutil.which("paddle2onnx")), reason="no Paddle converter")
def test_an_export_converts_and_runs(fixtures, untuned):
    random, pages = np.random.default_rng(0), []
    for _ in range(12):
        pages.append(Image.new("RGB", (256, 128), "white"))
        for top in (10, 70):
            text = "".join(random.choice(list("abcdefgh 123"), 12))
            ImageDraw.Draw(pages[-1]).text((random.integers(40), top), text, "black", ImageFont.load_default(28))
    settings = {"shape": [1, 3, 128, 256], "color": "bgr", "mean": 0.5, "std": 0.5}
    result = mpsearch.run(
        model=fixtures / "paddle" / "ppocrv4_det",
        input=settings,
        data={"images": pages},
        target="onnxruntime",
        search={"trials": 3},
    )
    assert result.best.within_budget
    assert mpsearch.load(result.folder)(np.zeros((1, 3, 128, 256), "f")).shape == (1, 1, 128, 256)
