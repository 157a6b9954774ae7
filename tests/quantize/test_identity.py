"""A skip that is folded into a convolution is taken out again for TensorRT."""

import pytest

from mpsearch.graph.editor import export
from mpsearch.graph.prepare import relative_error
from mpsearch.quantize.capabilities import UNFOLD_SKIPS
from mpsearch.quantize.simulate import add_rounding
from tests.graphs import folded_skips
from tests.support import BY_LAYERS, CPU, GPU, WEAK, everywhere, execute, laid_out, write


def unfolding(context):
    return context.with_options(context.capabilities.options | {UNFOLD_SKIPS})


@pytest.mark.parametrize("capabilities", [GPU, WEAK], ids=["strong", "weak"])
@pytest.mark.parametrize(("share", "attributes"), [(0.5, "pads=[1,1,1,1]"), (2, "pads=[2,2,2,2], dilations=[2,2]")])
def test_a_skip_of_any_size_becomes_an_add_and_the_weights_round_finer(capabilities, share, attributes):
    model = folded_skips(share, attributes)
    folded, feed = laid_out(model, capabilities)
    unfolded, (expected,) = unfolding(folded), execute(model, feed)
    assert UNFOLD_SKIPS in capabilities.policy.options_for(folded.network)

    def error_of_weights(context):
        blocks = [point for point in context.int8_points() if point.kind == "weights"][1:-1]
        add_rounding(editor := context.network.edit(), context, blocks)
        return relative_error(execute(export(editor.tidy()), feed)[0], expected)

    assert error_of_weights(unfolded) < error_of_weights(folded) / 1.5
    plan = everywhere(folded, "int8") | {"Conv_2": "fp16"}
    before, after = (write(context, plan) for context in (folded, unfolded))
    assert [node.op_type for node in after.graph.node].count("Add") == len(unfolded.scales.unfolded - {"Conv_2"}) > 1
    errors = [relative_error(execute(graph, feed, optimize=False)[0], expected) for graph in (before, after)]
    assert errors[1] < errors[0]


@pytest.mark.parametrize(
    ("capabilities", "share", "attributes"),
    [
        (WEAK, 0, "pads=[1,1,1,1]"),
        (WEAK, 1, "pads=[0,0,2,2]"),
        (WEAK, 1, "pads=[0,0,0,0]"),
        (WEAK, 1, "pads=[1,1,1,1], strides=[2,2]"),
        (BY_LAYERS, 1, "pads=[1,1,1,1]"),
        (CPU, 1, "pads=[1,1,1,1]"),
    ],
)
def test_it_is_not_offered_without_a_skip_in_its_place_or_a_target_that_fuses_it(capabilities, share, attributes):
    context, _ = laid_out(folded_skips(share, attributes), capabilities)
    assert UNFOLD_SKIPS not in capabilities.policy.options_for(context.network)
