"""The graphs and settings for builders that take precisions beside the graph."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from mpsearch import BuildError
from mpsearch.backends.provider import provider
from mpsearch.config.experiment import Target
from mpsearch.graph import weights
from mpsearch.graph.editor import Editor, export
from mpsearch.graph.opset import lower
from mpsearch.graph.prepare import relative_error, run_fp32
from mpsearch.quantize.capabilities import ROUND_PIXELS
from mpsearch.search.tuning import grouped, regions
from tests.graphs import random_graph
from tests.support import (
    BY_LAYERS,
    CAMVID,
    GPU,
    WEAK,
    everywhere,
    execute,
    laid_out,
    needs_rtx,
    parse,
    random_plan,
    spec_of,
)

CHAIN = "a = Conv<pads=[1,1,1,1]>(x, w) r = Relu(a) b = Conv(r, v) s = Shape(b) k = ArgMax<axis=1>(b) y = Cast<to=6>(k)"


def chain(capabilities, **more):
    model = parse("(float[1,3,16,16] x) => (int32 y, int64 s)", CHAIN, w=(8, 3, 3, 3), v=(4, 8, 1, 1))
    pictures = list(np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8))
    return laid_out(model, capabilities, pictures, [CAMVID | {"shape": [1, 3, 16, 16]}], **more)


def lowered(model, opset, missing=()):
    editor = Editor(gs.import_onnx(onnx.shape_inference.infer_shapes(model)))
    lower(editor, opset, missing)
    return export(editor.tidy())


@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, gain, gain)",
        "y = LayerNormalization<axis=1, epsilon=0.5>(x, plane)",
        "y = HardSwish(x)",
        "y = Mish(x)",
        "y = Gelu(x)",
        'y = Gelu<approximate="tanh">(x)',
        "y = ReduceMax<keepdims=0, noop_with_empty_axes=0>(x, axes)",
        "a, y = Split<axis=1, num_outputs=2>(x)",
        "y = Cast<to=1, saturate=1>(x)",
    ],
)
def test_a_lowered_operator_is_valid_and_gives_the_same(body):
    numbers = {"gain": (4,), "plane": (5, 4), "axes": np.array([1])}
    model = parse("(float[2,5,4] x) => (float y)", body, 20, **{k: v for k, v in numbers.items() if k in body})
    feed = {"x": np.random.default_rng(0).normal(size=(2, 5, 4)).astype("f") * 2}
    result = lowered(model, 17, {"LayerNormalization", "HardSwish"})
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(result))
    assert result.opset_import[0].version == 17
    assert {node.op_type for node in result.graph.node}.isdisjoint({"LayerNormalization", "HardSwish"})
    assert relative_error(execute(result, feed)[0], execute(model, feed)[0]) < 1e-5


def test_what_an_opset_cannot_say_is_refused_by_name():
    body = 'y = Resize<mode="linear", antialias=1>(x, , half)'
    model = parse("(float[1,1,8,8] x) => (float y)", body, 19, half=np.array([1, 1, 0.5, 0.5], "f"))
    model.graph.node[0].name = "shrink"
    with pytest.raises(BuildError, match=r"'shrink' is a Resize.*`antialias`"):
        lowered(model, 17)


@pytest.mark.parametrize("capabilities", [WEAK, BY_LAYERS], ids=["flags", "layers"])
@pytest.mark.parametrize("seed", range(8))
def test_any_plan_is_an_fp32_graph_of_opset_17_near_the_model(capabilities, seed):
    context, feed = laid_out(random_graph(seed), capabilities)
    plan = random_plan(context, seed)
    spec = spec_of(context, plan)
    model = onnx.load_from_string(spec.model)
    assert model.opset_import[0].version == 17
    assert onnx.TensorProto.FLOAT16 not in {tensor.data_type for tensor in model.graph.initializer}
    for found, expected in zip(
        execute(model, feed, optimize=False), run_fp32(context.network, feed).values(), strict=True
    ):
        assert relative_error(found, expected) < 0.15
    constrained = {
        name: precision for name, precision in plan.items() if capabilities is BY_LAYERS or precision == "fp32"
    }
    assert spec.layer_settings.precisions == constrained
    assert GPU.policy.as_it_is(model, context.network.inputs) == spec


@needs_rtx
@pytest.mark.parametrize("seed", range(4))
def test_the_settings_name_layers_and_tensors_that_a_real_parser_makes(seed):
    context, _ = laid_out(random_graph(seed), BY_LAYERS)
    spec = spec_of(context, everywhere(context, "int8"))
    backend = provider("tensorrt").open("tensorrt_rtx", Target(), "sm89").polygraphy
    _, network, _parser = backend.network_from_onnx_bytes(spec.model, strongly_typed=True)
    settings = spec.layer_settings
    layers = {layer.name: layer for layer in network}
    assert settings.precisions.keys() == context.network.layers.keys() <= layers.keys()
    for name in (name for name in settings.precisions if context.network.layers[name].op == "Conv"):
        assert {layers[name].get_input(0).name, layers[name].get_output(0).name} <= settings.ranges.keys()


def test_tensorrt_would_round_the_layer_apis_weights_to_themselves():
    context, _ = chain(BY_LAYERS)
    spec = spec_of(context, everywhere(context, "int8"))
    for node in gs.import_onnx(onnx.load_from_string(spec.model)).nodes:
        if node.op == "Conv":
            matrix = weights.matrix(node)
            levels = 127 * matrix / np.abs(matrix).max((2, 3), keepdims=True)
            assert np.abs(levels - np.rint(levels)).max() < 1e-3
    assert spec.layer_settings.float_outputs == ["Conv_1"]


def test_shapes_casts_and_labels_are_never_constrained():
    context, _ = chain(WEAK, held={"Relu_0", "Shape_0", "ArgMax_0", "Cast_0"})
    settings = spec_of(context, {"Conv_0": "fp16", "Conv_1": "fp32"}).layer_settings
    assert settings.precisions == {"Relu_0": "fp32", "Conv_1": "fp32"}


def test_plain_builds_have_the_builders_defaults_and_the_fp32_plan_is_exact():
    context, _ = chain(WEAK)
    for precision, flags in (("fp32", []), ("fp16", ["fp16"])):
        spec = spec_of(*WEAK.policy.plain(context.network, precision))
        assert (spec.layer_settings.flags, spec.layer_settings.precisions, spec.tf32) == (
            flags,
            {},
            True,
        )
    assert not spec_of(context, everywhere(context, "fp32")).tf32


def test_a_convolution_with_quantized_weights_states_its_kernel():
    context, _ = chain(GPU)
    graph = gs.import_onnx(onnx.load_from_string(spec_of(context, everywhere(context, "int8")).model))
    assert [node.attrs["kernel_shape"] for node in graph.nodes if node.op == "Conv"] == [[3, 3], [1, 1]]


def test_exact_pixels_are_an_option_that_is_timed_beside_others():
    context, feed = chain(WEAK)
    plan, expected = everywhere(context, "int8"), run_fp32(context.network, feed)["y"]
    for options, restored in (({ROUND_PIXELS}, False), ((), True)):
        model = onnx.load_from_string(spec_of(context.with_options(options), plan).model)
        assert ("Pad" in {node.op_type for node in model.graph.node}) == restored
        assert relative_error(execute(model, feed, optimize=False)[0], expected) < 0.06
    parts = regions(WEAK.policy, context, plan, WEAK.policy.options_for(context.network))
    assert parts[ROUND_PIXELS] == {"Conv_0", "Conv_1"}
    assert "int8 Add" not in parts
    assert grouped({"a": {"1", "2"}, "b": {"2"}, "c": {"3"}}) == [["a", "c"], ["b"]]


def test_once_one_reader_rounds_an_int8_output_all_read_the_same_pair():
    body = "a = Conv(x, w) b = Conv(a, v) g = Sigmoid(a) y = Mul(b, g)"
    context, _ = laid_out(parse("(float[1,4,8,8] x) => (float y)", body, w=(4, 4, 1, 1), v=(4, 4, 1, 1)), WEAK)
    for first, shared in (("int8", True), ("fp16", False)):
        model = onnx.load_from_string(spec_of(context, {"Conv_0": first, "Conv_1": "int8"}).model)
        reads = {node.name: node.input[0] for node in model.graph.node}
        assert (reads["Sigmoid_0"] == reads["Conv_1"]) == shared


def test_an_int8_depthwise_layer_writes_int8_and_a_dense_one_keeps_its_activation():
    """TensorRT 8 fuses HardSwish into a dense layer, and runs a depthwise one in FP16 if it has to write floats."""
    body = "a = Conv(x, w) h = HardSwish(a) d = Conv<group=16>(h, v) s = HardSwish(d) y = Conv(s, w)"
    model = parse("(float[1,16,8,8] x) => (float y)", body, w=(16, 16, 1, 1), v=(16, 1, 3, 3))
    context, feed = laid_out(model, WEAK)
    for depthwise, readers in (("int8", {"QuantizeLinear"}), ("fp16", {"HardSigmoid", "Mul"})):
        spec = spec_of(context, everywhere(context, "int8") | {"Conv_1": depthwise})
        tensors = gs.import_onnx(onnx.load_from_string(spec.model)).tensors()
        assert {node.op for node in tensors["d"].outputs} == readers
        assert {node.op for node in tensors["a"].outputs} == {"HardSigmoid", "Mul"}
        assert relative_error(execute(spec.model, feed, optimize=False)[0], execute(model, feed)[0]) < 0.06
    context, _ = laid_out(model, BY_LAYERS)
    assert "Conv_1" not in spec_of(context, everywhere(context, "int8")).layer_settings.float_outputs
