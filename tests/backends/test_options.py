"""An option changes how a layer is written, and never what it computes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from mpsearch.graph.prepare import relative_error
from tests.support import CPU, GPU, everywhere, execute, laid_out, parse, write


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
@pytest.mark.parametrize("option", ["resize channels last", "output resize by matmul", "inner resize by matmul"])
def test_each_form_of_resize_gives_the_same_image(option, steering, mode):
    body = f"""c = Conv(x, w) n = Shape<end=2>(c) sizes = Concat<axis=0>(n, hw)
        r = Resize<mode="linear", coordinate_transformation_mode="{mode}">(c, , {steering})
        t = {"Relu" if "inner" in option else "Identity"}(r) y = Transpose<perm=[0,2,3,1]>(t)"""
    constants = {"hw": np.array([96, 33]), "scales": np.float32([1, 1, 3, 4])}
    model = parse("(float[N,3,32,9] x) => (float y)", body, w=(5, 3, 1, 1), **constants)
    shape = {"min": [1, 3, 32, 9], "opt": [2, 3, 32, 9], "max": [3, 3, 32, 9]}
    result, feed = written(model, CPU, option, inputs=[{"shape": shape}])
    for batch in (feed, {"x": feed["x"][:1]}):
        assert relative_error(execute(result, batch)[0], execute(model, batch)[0]) < 1e-5
