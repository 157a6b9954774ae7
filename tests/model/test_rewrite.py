import numpy as np
import pytest

from mpsearch.model.inputs import resolve_inputs
from mpsearch.model.prepare import prepare, relative_error, run_fp32
from mpsearch.model.rewrite import rewrite
from tests.support import CPU, execute, laid_out, parse

TWICE = np.float32([1, 1, 2, 2])
ATTENTION = "a = MatMul(x, x) m = Add(a, mask) s = Softmax(m) n = IsNaN(s) g = Where(n, zero, s) y = MatMul(g, x)"
NUMBERS = {"zero": np.float32(0), "three": np.float32(3), "six": np.float32(6)}


@pytest.mark.parametrize(
    ("body", "weights", "ops"),
    [
        (
            "a = Conv(x, w) m = Mul(a, three) s = Add(m, six) p = Add(s, three) c = Clip(p, zero, six) g = Mul(s, c) "
            "y = Div(g, six)",
            {"w": (8, 8, 1, 1), **NUMBERS},
            ["Conv", "HardSwish"],
        ),
        ('u = Resize<mode="linear">(x, , s) y = Conv(u, w)', {"w": (2, 8, 1, 1), "s": TWICE}, ["Conv", "Resize"]),
        ("a = Conv(x, w) y = Conv(a, v)", {"w": (16, 8, 3, 3), "v": (4, 16, 1, 1)}, ["Conv"]),
        ("a = Conv(x, w) y = Conv(a, v)", {"w": (1, 8, 3, 3), "v": (16, 1, 1, 1)}, ["Conv", "Conv"]),
        (
            "a = Conv<strides=[2,2]>(x, w) u = Resize(a, , , z) c = Concat<axis=1>(u, x) y = Conv(c, v)",
            {"w": (64, 8, 2, 2), "v": (16, 72, 1, 1), "z": np.array([1, 64, 8, 8])},
            ["Add", "Conv", "Conv", "Resize"],
        ),
        (ATTENTION, {"mask": np.zeros((8, 8), "f"), "zero": np.float32(0)}, ["MatMul", "MatMul", "Softmax"]),
        (
            ATTENTION,
            {"mask": np.where(np.tri(8, k=-1), 0, -np.inf).astype("f"), "zero": np.float32(0)},
            ["Add", "IsNaN", "MatMul", "MatMul", "Softmax", "Where"],
        ),
    ],
)
def test_rules_apply_and_keep_the_function(body, weights, ops):
    model = parse("(float[1,8,8,8] x) => (float y)", body, **weights)
    layout, feed = laid_out(model, CPU)
    assert sorted(node.op for node in layout.network.graph.nodes) == ops
    assert relative_error(execute(layout.network.serialize(), feed)[0], execute(model, feed)[0]) < 1e-5


def test_depthwise_layers_are_widened():
    body = "a = Conv(x, w) r = Relu(a) d = Conv<group=24>(r, k) y = Conv(d, v)"
    model = parse("(float[1,8,8,8] x) => (float y)", body, w=(24, 8, 1, 1), k=(24, 1, 3, 3), v=(8, 24, 1, 1))
    assert laid_out(model, CPU)[0].network.layers["Conv_1"].attrs["group"] == 32


def test_a_pinned_layer_is_not_merged_away():
    model = parse("(float[1,8,8,8] x) => (float y)", "a = Conv(x, w) y = Conv(a, v)", w=(16, 8, 3, 3), v=(4, 16, 1, 1))
    assert list(laid_out(model, CPU, held=["Conv_1"])[0].network.layers) == ["Conv_0", "Conv_1"]


def test_large_weights_are_held_once_even_if_tied_or_read_in_a_branch():
    branch = "{0}_branch = {0}_body () => (float[1,64,4,4] {0}_y) {{ {0}_y = Conv(h, v) }}"
    body = f"""
        a = Conv(x, w) g = HardSigmoid<alpha=0.1666667>(a) m = Mul(a, g) h = Conv(m, w)
        top = ReduceMax<keepdims=0>(h) test = Greater(top, zero)
        y = If<{branch.format("then")}, {branch.format("else")}>(test)"""
    model = parse("(float[1,64,4,4] x) => (float y)", body, w=(64, 64, 1, 1), v=(64, 64, 1, 1), zero=np.float32(0))
    feed = {"x": np.random.default_rng(0).normal(size=(1, 64, 4, 4)).astype("f")}
    plain, _ = prepare(model, resolve_inputs(model, ()), feed)
    rewritten = rewrite(plain, (), feed, run_fp32(plain, feed))
    assert "HardSwish" in {node.op for node in rewritten.graph.nodes}
    held = [node.inputs[1].values for network in (plain, rewritten) for node in network.layers.values()]
    assert [np.shares_memory(held[0], values) for values in held] == [True] * 4
    assert relative_error(execute(rewritten.serialize(), feed)[0], execute(model, feed)[0]) < 1e-5
