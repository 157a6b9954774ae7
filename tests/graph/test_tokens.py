import pytest

from mpsearch.graph.editor import ints
from mpsearch.graph.prepare import relative_error
from tests.support import CPU, execute, laid_out, parse

FLATTEN = "f = Reshape({}, flat) {} = Transpose<perm=[0,2,1]>(f)"
UNFLATTEN = [
    "t = Transpose<perm=[0,2,1]>({}) {} = Reshape(t, first)",
    "t = Reshape({}, last) {} = Transpose<perm=[0,3,1,2]>(t)",
]


def rewritten(model, held=()):
    context, feed = laid_out(model, CPU, held=held)
    assert relative_error(execute(context.network.serialize(), feed)[0], execute(model, feed)[0]) < 1e-5
    return context.network


def shapes(channels, height, width, order):
    image = {"last": ints(2, height, width, channels)} if order else {"first": ints(2, channels, height, width)}
    return {"flat": ints(0, 0, -1), **image}


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("size", [(4, 6), (6, 4)])
def test_a_linear_layer_joins_the_next_convolution_if_the_image_keeps_its_shape(caplog, order, size):
    body = f"{FLATTEN.format('x', 'a')} m = MatMul(a, w) p = Add(m, b) {UNFLATTEN[order].format('p', 'i')}"
    weights = {"w": (8, 16), "b": (16,), "v": (4, 16, 1, 1), **shapes(16, *size, order)}
    network = rewritten(parse("(float[2,8,4,6] x) => (float y)", f"{body} y = Conv(i, v)", **weights))
    assert ([node.op for node in network.graph.nodes] == ["Conv"]) == (size == (4, 6))
    assert not caplog.records


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    ("attributes", "kernel", "held", "op"),
    [
        ("strides=[2,3]", (2, 3), (), "MatMul"),
        ("strides=[1,1]", (1, 1), (), "MatMul"),
        ("strides=[2,3]", (2, 3), ["Conv_0"], "Conv"),
        ("strides=[2,2]", (2, 3), (), "Conv"),
        ("strides=[3,3]", (3, 3), (), "Conv"),
        ("strides=[2,3], pads=[1,0,1,0]", (2, 3), (), "Conv"),
        ("strides=[2,3], dilations=[2,1]", (2, 3), (), "Conv"),
    ],
)
def test_only_windows_that_tile_the_tokens_become_a_matmul(caplog, order, attributes, kernel, held, op):
    body = f"{UNFLATTEN[order].format('x', 'i')} c = Conv<{attributes}>(i, w, b) {FLATTEN.format('c', 'y')}"
    model = parse("(float[2,48,5] x) => (float y)", body, w=(7, 5, *kernel), b=(7,), **shapes(5, 8, 6, order))
    assert [node.op for node in rewritten(model, held).layers.values()] == [op]
    assert not caplog.records
