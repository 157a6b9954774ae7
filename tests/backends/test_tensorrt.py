"""What can be checked of TensorRT without a GPU. TensorRT-RTX's real parser and builder need none."""

import json
import os
import shlex
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from mpsearch import BuildError, InputError
from mpsearch.backends import cuda
from mpsearch.backends.interface import BuildSpec, LayerSettings, RuntimeInfo
from mpsearch.backends.tensorrt import engine_cache, inspector, provider
from mpsearch.backends.tensorrt.builder import Build
from mpsearch.backends.tensorrt.runtime import check_features
from mpsearch.config.experiment import Calibration, ShapeRange, Target
from mpsearch.config.plan import Plan
from mpsearch.evaluate import choose, jobs
from mpsearch.evaluate.attribution import attribute
from mpsearch.evaluate.worker import DeviceWorker
from mpsearch.quantize import calibration_cache
from tests.graphs import folded_skips, random_graph
from tests.support import CAMVID, GPU, WEAK, everywhere, laid_out, needs_rtx, parse, random_plan, spec_of

NEAREST = Calibration(correct_weights=False)  # the same graph with other numbers, in half the time


@pytest.fixture(scope="module")
def builder():
    settings = Target(workspace_mb=2048, optimization_level=1)
    with closing(DeviceWorker(provider.PROVIDER, "tensorrt_rtx", settings, gpu="sm89")) as worker:
        if worker.info.version.startswith("1.6"):
            pytest.skip("TensorRT-RTX 1.6 cannot build INT8 convolutions")
        yield worker


def assert_builds(builder, context, plans):
    """An engine cannot be opened without a GPU, but it names the model's ports, and each plan's is its own."""
    engines = {}
    for plan in plans:
        with builder.build(spec_of(context, plan)) as engine:
            content = engines[Plan(plan)] = engine.files()["best.engine"]
        assert all(port.name.encode() in content for port in (*context.network.inputs, *context.network.graph.outputs))
    assert len({len(content) for content in engines.values()}) == len(engines)


@needs_rtx
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, CAMVID) for name in ("liteseg", "repvgg", "lraspp", "segformer")),
        ("twinlitenet", {}),
        ("yolox_nano", {"divide_by": 1, "color": "bgr"}),
    ],
)
def test_the_builder_accepts_real_models(builder, fixtures, name, settings):
    images = sorted((fixtures / "camvid" / "calib").iterdir())[:2]
    context, _ = laid_out(onnx.load(fixtures / "models" / f"{name}.onnx"), GPU, images, [settings], NEAREST)
    mixed = random_plan(context, 0, ("fp32", "fp16", "fp8", "int8", "int8"))
    assert_builds(builder, context, [everywhere(context, "int8"), mixed])


@needs_rtx
@pytest.mark.parametrize("seed", range(8))
def test_the_builder_accepts_random_graphs(builder, seed):
    context, _ = laid_out(random_graph(seed), GPU)
    assert_builds(builder, context, [everywhere(context, "int8"), random_plan(context, seed)])


@needs_rtx
def test_the_builder_accepts_unfolded_skips(builder):
    context, _ = laid_out(folded_skips(1), GPU)
    assert_builds(builder, context.with_options(["unfold skips"]), [everywhere(context, "int8")])


@needs_rtx
def test_an_operator_that_tensorrt_lacks_is_named_with_its_layer(builder):
    model = parse("(float[1,4,4] x) => (float[1] y)", "y = Det(x)")
    model.graph.node[0].name = "/head/determinant"
    with pytest.raises(BuildError, match=r"Layer '/head/determinant' is a Det"):
        builder.build(BuildSpec(model.SerializeToString(), {})).do(jobs.files)


@needs_rtx
@pytest.mark.parametrize("name", ["inputs[0]", "*"])
def test_an_input_may_have_any_name(builder, name):
    model = parse("(float[n,4] x) => (float y)", "y = Relu(x)")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    shapes = {name: ShapeRange(min=(1, 4), opt=(2, 4), max=(3, 4))}
    assert builder.build(BuildSpec(model.SerializeToString(), shapes)).do(jobs.files).keys() == {"best.engine"}


@needs_rtx
def test_an_input_that_holds_a_shape_is_built_for_its_values(builder):
    model = parse("(float[1,2,4,4] x, int64[4] sizes) => (float y)", "y = Resize(x, , , sizes)").SerializeToString()
    with pytest.raises(BuildError, match="'sizes' holds a shape"):
        builder.build(BuildSpec(model, {})).do(jobs.files)
    values = {"sizes": ShapeRange(min=(1, 2, 6, 6), opt=(1, 2, 8, 8), max=(1, 2, 16, 16))}
    assert builder.build(BuildSpec(model, {}, values=values)).do(jobs.files).keys() == {"best.engine"}


def bindings(*, launches=True, layers=True, levels=True):
    def having(name, present):
        return SimpleNamespace(**{name: None} if present else {})

    return SimpleNamespace(
        IExecutionContext=having("execute_async_v3", launches),
        ILayer=having("precision", layers),
        IBuilderConfig=having("builder_optimization_level", levels),
    )


@pytest.mark.parametrize(
    ("lacking", "settings", "message"),
    [
        ("launches", {}, "needs 8.5 or later"),
        ("layers", {"precision_api": "layer"}, "gone from TensorRT X.*`graph`"),
        ("levels", {"optimization_level": 1}, "Remove target.optimization_level"),
    ],
)
def test_a_missing_feature_is_named(lacking, settings, message):
    check_features(bindings(), "TensorRT X", Target(name="tensorrt", **settings))
    with pytest.raises(InputError, match=message):
        check_features(bindings(**{lacking: False}), "TensorRT X", Target(name="tensorrt", **settings))


def test_a_hidden_or_absent_system_tensorrt_gets_advice_that_works(monkeypatch):
    monkeypatch.setattr(provider, "JETSON", Path("release"))
    monkeypatch.setattr(provider, "SYSTEM_PACKAGES", Path("lib"))
    monkeypatch.setattr(choose, "installed", lambda library: library == "onnxruntime")
    assert "tensorrt-cu12" in provider.how_to_install()
    Path("release").touch()
    with pytest.raises(InputError, match=r"JetPack.*--system-site-packages"):
        choose.open_worker(Target(name="tensorrt"))
    Path("lib/python{}.{}/dist-packages/tensorrt".format(*sys.version_info)).mkdir(parents=True)
    worker, why = choose.open_worker(Target())
    worker.close()
    assert "hides the system's TensorRT" in why


def test_a_failed_launch_is_not_timed(monkeypatch):
    modes = SimpleNamespace(cudaStreamCaptureModeThreadLocal=1)
    cudart = SimpleNamespace(cudaStreamCaptureMode=modes, cudaStreamEndCapture=lambda _: (0, 0), cudaGetLastError=int)
    monkeypatch.setattr(cuda, "_cudart", lambda: cudart)
    monkeypatch.setattr(cuda, "call", lambda *_: 0.0)
    with pytest.raises(BuildError, match="could not launch"):
        cuda.Graph(lambda: False, 0).time(3)


def test_the_engine_cache_gives_back_only_whole_engines_and_keeps_the_latest(monkeypatch):
    monkeypatch.setattr(engine_cache, "MAX_BYTES", 400)
    runtime = RuntimeInfo("tensorrt", "TensorRT", "8.5.3.1", "GPU")
    builds = [Build(BuildSpec(b"m", {}, LayerSettings(flags)), Target(), ()) for flags in ([], ["fp16"], ["int8"])]
    paths = [engine_cache.path_of(build, runtime) for build in builds]
    for age, (build, path) in enumerate(zip(builds, paths, strict=True)):
        engine_cache.write(build, runtime, bytes([age]) * 100)
        os.utime(path, (age, age))
    assert [engine_cache.read(build, runtime) for build in builds] == [None, b"\1" * 100, b"\2" * 100]
    paths[1].write_bytes(paths[1].read_bytes()[:-1])
    assert engine_cache.read(builds[1], runtime) is None


def test_calibration_caches_are_written_and_read():
    text = calibration_cache.write({"input_1:0": 127 * 0.125}, "10.3.0.26")
    assert text == "TRT-100300-EntropyCalibration2\ninput_1:0: 3e000000\n"
    assert calibration_cache.write({}, "8.5.2.2") == "TRT-8502-EntropyCalibration2\n"
    Path("c").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert calibration_cache.read(Path("c")) == {"input_1:0": (-16, 15.875)}


def test_names_stay_text_in_the_trtexec_command():
    shapes = {"x:0": ShapeRange(min=(1, 3), opt=(2, 3), max=(4, 3))}
    settings = LayerSettings(["fp16", "int8"], {"a $(b); c": "int8", "d": "fp32"}, ["d"], {"x:0": 1.0})
    build = Build(BuildSpec(b"", shapes, settings), Target(workspace_mb=64, optimization_level=2), ())
    assert {
        "--onnx=best.onnx",
        "--layerPrecisions='a $(b); c':int8,'d':fp32",
        "--layerOutputTypes='d':fp32",
        "--int8",
        "--fp16",
        "--calib=calibration.cache",
        "--maxShapes='x:0':4x3",
        "--memPoolSize=workspace:64",
        "--builderOptimizationLevel=2",
        "--tacticSources=-CUBLAS,-CUBLAS_LT,-CUDNN",
    } <= set(shlex.split(build.trtexec()))


@pytest.mark.parametrize(
    ("kernel", "nodes"),
    [
        ("w + w~Q + /a/Conv + /a/Relu", ["w", "w~Q", "/a/Conv", "/a/Relu"]),
        ("/a/Conv || /b/Conv", ["/a/Conv", "/b/Conv"]),
        ("PWN(PWN(/Sigmoid), PWN(k_clone_1 + (Unnamed Layer* 7) [Shuffle], /Mul))", ["/Sigmoid", "k", "/Mul"]),
        ("Reformatting CopyNode for Input Tensor 0 to /a/Conv + /a/Relu", ["/a/Conv", "/a/Relu"]),
        ("/a/Relu_output_0 copy", ["/a/Relu_output_0"]),
        ("{ForeignNode[/Add.../Mul]}", ["/Add", "/Mul"]),
        ("f(x, y)", ["f(x, y)"]),
    ],
)
def test_a_kernel_without_metadata_is_traced_by_its_name(kernel, nodes):
    (found,) = inspector.read({"Layers": [{"Name": kernel, "LayerType": "any"}]})
    assert list(found.sources) == nodes


@pytest.mark.parametrize(("name", "moves"), [("TraMaxSubExpSum", False), ("CasTraRes", True), ("CastTranResh", True)])
def test_fused_steps_have_three_letters_or_four(name, moves):
    (found,) = inspector.read({"Layers": [{"Name": f"__myl_{name}_myl0_1", "LayerType": "kgen", "Metadata": ""}]})
    assert found.conversion == moves


def test_real_dumps_of_tensorrt_8_account_for_every_layer(fixtures):
    path = fixtures.parent / "inspector-tensorrt-8.5.json"
    if not path.is_file():
        pytest.skip(f"{path.name} is not beside the fixtures")
    images, dumps = sorted((fixtures / "camvid" / "calib").iterdir())[:1], json.loads(path.read_text())
    for title, rest, first in [
        ("liteseg, plain FP16", "fp16", "fp16"),
        ("repvgg, our layer-level API", "int8", "int8"),
        ("repvgg, our Q/DQ with an FP16 first layer", "int8", "fp16"),
    ]:
        model = onnx.load(fixtures / "models" / f"{title.partition(',')[0]}.onnx")
        context, _ = laid_out(model, WEAK, images, [CAMVID], NEAREST, held={node.name for node in model.graph.node})
        profile = attribute(inspector.read(dumps[title]["inspector"], dict(dumps[title]["profile"])), context, 1.0)
        layers = list(context.network.layers)
        assert profile.built == dict.fromkeys(layers, rest) | {layers[0]: first}
        assert sum(profile.ms.values()) + profile.crossing_ms == pytest.approx(1)
        assert profile.crossing_ms < profile.conversions_ms / 2  # the rest are copies, which belong to their units


def test_the_inspector_formats():
    names = "[ONNX Layer: /a[0]/Conv]\x1f[ONNX Layer: /a/Relu]"
    vectorized = [{"Format/Datatype": "Thirty-two wide channel vectorized row major Int8 format"}]
    ten = {"Name": "k", "LayerType": "CaskConvolution", "Inputs": vectorized, "Metadata": names}
    ten |= {"Weights": {"Type": "Int8", "Count": 9}, "Outputs": [{"Format/Datatype": "Row major linear FP32"}]}
    reformat = {
        "Name": "Reformatting CopyNode",
        "LayerType": "Reformat",
        "Inputs": [{"Format/Datatype": "Half"}],
        "Outputs": vectorized,
    }
    rtx = {"Name": "k", "LayerType": "correlation", "Inputs": [{"Datatype": "FP8"}], "Outputs": [{"Datatype": "Float"}]}
    first, second, third, bare = inspector.read({"Layers": [ten, reformat, rtx, "a + b"]}, {"k": 0.5})
    assert (first.sources, first.precision, first.weights, first.outputs, first.ms) == (
        ("/a[0]/Conv", "/a/Relu"),
        "int8",
        ("int8",),
        ("fp32",),
        0.5,
    )
    assert (second.conversion, second.inputs, second.outputs) == (True, ("fp16",), ("int8",))
    assert (third.precision, third.multiplies, third.conversion) == ("fp8", True, False)
    assert (bare.name, bare.op, bare.precision) == ("a + b", "", None)


def test_only_what_a_change_of_precision_costs_is_priced_as_crossing():
    """The copy into an INT8 Concat is made in any plan, and the change of layout after an INT8 layer only in a mix."""
    body = "a = Conv(x, w) j = Concat<axis=1>(a, x) b = Conv(j, v) r = Relu(b) y = Conv(r, w)"
    context, _ = laid_out(parse("(float[1,4,8,8] x) => (float y)", body, w=(4, 4, 1, 1), v=(4, 8, 1, 1)), WEAK)
    steps = [
        ("convert~QuantizeLinear", "Reformat", "FP32", "Int8", 1),
        ("Conv_0", "CaskConvolution", "Int8", "Int8", 2),
        ("Concat_0_convert~output1_clone_2_clone_1 copy", "Reformat", "Int8", "Int8", 4),
        ("Conv_1", "CaskConvolution", "Int8", "FP16", 8),
        ("Reformatting CopyNode for Input Tensor 0 to Conv_2", "Reformat", "FP16", "FP16", 16),
        ("Conv_2", "CaskConvolution", "FP16", "FP16", 32),
        ("Reformatting CopyNode for Output Tensor 0 to Conv_2", "Reformat", "FP16", "FP32", 64),
    ]
    layers = [
        {"Name": name, "LayerType": op, "Inputs": [{"Datatype": read}], "Outputs": [{"Datatype": written}]}
        for name, op, read, written, _ in steps
    ]
    profile = attribute(inspector.read({"Layers": layers}, {step[0]: step[-1] for step in steps}), context)
    assert profile.crossing_ms == 1 + 16
    assert profile.ms == {"Conv_0": 2, "Concat_0": 4, "Conv_1": 8, "Conv_2": 32 + 64}
