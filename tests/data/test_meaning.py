"""Each output is scored as what it is, and one that could be either thing is asked about."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import mpsearch
from mpsearch import InputError
from mpsearch.evaluate.metrics.miou import AGAINST_FP32
from tests.scenes import colour_model, loss_of, scenes, task_of

DATA = scenes()
IMAGES = {"images": DATA["images"]}
ONE_CHANNEL = {"w": (1, 4, 1, 1)}
# Two wholes, and a part that lies inside the first and is less sure of itself.
NESTED = {"w": np.float32([[-1, 1, 0, 0], [-1, 0, 1, 0], [-0.2, 0.2, 0, 0]])[..., None, None]}


def two_heads(second="aux"):
    return colour_model(f"y = Relu(s) {second} = Conv(s, w)", f"float y, float {second}", w=(4, 4, 1, 1))


def without_last_channel(outputs):
    return {"y": outputs["y"] * np.float32([1, 1, 0])[:, None, None]}


@pytest.mark.parametrize(
    ("ending", "outputs"), [("c = Conv(s, w) y = Sigmoid(c)", {}), ("y = Conv(s, w)", {"y": "multilabel"})]
)
def test_overlapping_channels_are_each_scored(ending, outputs):
    task = task_of(colour_model(ending, **NESTED), IMAGES, outputs=outputs)
    assert loss_of(task, without_last_channel).value == pytest.approx(1 / 3)


def test_multilabel_masks_have_a_band_for_each_channel():
    model = colour_model("c = Conv(s, w) y = Sigmoid(c)", **NESTED)
    free = task_of(model, IMAGES)
    loss_of(free, dict)
    masks = [free.metric.expected(index, 0, AGAINST_FP32).transpose(1, 2, 0) for index in range(18)]
    task = task_of(model, IMAGES | {"masks": masks}, outputs={"y": "multilabel"})
    assert loss_of(task, without_last_channel).with_masks == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("model", "data", "question"),
    [
        (colour_model("y = Conv(s, w)", **ONE_CHANNEL), IMAGES, r"outputs: \{y: classes\} or \{y: values\}"),
        (colour_model("c = Conv(s, w) p = Sigmoid(c) y = Mul(p, p)", **NESTED), IMAGES, r"\{y: multilabel\}"),
        (two_heads("side"), IMAGES | {"masks": {"y": DATA["masks"]}}, r"\{side: drop\}"),
        (two_heads("aux_logits"), IMAGES, r"\{aux_logits: drop\}"),
        (colour_model("y = Identity(s) z = Add(s, s)", "float y, float z"), IMAGES, r"\{z: drop\}"),
        (colour_model("y = ReduceMean<axes=[2,3]>(s)"), IMAGES, r"\{y: values\}"),
    ],
)
def test_what_is_not_certain_is_asked(model, data, question):
    with pytest.raises(InputError, match=question):
        task_of(model, data)


@pytest.mark.parametrize(
    ("ending", "data"),
    [
        ("c = Conv(s, w) y = Sigmoid(c)", IMAGES),
        ("y = Conv(s, w)", IMAGES | {"masks": [mask % 2 for mask in DATA["masks"]]}),
    ],
)
def test_one_channel_with_a_sigmoid_or_masks_is_a_mask(ending, data):
    (output,) = task_of(colour_model(ending, **ONE_CHANNEL), data).metric.outputs
    assert (output.classes, output.multilabel) == (2, False)


def test_values_are_compared_as_numbers():
    task = task_of(colour_model("y = Conv(s, w)", **ONE_CHANNEL), IMAGES, outputs={"y": "values"})
    assert loss_of(task, lambda outputs: {"y": outputs["y"] * 1.2}).value == pytest.approx(0.2)


def test_values_beside_masks_have_a_budget_of_their_own():
    task = task_of(two_heads("depth"), DATA, outputs={"depth": "values"}, max_loss=0.1)
    loss = loss_of(task, lambda outputs: outputs | {"depth": outputs["depth"] * 1.2})
    assert loss.value == 0
    assert task.metric.budget(task.experiment).used(loss, margin=0) == pytest.approx(2)


def test_a_kept_output_is_not_scored():
    task = task_of(two_heads(), DATA, outputs={"aux": "keep"})
    assert list(task.dataset.fp32) == ["y", "aux"]
    assert loss_of(task, lambda outputs: outputs | {"aux": -outputs["aux"]}).label_free == 0


def test_each_meaning_has_a_digest_of_its_own():
    kinds = ("classes", "multilabel", "values", "keep", "drop")
    assert len({task_of(two_heads(), IMAGES, outputs={"aux": kind}).data_digest for kind in kinds}) == len(kinds)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"auxx": "drop"}, "Did you mean 'aux'"),
        ({"y": "keep", "aux": "drop"}, "nothing to hold to the budget"),
        ({"y": "values", "aux": "drop"}, "There are masks for 'y', but outputs says values"),
    ],
)
def test_contradictions_are_named(outputs, message):
    with pytest.raises(InputError, match=message):
        task_of(two_heads(), DATA, outputs=outputs)


def test_a_dropped_head_leaves_the_export_and_the_plan_builds_without_the_source():
    onnx.save(two_heads(), "model.onnx")
    settings = {"outputs": {"aux": "drop"}, "target": "onnxruntime", "search": {"trials": 2}}
    result = mpsearch.run(model="model.onnx", data=DATA, **settings)
    assert [output.name for output in onnx.load(result.folder / "best.onnx").graph.output] == ["y"]
    assert list(result.best.plan) == ["Conv_0"]
    Path("model.onnx").unlink()
    shutil.move(result.folder, "moved")
    assert mpsearch.build("moved/plan.yaml", "built", **DATA).best.within_budget
