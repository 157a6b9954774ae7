"""Kinds of model that people have, searched on the CPU and built for TensorRT."""

import numpy as np
import onnx
import pytest

import mpsearch
from mpsearch import InputError
from tests.scenes import COLOURS, SIZE, colour_model, scene, scenes, task_of
from tests.support import execute, needs_rtx, parse

HEAD = {"w": (8, 3, 3, 3), "v": (4, 8, 1, 1)}
BYTES = {
    "transposed": "t = Transpose<perm=[0,3,1,2]>(x) f = Cast<to=1>(t)",
    "reordered": "g = Gather<axis=3>(x, order) t = Transpose<perm=[0,3,1,2]>(g) f = Cast<to=1>(t)",
    "padded": "t = Transpose<perm=[0,3,1,2]>(x) p = Pad(t, pads) f = Cast<to=1>(p)",
    "halved": "t = Transpose<perm=[0,3,1,2]>(x) z = Resize(t, , half) f = Cast<to=1>(z)",
    "through integers": "t = Transpose<perm=[0,3,1,2]>(x) i = Cast<to=6>(t) f = Cast<to=1>(i)",
}


def search(model, data, **more):
    settings = {"target": "onnxruntime", "search": {"trials": 2}, "pin": {"Conv_0": "int8"}}
    return mpsearch.run(model=model, data=data, progress=False, **settings, **more)


def bytes_model(start):
    body = f"{start} n = Div(f, full) c = Conv<pads=[1,1,1,1]>(n, w) r = Relu(c) y = Conv(r, v)"
    weights = HEAD | {"full": np.float32(255), "order": np.int64([2, 1, 0])}
    weights |= {"pads": np.int64([0, 0, 1, 1] * 2), "half": np.float32([1, 1, 0.5, 0.5])}
    return parse(f"(uint8[1,{SIZE},{SIZE},3] x) => (float y)", body, **weights)


def finder(batch=1):
    """A head on the pixels of the second colour, however many there are."""
    ending = """
        t = Transpose<perm=[0,2,3,1]>(s) rows = Reshape(t, flat) best = ArgMax<axis=1, keepdims=0>(rows)
        hit = Equal(best, one) at = NonZero(hit) places = Squeeze(at, first) found = Gather(rows, places)
        m = MatMul(found, w) r = Relu(m) y = MatMul(r, v)
    """
    weights = {"flat": np.int64([-1, 4]), "one": np.int64(1), "first": np.int64([0]), "w": (4, 16), "v": (16, 3)}
    return colour_model(ending, shape=(batch, 3, SIZE, SIZE), **weights)


def with_empty_scenes():
    """The first, and every third after it, holds nothing that the finder looks for."""
    pairs = [scene(seed) for seed in range(18)]
    for image, mask in pairs[::3]:
        image[mask == 1] = COLOURS[0]
    return {"images": [image for image, _ in pairs]}


def volume_model():
    body = "c = Conv<pads=[1,1,1,1,1,1]>(x, w) r = Relu(c) y = Conv(r, v)"
    return parse("(float[1,2,6,16,16] x) => (float y)", body, w=(8, 2, 3, 3, 3), v=(3, 8, 1, 1, 1))


def volumes():
    return list(np.random.default_rng(0).normal(size=(12, 2, 6, 16, 16)).astype("f"))


@pytest.mark.parametrize("start", BYTES.values(), ids=BYTES)
def test_bytes_are_cast_before_they_are_moved(start):
    task = task_of(bytes_model(start), {"images": scenes(6)["images"]})
    prepared = onnx.load_from_string(task.prepared.serialize())
    assert [node.op_type for node in prepared.graph.node if "x" in node.input] == ["Cast"]
    assert task.feed["x"].dtype == np.uint8
    np.testing.assert_allclose(task.dataset.fp32["y"], execute(bytes_model(start), task.feed)[0], atol=1e-5)


def test_outputs_of_varying_size_are_searched():
    data = with_empty_scenes()
    result = search(finder(), data, metric="similarity", max_loss=0.2)
    assert 0 < result.best.loss <= 0.2
    assert not result.trials.error.any()
    run = mpsearch.load(result.folder)
    for seed, expected in ((0, 0), (1, np.count_nonzero(scene(1)[1] == 1))):
        assert run((data["images"][seed] / 255).astype("f").transpose(2, 0, 1)[None]).shape == (expected, 3)


def test_varying_outputs_need_a_batch_of_one():
    with pytest.raises(InputError, match="'y' depends on the pictures"):
        task_of(finder(batch=2), with_empty_scenes(), metric="similarity")


def test_volumes_are_scored_against_their_masks():
    images = volumes()
    masks = [execute(volume_model(), {"x": image[None]})[0][0].argmax(0) for image in images]
    summary = search(volume_model(), {"images": images, "masks": masks}, max_miou_loss=0.1).summary
    assert summary["baseline"]["miou"] == pytest.approx(1, abs=1e-3)
    assert sum(row["pixels"] for row in summary["classes"]) == 12 * 6 * 16 * 16
    assert 0 < summary["best"]["miou_loss"] <= 0.1


@needs_rtx
@pytest.mark.parametrize("kind", ["bytes", "volumes"])
def test_plans_build_for_tensorrt(kind):
    if kind == "bytes":
        result = search(bytes_model(BYTES["transposed"]), {"images": scenes()["images"]}, max_miou_loss=0.5)
    else:
        result = search(volume_model(), {"images": volumes()}, max_miou_loss=0.5)
    built = mpsearch.build(result.folder / "plan.yaml", "built", gpu="sm89", progress=False)
    assert (built.folder / "best.engine").stat().st_size
