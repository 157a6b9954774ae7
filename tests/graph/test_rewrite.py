import numpy as np
import pytest

from mpsearch.graph import rewrite as rules
from mpsearch.graph.inputs import resolve_inputs
from mpsearch.graph.prepare import prepare, relative_error, run_fp32
from mpsearch.graph.rewrite import rewrite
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
    context, feed = laid_out(model, CPU)
    assert sorted(node.op for node in context.network.graph.nodes) == ops
    assert relative_error(execute(context.network.serialize(), feed)[0], execute(model, feed)[0]) < 1e-5


@pytest.mark.parametrize(("outputs", "splits"), [(8, True), (16, False)])
def test_a_concat_is_split_where_that_copies_less_although_it_saves_few_multiplications(outputs, splits):
    body = """a = Conv<strides=[2,2]>(x, w) u = Resize(a, , s) c = Concat<axis=1>(x, u) d = Conv(c, v) r = Relu(d)
        y = Conv(r, large)"""
    weights = {"w": (8, 8, 2, 2), "v": (outputs, 16, 1, 1), "large": (256, outputs, 5, 5), "s": TWICE}
    model = parse("(float[1,8,8,8] x) => (float y)", body, **weights)
    context, feed = laid_out(model, CPU)
    assert ("Concat" not in {node.op for node in context.network.graph.nodes}) == splits
    assert relative_error(execute(context.network.serialize(), feed)[0], execute(model, feed)[0]) < 1e-5


def test_depthwise_layers_are_widened():
    body = "a = Conv(x, w) r = Relu(a) d = Conv<group=24>(r, k) y = Conv(d, v)"
    model = parse("(float[1,8,8,8] x) => (float y)", body, w=(24, 8, 1, 1), k=(24, 1, 3, 3), v=(8, 24, 1, 1))
    context, feed = laid_out(model, CPU)
    assert context.network.layers["Conv_1"].attrs["group"] == 32
    assert relative_error(execute(context.network.serialize(), feed)[0], execute(model, feed)[0]) < 1e-5


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_one_bad_rewrite_costs_that_rewrite_alone(monkeypatch, caplog, fault):
    fold = rules._fold_affine

    def faulty(editor, node):
        if node.name == "Mul_1":
            node.inputs[1] = editor.constant("wrong", np.float32(7)) if fault == "wrong" else 1 / 0
        return fold(editor, node)

    monkeypatch.setattr(rules, "_fold_affine", faulty)
    body = """a = Conv(x, w) b = Mul(a, k) r = Relu(b) c = Conv(r, w) d = Mul(c, k) s = Relu(d)
        e = Conv(s, w) y = Mul(e, k)"""
    model = parse("(float[1,8,8,8] x) => (float y)", body, w=(8, 8, 1, 1), k=np.full((8, 1, 1), 3, "f"))
    monkeypatch.setattr("mpsearch.graph.prepare._simplify", lambda model: model)
    context, feed = laid_out(model, CPU)
    assert [node.name for node in context.network.graph.nodes if node.op == "Mul"] == ["Mul_1"]
    assert relative_error(execute(context.network.serialize(), feed)[0], execute(model, feed)[0]) < 1e-5
    assert "Leaving out a rewrite at layer 'Mul_1'" in caplog.text


def test_subnormal_weights_become_zero():
    decayed = np.where(np.eye(8), 1, 1e-39).astype("f")[..., None, None]
    context, _ = laid_out(parse("(float[1,8,8,8] x) => (float y)", "y = Conv(x, w)", w=decayed), CPU)
    assert np.array_equal(context.network.layers["Conv_0"].inputs[1].values[..., 0, 0], np.eye(8))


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
