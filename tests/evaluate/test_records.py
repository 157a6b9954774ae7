"""No model runs twice on one image, and nothing that was kept stands in for something else."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import mpsearch
from mpsearch.evaluate import jobs, records
from mpsearch.evaluate.worker import EngineHandle


@pytest.fixture
def scored(monkeypatch):
    """How many images each call has scored."""
    counts, do = [], EngineHandle.do

    def counting(self, job, *arguments, **more):
        if job is jobs.measure:
            counts.append(len(arguments[1]))
        return do(self, job, *arguments, **more)

    monkeypatch.setattr(EngineHandle, "do", counting)
    return counts


def proof(result):
    best = result.summary["best"]
    return best["miou_loss"], best["label_free_loss"], best["score"], result.summary["classes"]


def test_what_was_measured_is_kept_until_it_is_damaged_or_the_question_changes(small, scored):
    data = {"images": "images", "masks": "masks"}
    first = mpsearch.run(small(data=data, max_miou_loss=0.05), progress=False)
    assert first.best.plan.has_eight_bits

    def built(name, **more):
        scored.clear()
        return proof(mpsearch.build("run/plan.yaml", output=name, progress=False, **more))

    assert built("kept") == proof(first) and not scored
    for path in records.FOLDER.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert built("damaged") == proof(first) and sum(scored) == 2 * 18

    mask = min(Path("masks").iterdir())
    Image.fromarray(np.roll(np.asarray(Image.open(mask)), 5, 0)).save(mask)
    assert built("other-mask") != proof(first) and sum(scored) == 2 * 18

    model = onnx.load("model.onnx")
    last = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    last.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(last) * np.float32(1.2), last.name))
    onnx.save(model, "retrained.onnx")
    built("retrained", model="retrained.onnx")
    assert sum(scored) == 2 * 18


def test_a_new_plan_is_scored_against_the_kept_reference_as_against_a_fresh_one(tiny, scored):
    result = mpsearch.run(tiny(), progress=False)
    scored.clear()
    kept = result.evaluate({"*": "int8", "/head/*": "fp32"})
    images = sum(scored)
    shutil.rmtree(records.FOLDER)
    assert result.evaluate({"*": "int8", "/head/*": "fp32"}).loss == kept.loss > 0
    assert images <= 18 and sum(scored) == images + 2 * 18
