"""Models as exporters really write them."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from mpsearch import InputError
from mpsearch.demo.scenes import MEAN, STD
from mpsearch.graph.prepare import relative_error
from mpsearch.graph.source import load_source
from tests.support import CPU, GPU, demo_tensor, everywhere, execute, few_images, laid_out, parse, write

IO = "(float[1,4,8,8] x) => (float y)"
W = {"w": (4, 4, 1, 1), "v": (4, 4, 3, 3)}
ONES = np.ones(4, "f")


def old_opset(version):
    scales = "<mode='linear', scales=[1.0,1.0,2.0,2.0]>(n)" if version < 9 else "<mode='linear'>(n, s)"
    resize = ("Upsample" if version < 10 else "Resize") + scales.replace("'", '"')
    body = f"c = Conv(x, w) n = BatchNormalization(c, g, g, g, g) u = {resize} "
    body += "k = Clip<min=0.0, max=6.0>(u) d = Conv(k, v) y = Softmax(d)"
    model = parse(IO, body, version, s=np.float32([1, 1, 2, 2]), g=ONES / 2, **W)
    model.ir_version = 3
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    return model


def duplicate_names():
    model = parse(IO, "a = Conv(x, w) b = Conv(a, w) r = Relu(b) y = Conv(r, w)", w=W["w"])
    model.graph.node[0].name = model.graph.node[1].name = "twin"
    return model


def constant_weights():
    model = parse(IO, "y = Conv(x, w)", w=W["w"])
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    return model


HALF = {name: np.random.default_rng(0).normal(0, 0.3, shape).astype(np.float16) for name, shape in W.items()}
BRANCHES = "then_branch = t () => (float[1,4,8,8] p) { p = Conv(r, w) }, "
BRANCHES += "else_branch = e () => (float[1,4,8,8] q) { q = Neg(r) }"
LOOP = (
    "body = b (int64 i, bool go, float[1,4,8,8] s) => (bool on, float[1,4,8,8] o) { on = Identity(go) o = Add(s, r) }"
)
MODELS = {
    **{f"opset {version}": old_opset(version) for version in (7, 8, 9, 10)},
    "opset 21": parse(IO, "a = Conv(x, w) g = Gelu(a) y = Conv(g, v)", 21, **W),
    "shared weights and duplicate names": duplicate_names(),
    "weights in Constant nodes": constant_weights(),
    "FP16": parse("(float16[1,4,8,8] x) => (float16 y)", "a = Conv(x, w) r = Relu(a) y = Conv(r, v)", **HALF),
    "If": parse(
        IO,
        f"a = Conv(x, w) r = Relu(a) m = ReduceSum<keepdims=0>(x) c = Greater(m, z) i = If<{BRANCHES}>(c) y = Conv(i, "
        "v)",
        z=np.float32(-1e4),
        **W,
    ),
    "Loop": parse(
        IO,
        f"a = Conv(x, w) r = Relu(a) l = Loop<{LOOP}>(n, yes, x) y = Conv(l, v)",
        n=np.int64(3),
        yes=np.bool_(True),
        **W,
    ),
    "all-zero tensor": parse(
        IO,
        "a = Conv(x, z) r = Relu(a) b = Conv(r, w, g) s = Add(b, x) y = Conv(s, v)",
        z=np.zeros((4, 4, 1, 1), "f"),
        g=ONES,
        **W,
    ),
    "tiny weights, large bias": parse(
        IO, "a = Conv(x, t, g) s = Add(a, x) y = Conv(s, w)", t=np.full((4, 4, 1, 1), 1e-12, "f"), g=ONES, **W
    ),
    "an output read again": parse(
        "(float[1,4,8,8] x) => (float y, float r)", "a = Conv(x, w) r = Relu(a) y = Conv(r, v)", **W
    ),
    "Gemm": parse(
        "(float[2,16] x) => (float y)",
        "a = Gemm<transB=1>(x, w, b) r = Relu(a) c = Gemm(r, v) y = Gemm<alpha=2.0>(c, v)",
        w=(8, 16),
        b=(8,),
        v=(8, 8),
    ),
    "computed weights": parse(
        "(float[1,4,8,8] x, float[4,4,1,1] k) => (float y)", "a = Conv(x, k) y = Conv(a, v)", v=W["v"]
    ),
    "infinite mask": parse(
        IO, "a = Conv(x, w) m = Add(a, k) s = Softmax(m) y = Conv(s, v)", k=np.float32([0] * 7 + [-np.inf]), **W
    ),
    "3D": parse("(float[1,4,6,6,6] x) => (float y)", "a = Conv(x, w) r = Relu(a) y = Conv(r, w)", w=(4, 4, 2, 2, 2)),
}


@pytest.mark.parametrize("capabilities", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", MODELS)
def test_every_uniform_plan_keeps_the_function_and_the_interface(name, capabilities):
    source = MODELS[name]
    context, feed = laid_out(source, capabilities)
    runnable = onnx.load_from_string(source.SerializeToString())
    for node in runnable.graph.node:
        node.name = ""
    expected = execute(runnable, feed)
    assert len(set(context.network.nodes)) == len(context.network.graph.nodes)
    for precision, tolerance in (("fp32", 2e-3), ("fp16", 5e-3), ("int8", 0.08)):
        model = write(context, everywhere(context, precision))
        assert [port.name for port in model.graph.output] == [port.name for port in source.graph.output]
        for found, wanted in zip(execute(model, feed, optimize=capabilities is CPU), expected, strict=True):
            assert found.dtype == wanted.dtype
            assert relative_error(found, wanted) < tolerance


def test_names_are_kept_and_the_rest_are_stable():
    assert list(laid_out(duplicate_names(), CPU, held=["twin_0"])[0].network.layers) == ["twin", "twin_0", "Conv_0"]
    assert list(laid_out(MODELS["FP16"], CPU)[0].network.layers) == ["Conv_0", "Conv_1"]


def test_batch_norm_is_folded():
    assert "BatchNormalization" not in {node.op for node in laid_out(old_opset(9), CPU)[0].network.graph.nodes}


def test_external_weights_count_in_the_hash_and_are_missed_by_name():
    hashes = set()
    for seed in (0, 1):
        Path("w.bin").unlink(missing_ok=True)
        onnx.save(
            parse(IO, "y = Conv(x, v)", seed=seed, **W),
            "m.onnx",
            save_as_external_data=True,
            location="w.bin",
            size_threshold=0,
        )
        hashes.add(load_source(Path("m.onnx")).sha256)
    assert len(hashes) == 2
    Path("w.bin").unlink()
    with pytest.raises(InputError, match=r"w\.bin"):
        load_source(Path("m.onnx"))


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "no outputs"), (b"version https://git-lfs", "not an ONNX model")]
)
def test_other_files_are_refused(content, message):
    Path("m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_source(Path("m.onnx"))


def test_oversized_models_are_refused():
    with open("m.onnx", "wb") as file:
        file.truncate(2**31)
    with pytest.raises(InputError, match="the limit"):
        load_source(Path("m.onnx"))
    with pytest.raises(InputError, match="limit of 50,000"):
        load_source(parse(IO, "y = Relu(x) " * 50_001))


def test_a_missing_operator_is_named_with_its_layer():
    model = parse(IO, "a = Conv(x, w) y = acme.Deform(a)", **W)
    model.opset_import.add(domain="acme", version=1)
    model.graph.node[1].name = "/neck/dcn"
    with pytest.raises(InputError, match="'/neck/dcn' is a Deform"):
        laid_out(model, CPU)


DYNAMIC = parse(
    "(float[N,3,H,W] x) => (float y)",
    'a = Conv<strides=[2,2]>(x, w) u = Resize<mode="linear">(a, , s) c = Concat<axis=1>(u, x) y = Conv(c, v)',
    w=(8, 3, 2, 2),
    v=(2, 11, 1, 1),
    s=np.float32([1, 1, 2, 2]),
)
RANGE = {"min": [1, 3, 8, 8], "opt": [1, 3, 16, 16], "max": [2, 3, 32, 48]}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "image", "shape": RANGE}, r"'image', which the model does not have.*'x' float32 \[\?, 3, \?, \?\]"),
        ({}, "is needed"),
        ({"shape": [3, 16, 16]}, "3 dimensions"),
        ({"shape": [1, 4, 16, 16]}, "that the model fixes"),
        ({"shape": RANGE | {"min": [1, 3, 32, 8]}}, "min <= opt <= max"),
        ({"shape": RANGE | {"max": [1, 3, 33, 48]}}, "does not run at its max shape"),
        ({"shape": [64, 3, 9000, 9000]}, "past the limit"),
    ],
)
def test_shapes_are_checked_first(given, message):
    with pytest.raises(InputError, match=message):
        laid_out(DYNAMIC, CPU, inputs=[given])


@pytest.mark.parametrize("capabilities", [CPU, GPU], ids=["cpu", "gpu"])
def test_a_range_stays_dynamic(capabilities):
    context, _ = laid_out(DYNAMIC, capabilities, inputs=[{"shape": RANGE}])
    model = write(context, everywhere(context, "int8"))
    for shape in RANGE.values():
        feed = {"x": np.random.default_rng(0).normal(size=shape).astype("f")}
        assert relative_error(execute(model, feed, optimize=capabilities is CPU)[0], execute(DYNAMIC, feed)[0]) < 0.05


@pytest.mark.parametrize(
    ("kind", "symmetric", "pairs"), [("QUInt8", False, False), ("QInt8", False, False), ("QInt8", True, True)]
)
def test_prequantized_models_keep_their_scales(demo, kind, symmetric, pairs):
    feeds = iter({"image": demo_tensor(path)} for path in sorted((demo.parent / "images").iterdir())[:8])
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    extra = {"ActivationSymmetric": symmetric, "AddQDQPairToWeight": pairs}
    source = demo.parent / "model.onnx"
    quantization.quantize_static(
        source, "q.onnx", reader, per_channel=True, activation_type=quantization.QuantType[kind], extra_options=extra
    )
    theirs = onnx.load("q.onnx")

    def scales(model):
        constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        makers = {node.output[0]: node for node in model.graph.node}
        conv = next(node for node in model.graph.node if node.name == "/down/down.1/down.1.0/Conv")
        return [constants[makers[name].input[1]].astype("f") for name in conv.input[:2]]

    for capabilities in (CPU, GPU):
        context, feed = laid_out(theirs, capabilities, few_images(demo), [{"mean": MEAN, "std": STD}])
        assert (
            relative_error(execute(write(context, everywhere(context, "fp32")), feed)[0], execute(source, feed)[0])
            < 0.03
        )
        activation, weight = scales(write(context, everywhere(context, "int8")))
        if capabilities is CPU:  # their weights take all 8 bits, so pairs of them would saturate without VNNI
            assert (weight >= 0.999 * scales(theirs)[1]).all()
        else:
            np.testing.assert_allclose(weight, scales(theirs)[1], rtol=1e-3)
        assert (activation == pytest.approx(scales(theirs)[0], rel=1e-3)) == (capabilities is CPU or symmetric)
