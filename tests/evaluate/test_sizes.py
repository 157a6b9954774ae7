"""A shape range is calibrated across, and held to the budget at both ends."""

import numpy as np
import pytest

import mpsearch
from mpsearch.evaluate.metrics.miou import AGAINST_MASKS
from mpsearch.quantize.statistics import gather
from mpsearch.report.summary import read_summary
from mpsearch.report.text import accuracy
from tests.scenes import colour_model, scenes, task_of

DYNAMIC = ("n", 3, "h", "w")


def between(low, high, batch=1):
    return {"shape": {"min": [1, 3, low, low], "opt": [1, 3, 48, 48], "max": [batch, 3, high, high]}}


def blurring():
    """It averages over more than a small picture holds."""
    return colour_model("y = AveragePool<kernel_shape=[5,5], pads=[2,2,2,2]>(s)", shape=DYNAMIC)


def test_each_end_has_the_pictures_and_masks_at_its_own_size():
    images, masks = scenes(8, size=96).values()
    data = {"images": iter(images), "masks": iter(masks)}
    ends = task_of(colour_model(shape=DYNAMIC), data, input=between(24, 96, batch=2)).ends
    assert {name: end.feed["x"].shape for name, end in ends.items()} == {"min": (1, 3, 24, 24), "max": (2, 3, 96, 96)}
    np.testing.assert_allclose(ends["max"].samples.feed([5])["x"][0], images[5].transpose(2, 0, 1) / 255, atol=1e-6)
    assert np.array_equal(ends["max"].metric.expected(5, 0, AGAINST_MASKS), masks[5])
    assert np.array_equal(ends["min"].metric.expected(5, 0, AGAINST_MASKS), masks[5][::4, ::4])


def test_one_shape_has_no_ends():
    assert task_of(colour_model(), scenes(6)).ends == {}


def test_an_end_where_fp32_means_nothing_moves_towards_opt():
    ends = task_of(blurring(), scenes(8), input=between(2, 48)).ends
    assert list(ends) == ["min"]
    assert 2 < ends["min"].feed["x"].shape[-1] < 48


def test_calibration_sees_the_activations_at_the_ends():
    model = colour_model("t = ReduceSum(s, axes) y = Add(s, t)", shape=DYNAMIC, axes=np.int64([1, 2, 3]))
    peaks = []
    for high in (48, 96):
        task = task_of(model, scenes(8), input=between(48, high))
        peaks.append(np.abs(gather(task.prepared, *task.calibration_set(task.split())).extremes["t"]).max())
    assert peaks[1] == pytest.approx(4 * peaks[0], rel=0.1)


def test_the_verdict_names_the_sizes_that_it_covers():
    result = mpsearch.run(
        model=blurring(), input=between(2, 96), data=scenes(), target="onnxruntime", search={"trials": 2}
    )
    summary, said = result.summary, accuracy(read_summary(result.folder))
    smallest = "x".join(map(str, summary["shapes_checked"]["min"]["x"]))
    assert f"covers inputs from {smallest} to 1x3x96x96, since FP32 itself makes no sense at 1x3x2x2" in said
    assert [part["images"] for part in summary["best"]["at_ends"].values()] == [6, 6]


def test_a_plan_that_fails_only_at_an_end_is_not_taken():
    """Its scores fade with the picture's area, so that at min they lie within a step of 8 bits."""
    ending = "t = ReduceSum(x, axes) k = Pow(t, three) f = Mul(k, small) r = Mul(s, f) y = Conv(r, same)"
    weights = {"axes": np.int64([1, 2, 3]), "three": np.float32(3), "small": np.float32(1e-10)}
    model = colour_model(ending, shape=DYNAMIC, same=np.eye(4, dtype="f")[..., None, None], **weights)
    result = mpsearch.run(
        model=model, input=between(12, 48), data={"images": scenes()["images"]}, target="onnxruntime", progress=False
    )
    assert result.best.plan["Conv_1"] == "fp32"
    assert result.summary["best"]["at_ends"]["min"]["miou_loss"] <= 0.05
    quantized = result.evaluate({"*": "int8"})
    assert quantized.loss <= 0.05
    assert not quantized.within_budget
