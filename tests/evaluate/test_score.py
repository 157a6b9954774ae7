import numpy as np
import onnx_graphsurgeon as gs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import jaccard_score

from mpsearch.data import iou
from mpsearch.data.outputs import mask_output
from mpsearch.graph.inputs import resolve_inputs
from mpsearch.graph.network import annotate
from tests.support import execute, parse


@given(st.integers(0, 10**6), st.integers(2, 20))
def test_miou_agrees_with_scikit_learn(seed, classes):
    random = np.random.default_rng(seed)
    truth = random.integers(0, classes + 1, (3, 40, 40))  # the last label is ignored
    predicted = np.where(random.random(truth.shape) < 0.7, truth % classes, random.integers(0, classes, truth.shape))
    counts = sum(iou.count(t, p, classes) for t, p in zip(truth, predicted, strict=True))
    kept = truth < classes
    assert iou.miou(counts) == pytest.approx(jaccard_score(truth[kept], predicted[kept], average="macro"))


def test_a_stray_pixel_does_not_move_the_score():
    truth = np.repeat([0, 1], 50_000)
    predicted = truth.copy()
    truth[0], predicted[1] = 2, 3
    assert iou.miou(iou.count(truth, predicted, 4)) > 0.9999


def test_a_tiny_foreground_is_still_scored():
    truth = np.repeat([0, 1], [2_000_000, 100])
    assert iou.miou(iou.count(truth, np.zeros_like(truth), 2)) < 0.51


@pytest.mark.parametrize(
    ("ending", "kind", "binary"),
    [
        ("y = Identity(s)", "float", False),
        ("y = Softmax<axis=1>(s)", "float", False),
        ("y = Transpose<perm=[0,2,3,1]>(s)", "float", False),
        ("y = ArgMax<axis=1, keepdims=0>(s)", "int64", False),
        ("a = ArgMax<axis=1>(s) y = Cast<to=1>(a)", "float", False),
        ("y = Sigmoid(s)", "float", True),
        ("y = Identity(s)", "float", True),
    ],
)
def test_every_kind_of_output_gives_the_same_mask(ending, kind, binary):
    weights = {"w": (1 if binary else 5, 3, 1, 1)}
    feed = {"x": np.random.default_rng(0).normal(size=(1, 3, 6, 8)).astype("f")}
    (scores,) = execute(parse("(float[1,3,6,8] x) => (float y)", "y = Conv(x, w)", **weights), feed)
    model = parse(f"(float[1,3,6,8] x) => ({kind} y)", f"s = Conv(x, w) {ending}", **weights)
    network = annotate(gs.import_onnx(model), resolve_inputs(model, ()))
    (values,) = execute(model, feed)
    output = mask_output(network, network.graph.outputs[0], values)
    assert output.classes == (2 if binary else 5)
    assert np.array_equal(output.labels(values), scores[0, 0] > 0 if binary else scores[0].argmax(0))
