"""An option changes how a layer is written, and never what it computes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from mpsearch.graph.prepare import relative_error
from tests.support import CPU, GPU, WEAK, everywhere, execute, laid_out, parse, write


def written(model, capabilities, option, **more):
    """The FP32 graph with this option alone, which has to change it."""
    context, feed = laid_out(model, replace(capabilities, options=frozenset({option})), **more)
    result = write(context, everywhere(context, "fp32"))
    onnx.checker.check_model(result, full_check=True)
    assert [node.op_type for node in result.graph.node] != [node.op for node in context.network.graph.nodes]
    return result, feed


@pytest.mark.parametrize("attributes", ["axis=1", "axis=-3, keepdims=0", "axis=1, select_last_index=1", "axis=3"])
def test_argmax_by_planes_breaks_ties_as_argmax_does(attributes):
    body = f"c = Conv(x, w) r = Round(c) y = ArgMax<{attributes}>(r)"
    model = parse("(float[2,3,8,8] x) => (int64 y)", body, w=(5, 3, 1, 1))
    result, feed = written(model, GPU, "argmax by planes")
    np.testing.assert_array_equal(execute(result, feed)[0], execute(model, feed)[0], strict=True)


def test_global_pooling_as_a_window_gives_the_same_means():
    model = parse("(float[2,3,7,9] x) => (float y)", "c = Conv(x, w) y = GlobalAveragePool(c)", w=(5, 3, 1, 1))
    result, feed = written(model, GPU, "global pool as window")
    assert relative_error(execute(result, feed)[0], execute(model, feed)[0]) < 1e-5


@pytest.mark.parametrize("mode", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("steering", ["scales", ", sizes"])
@pytest.mark.parametrize(
    ("target", "option"),
    [(CPU, "resize channels last"), (CPU, "inner resize by matmul")]
    + [(target, "output resize by matmul") for target in (CPU, GPU)],
)
def test_each_form_of_resize_gives_the_same_image(target, option, steering, mode):
    body = f"""c = Conv(x, w) n = Shape<end=2>(c) sizes = Concat<axis=0>(n, hw)
        r = Resize<mode="linear", coordinate_transformation_mode="{mode}">(c, , {steering})
        t = {"Relu" if "inner" in option else "Identity"}(r) y = Transpose<perm=[0,2,3,1]>(t)"""
    constants = {"hw": np.array([96, 33]), "scales": np.float32([1, 1, 3, 4])}
    model = parse("(float[N,3,32,9] x) => (float y)", body, w=(5, 3, 1, 1), **constants)
    shape = {"min": [1, 3, 32, 9], "opt": [2, 3, 32, 9], "max": [3, 3, 32, 9]}
    result, feed = written(model, target, option, inputs=[{"shape": shape}])
    for batch in (feed, {"x": feed["x"][:1]}):
        assert relative_error(execute(result, batch)[0], execute(model, batch)[0]) < 1e-5


@pytest.mark.parametrize("target", [GPU, WEAK], ids=["strong", "weak"])
@pytest.mark.parametrize(
    ("option", "attributes", "shape", "groups"),
    [
        ("group dilated depthwise", "group=16, dilations=[2,2], pads=[2,2,2,2]", (16, 1, 3, 3), 2),
        ("group large depthwise", "group=24, strides=[2,2]", (24, 1, 5, 3), 3),
        ("group large depthwise", "group=16", (16, 1, 3, 3), 16),
        ("group large depthwise", "group=12", (12, 1, 5, 5), 12),
    ],
)
def test_an_fp16_depthwise_layer_in_groups_gives_the_same(target, option, attributes, shape, groups):
    model = parse(f"(float[2,{shape[0]},9,9] x) => (float y)", f"y = Conv<{attributes}>(x, w, b)", w=shape, b=shape[:1])
    context, feed = laid_out(model, replace(target, options=frozenset({option})))
    for precision, expected in (("fp16", groups), ("int8", shape[0])):
        result = write(context, everywhere(context, precision))
        (conv,) = (node for node in result.graph.node if node.op_type == "Conv")
        assert onnx.helper.get_node_attr_value(conv, "group") == expected
    half = write(context, everywhere(context, "fp16"))
    assert relative_error(execute(half, feed)[0], execute(model, feed)[0]) < 2e-3
