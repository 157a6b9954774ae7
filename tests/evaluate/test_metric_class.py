"""A metric class gets all that mIoU has."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn.metrics import f1_score

import mpsearch
from mpsearch import InputError
from mpsearch.data.split import spread
from tests.scenes import check_reference, colour_model, loss_of, records_of, save, scene, scenes, task_of
from tests.support import ROOT, execute, parse

ACCURACY = """
import json
from dataclasses import dataclass

import numpy as np

@dataclass
class Hits:
    right: int
    pixels: int

class Accuracy:
    def measure(self, outputs, sample):
        assert sample.name == sample.path.name and outputs["y"].shape == (1, 4, 48, 48)
        if sample.label_path is None:
            return Hits(0, 0)
        true = np.array(json.loads(sample.label_path.read_text()))
        return Hits(int((outputs["y"][0].argmax(0) == true).sum()), true.size)

    def score(self, records):
        return sum(r.right for r in records) / sum(r.pixels for r in records)
"""


def accuracy_task(code=ACCURACY):
    Path("labels").mkdir(exist_ok=True)
    for seed in range(9):
        save(f"images/{seed}.png", scene(seed)[0])
        if seed:
            Path(f"labels/{seed}.json").write_text(str(scene(seed)[1].tolist()))
    Path("own.py").write_text(code)
    return task_of(
        colour_model(shape=(2, 3, 48, 48)), {"images": "images", "masks": "labels"}, metric="own.py:Accuracy"
    )


def spoil_a_row(outputs):
    outputs["y"][:, :, 0] *= -1
    return outputs


def test_the_loss_is_how_much_worse_than_fp32_the_score_is():
    task = accuracy_task()
    check_reference(task)
    loss = loss_of(task, spoil_a_row)
    assert (loss.fp32_score, loss.value) == (1, pytest.approx(1 / 48)) and loss.score == pytest.approx(47 / 48)
    errors = accuracy_task(ACCURACY.replace("return sum", "return 1 - sum") + "    higher_is_better = False")
    assert loss_of(errors, spoil_a_row).value == pytest.approx(1 / 48)
    before = accuracy_task().data_digest
    Path("labels/0.json").write_text(str(scene(0)[1].tolist()))
    assert len({before, accuracy_task().data_digest, errors.data_digest}) == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return sum", "return 1 - sum", "set higher_is_better = False"),
        ("return sum", "return 0 * sum", "no worse with its outputs shuffled"),
        ("true.size", "true.sise", r"in measure, on 1\.png: .*own\.py:18: AttributeError"),
        ("r.right", "r.rigth", r"in score: .*own\.py:21: AttributeError"),
        ("return Hits(0, 0)", "return (n for n in ())", "cannot pickle 'generator'"),
        ("def score", "def scores", "Check its score"),
        ("class Accuracy", "class Acuracy", "Did you mean 'Acuracy'"),
    ],
)
def test_a_mistake_in_the_class_is_named(old, new, message):
    with pytest.raises(InputError, match=message):
        check_reference(accuracy_task(ACCURACY.replace(old, new)))


def test_dice_agrees_with_scikit_learn():
    data = scenes(3)
    data["masks"] = [np.roll(mask, 2, 1) for mask in data["masks"]]
    task = task_of(colour_model(), data, metric="dice", max_loss=0.02)
    expected = f1_score(np.ravel(data["masks"]), np.ravel(scenes(3)["masks"]), average="macro")
    assert task.metric.score(records_of(task)) == pytest.approx(expected)
    assert (task.metric.name, task.metric.budget(task.experiment).loss) == ("Dice loss against masks", 0.02)


def test_the_depth_example_searches_resumes_and_builds():
    shutil.copytree(ROOT / "experiments" / "metrics", ".", dirs_exist_ok=True)
    body = "a = Conv<pads=[1,1,1,1]>(x, w) r = Relu(a) b = Conv(r, v) s = Softplus(b) y = Add(s, one)"
    model = parse("(float[1,3,48,48] x) => (float y)", body, w=(16, 3, 3, 3), v=(1, 16, 1, 1), one=np.float32(1))
    onnx.save(model, "depth.onnx")

    def depths(model):
        feeds = [{"x": scene(seed)[0].transpose(2, 0, 1)[None].astype("f") / 255} for seed in range(12)]
        return np.array([execute(model, feed)[0][0, 0] for feed in feeds])

    true = np.rint(depths(model) * np.random.default_rng(0).uniform(990, 1010, (12, 48, 48))) / 1000
    for seed, depth in enumerate(true):
        save(f"images/{seed}.png", scene(seed)[0])
        save(f"depths/{seed}.png", np.rint(1000 * depth).astype(np.uint16))
    mpsearch.run("depth.yaml", target="onnxruntime", search={"trials": 1})
    result = mpsearch.run("depth.yaml", target="onnxruntime")
    before, after = (np.mean(np.abs(depths(path) - true) / true) for path in ("depth.onnx", "results/depth/best.onnx"))
    best = result.summary["best"]
    assert [result.summary["baseline"]["score"], best["score"]] == pytest.approx([before, after], abs=1e-4)
    assert "int8" in best["layers"] and best["loss_interval"][0] < best["miou_loss"] < best["loss_interval"][1]
    assert best["held_out"]["images"] == 4 and not Path("results/depth/previous").exists()
    assert mpsearch.build("results/depth/plan.yaml", "built").best.loss == pytest.approx(after - before, abs=1e-4)


def test_the_coco_example_scores_a_real_detector(fixtures, untuned):
    pytest.importorskip("pycocotools")
    shutil.copytree(ROOT / "experiments" / "metrics", ".", dirs_exist_ok=True)
    subprocess.run([sys.executable, "boxes_from_masks.py", fixtures / "pedestrians" / "masks", "boxes"], check=True)
    data = {"images": spread(sorted((fixtures / "pedestrians" / "images").iterdir()), 9)}
    model, search = fixtures / "models" / "yolox_nano.onnx", {"trials": 1}
    result = mpsearch.run("coco.yaml", model=model, data=data, target="onnxruntime", search=search)
    assert result.summary["baseline"]["score"] > 0.6 and result.best.within_budget
    assert result.trials.miou_loss[0] != 0
