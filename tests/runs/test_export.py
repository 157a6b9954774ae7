"""`export`: pixels in, and labels out."""

import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

import mpsearch
from mpsearch import InputError
from mpsearch.config import yamlfile
from mpsearch.config.experiment import Experiment
from mpsearch.evaluate.task import load_task
from mpsearch.graph.source import load_source
from tests.support import demo_tensor, execute, needs_rtx, parse

BOTH = {"input": "uint8", "output": "labels"}
MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])
PICTURES = list(np.random.default_rng(0).integers(0, 256, (6, 16, 24, 3), np.uint8))


def exported(model, folder, export=BOTH, images=PICTURES, **settings):
    given = {"model": model, "data": {"images": images}, "export": export}
    given["input"] = {"mean": MEAN.tolist(), "std": STD.tolist()}
    experiment = yamlfile.validate(given | settings, Experiment, base=folder, where="test")
    return load_task(experiment, load_source(model), folder / "scratch").prepared.serialize()


def enlarged(scores, shape):
    planes = [Image.fromarray(plane).resize(shape[::-1], Image.Resampling.BILINEAR) for plane in scores]
    return np.array(planes)


NCHW, NHWC = "(float[1,3,16,24] x)", "(float[1,16,24,3] x)"
FIRST_LAYERS = {
    "no padding": (NCHW, "y = Conv<strides=[2,2]>(x, w)", 0),
    "padding": (NCHW, "y = Conv<pads=[1,1,0,0]>(x, w)", 1),
    "same padding": (NCHW, 'y = Conv<auto_pad="SAME_UPPER">(x, w)', 1),
    "channels last": (NHWC, "t = Transpose<perm=[0,3,1,2]>(x) y = Conv<strides=[2,2]>(t, w)", 0),
    "no convolution first": (NHWC, "r = Relu(x) t = Transpose<perm=[0,3,1,2]>(r) y = Conv<strides=[2,2]>(t, w)", 2),
    "half": ("(float16[1,3,16,24] x)", "c = Cast<to=1>(x) y = Conv<strides=[2,2]>(c, w)", 0),
}


@pytest.mark.parametrize(("signature", "body", "steps"), FIRST_LAYERS.values(), ids=FIRST_LAYERS)
def test_normalizing_folds_into_the_first_layer_only_where_that_is_exact(signature, body, steps, tmp_path):
    model = parse(f"{signature} => (float y)", body, w=(4, 3, 2, 2))
    ours, pixels = exported(model, tmp_path, {"input": "uint8"}), PICTURES[0][None]
    normalized = ((pixels / 255 - MEAN) / STD).astype("f2" if "float16" in signature else "f4")
    (expected,) = execute(model, {"x": normalized if signature == NHWC else normalized.transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(execute(ours, {"x": pixels})[0], expected, atol=3e-3 if "16[" in signature else 1e-5)
    assert sum(node.op_type in ("Sub", "Mul") for node in onnx.load_from_string(ours).graph.node) == steps


def test_a_source_that_takes_bytes_channels_first_gets_them_last(tmp_path):
    model = parse("(uint8[1,3,16,24] x) => (float y)", "c = Cast<to=1>(x) y = Conv(c, w)", w=(4, 3, 1, 1))
    ours, pixels = exported(model, tmp_path, {"input": "uint8"}, input={}), PICTURES[0][None]
    np.testing.assert_allclose(execute(ours, {"x": pixels})[0], execute(model, {"x": pixels.transpose(0, 3, 1, 2)})[0])


HEADS = {
    "logits": ("float", 4, "y = Identity(s)"),
    "softmax": ("float", 4, "y = Softmax<axis=1>(s)"),
    "channels last": ("float", 4, "t = Transpose<perm=[0,2,3,1]>(s) y = Softmax(t)"),
    "argmax": ("int64", 4, "y = ArgMax<axis=1, keepdims=0>(s)"),
    "argmax with its axis": ("int64", 4, "y = ArgMax<axis=1>(s)"),
    "sigmoid": ("float", 1, "y = Sigmoid(s)"),
    "many classes": ("float", 300, "y = Identity(s)"),
}


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("kind", "classes", "head"), HEADS.values(), ids=HEADS)
def test_labels_are_the_mask_that_the_user_would_make(kind, classes, head, stride, tmp_path):
    model = parse(f"{NCHW} => ({kind} y)", f"s = Conv<strides={[stride] * 2}>(x, w) {head}", w=(classes, 3, 1, 1))
    feed = {"x": ((PICTURES[0] / 255 - MEAN) / STD).transpose(2, 0, 1)[None].astype("f")}
    (labels,), ((given,),) = execute(exported(model, tmp_path, {"output": "labels"}), feed), execute(model, feed)
    if kind == "int64":
        expected = given.squeeze().repeat(stride, 0).repeat(stride, 1)
    else:
        scores = enlarged(given.transpose(2, 0, 1) if "Transpose" in head else given, (16, 24))
        expected = scores.argmax(0) if classes > 1 else scores[0] > 0.5
    assert labels.dtype == (np.int32 if classes > 256 else np.uint8) and len(np.unique(labels)) > 1
    np.testing.assert_array_equal(labels, expected[None])


def test_a_range_of_shapes_stays_one(tmp_path):
    model = parse("(float[N,3,H,W] x) => (float y)", "y = Conv<strides=[2,2]>(x, w)", w=(4, 3, 1, 1))
    shape = {"min": [1, 3, 8, 8], "opt": [1, 3, 16, 24], "max": [2, 3, 32, 32]}
    ours = exported(model, tmp_path, input={"shape": shape})
    assert execute(ours, {"x": np.zeros((2, 11, 30, 3), np.uint8)})[0].shape == (2, 11, 30)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "similarity"}, "labels leaves none"),
        ({"input": {"preprocess": print}}, "cannot hold input.preprocess"),
        ({"input": {"divide_by": 65535}}, "holds 8 bits"),
        ({"images": [np.zeros((1, 3, 16, 24), "f")]}, "takes pictures"),
        ({"outputs": {"y": "multilabel"}}, "one class for each pixel"),
    ],
)
def test_what_cannot_be_exported_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        exported(parse(f"{NCHW} => (float y)", "y = Conv(x, w)", w=(4, 3, 1, 1)), tmp_path, **settings)


def test_a_run_checks_exports_loads_and_builds_it(small, demo, tmp_path):
    data = {"images": "images", "masks": "masks"}
    result = mpsearch.run(small(export=BOTH, data=data, max_miou_loss=0.01))
    path = tmp_path / "images" / "000.png"
    pixels, model = np.asarray(Image.open(path)), mpsearch.load("run")
    (labels,) = execute("run/best.onnx", {"image": pixels[None]})
    assert result.best.within_budget and "int8" in result.best.plan.values() and labels.dtype == np.uint8
    assert np.mean(labels == execute("model.onnx", {"image": demo_tensor(path)})[0].argmax(1)) > 0.995
    for given in (pixels, pixels[None], [pixels], Image.open(path), path, str(path)):
        np.testing.assert_array_equal(model(given), labels)
    assert np.mean(model(Image.open(path).resize((320, 256))) == labels) > 0.98
    with pytest.raises(InputError, match="pixels from 0 to 255"):
        model(pixels / 255)
    assert mpsearch.inspect("run/best.onnx", profile=True)

    retrained = mpsearch.build("run/plan.yaml", "new", model=demo.parent / "model.onnx")
    shutil.move("model.onnx", "elsewhere.onnx")
    assert mpsearch.build("run/plan.yaml", "alone").best.loss == retrained.best.loss == result.best.loss
    np.testing.assert_array_equal(mpsearch.load("alone")(path), labels)

    with pytest.raises(InputError, match="fits the masks far better"):
        mpsearch.run(small(export=BOTH, data=data, model="elsewhere.onnx", input={"color": "bgr"}))


@needs_rtx
def test_tensorrt_takes_it(small):
    mpsearch.run(small(export=BOTH, search={"trials": 1}, max_miou_loss=0.05))
    assert "best.engine" in mpsearch.build("run/plan.yaml", "engine", gpu="sm89").summary["files"]
