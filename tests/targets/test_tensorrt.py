"""What can be checked of TensorRT without a GPU. TensorRT-RTX's real parser and builder need none."""

import shlex
from contextlib import closing
from pathlib import Path

import onnx
import pytest

from mpsearch import BuildError, InputError
from mpsearch.experiment import ShapeRange, Target
from mpsearch.targets import jobs
from mpsearch.targets.base import Blueprint, LayerSettings
from mpsearch.targets.bench import Bench
from mpsearch.targets.blueprint import layer_settings, make_blueprint
from mpsearch.targets.runtimes import open_runtime
from mpsearch.targets.tensorrt import calibration_cache, inspector, layer_api
from mpsearch.targets.tensorrt.runtime import check_version
from tests.graphs import random_graph
from tests.support import CAMVID, GPU, everywhere, laid_out, needs_rtx, parse, random_plan


@pytest.fixture(scope="module")
def builder():
    with closing(Bench("tensorrt_rtx", Target(workspace_mb=2048, optimization_level=1), gpu="sm89")) as bench:
        if bench.info.version.startswith("1.6"):
            pytest.skip("TensorRT-RTX 1.6 cannot build INT8 convolutions")
        yield bench


def assert_builds(builder, layout, plans):
    for plan in plans:
        with builder.build(make_blueprint(layout, plan, builder.settings)) as engine:
            assert engine.do(jobs.serialize)[1:4] == b"trt"


@needs_rtx
@pytest.mark.parametrize("name", ["liteseg", "repvgg", "lraspp", "segformer"])
def test_the_builder_accepts_the_benchmark_models(builder, fixtures, name):
    images = sorted((fixtures / "camvid" / "calib").iterdir())[:2]
    layout, _ = laid_out(onnx.load(fixtures / "models" / f"{name}.onnx"), GPU, images, [CAMVID])
    mixed = [random_plan(layout, 0), random_plan(layout, 1), random_plan(layout, 2, ("fp16", "fp8", "int8"))]
    assert_builds(builder, layout, [everywhere(layout, "fp16"), everywhere(layout, "int8"), *mixed])


@needs_rtx
@pytest.mark.parametrize("seed", range(8))
def test_the_builder_accepts_random_graphs(builder, seed):
    layout, _ = laid_out(random_graph(seed), GPU)
    assert_builds(builder, layout, [everywhere(layout, "int8"), random_plan(layout, seed)])


@needs_rtx
def test_an_operator_that_tensorrt_lacks_is_named_with_its_layer(builder):
    model = parse("(float[1,4,4] x) => (float[1] y)", "y = Det(x)")
    model.graph.node[0].name = "/head/determinant"
    with pytest.raises(BuildError, match=r"Layer '/head/determinant' is a Det"):
        builder.build(Blueprint(model.SerializeToString(), {})).do(jobs.serialize)


@needs_rtx
@pytest.mark.parametrize("seed", range(8))
def test_a_plan_maps_onto_the_layers_that_the_real_parser_made(seed):
    layout, _ = laid_out(random_graph(seed), GPU)
    plan = random_plan(layout, seed)
    runtime = open_runtime("tensorrt_rtx", Target(), "sm89")
    _, network, _parser = runtime.backend.network_from_onnx_bytes(layout.network.serialize(), strongly_typed=True)
    found = layer_api.constraints(network, layer_settings(layout, plan))
    assert {name: found.precisions[name] for name in plan} == plan
    for layer in network:
        if found.precisions.get(layer.name) == "int8":
            assert {layer.get_input(0).name, layer.get_output(0).name} <= found.ranges.keys()
    assert all(top > 0 for top in found.ranges.values())


@pytest.mark.parametrize(
    ("library", "version", "api", "message"),
    [
        ("tensorrt", "8.6.1", "graph", "TensorRT 8.6.1 is too old"),
        ("tensorrt", "11.0.0.1", "layer", "gone from TensorRT 11.*`graph`"),
        ("tensorrt_rtx", "1.7.1", "layer", "gone from TensorRT-RTX"),
    ],
)
def test_versions_that_cannot_do_the_job_are_named(library, version, api, message):
    check_version("tensorrt", "10.3.0", Target(precision_api=api))
    with pytest.raises(InputError, match=message):
        check_version(library, version, Target(precision_api=api))


def test_calibration_caches_are_written_and_read():
    text = calibration_cache.write({"input_1:0": 127 * 0.125}, "10.3.0.26")
    assert text == "TRT-100300-EntropyCalibration2\ninput_1:0: 3e000000\n"
    Path("c").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert calibration_cache.read(Path("c")) == {"input_1:0": (-16, 15.875)}


def test_names_stay_text_in_the_trtexec_command():
    shapes = {"x:0": ShapeRange(min=(1, 3), opt=(2, 3), max=(4, 3))}
    words = shlex.split(
        calibration_cache.trtexec("m.onnx", "c", LayerSettings({"a $(b); c": "int8", "d": "fp16"}, {}), shapes)
    )
    assert {
        "--layerPrecisions='a $(b); c':int8,'d':fp16",
        "--int8",
        "--fp16",
        "--calib=c",
        "--maxShapes='x:0':4x3",
    } <= set(words)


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
