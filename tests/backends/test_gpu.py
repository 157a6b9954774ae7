"""The whole TensorRT path. These run only where an engine can."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import mpsearch
from mpsearch.backends.interface import BuildSpec
from mpsearch.config.experiment import ShapeRange, Target
from mpsearch.evaluate import jobs
from mpsearch.evaluate.attribution import attribute
from mpsearch.evaluate.choose import open_worker
from mpsearch.evaluate.probe import find_capabilities
from mpsearch.files import CACHE, TABLE
from mpsearch.graph.prepare import relative_error
from mpsearch.quantize.table import CalibrationTable
from tests.support import CAMVID, GPU, ROOT, cli, demo_tensor, execute, laid_out, parse, spec_of

pytestmark = pytest.mark.usefixtures("tuned")


@pytest.fixture(scope="module", autouse=True)
def gpu():
    worker, why = open_worker(Target())
    with closing(worker):
        if worker.info.target != "tensorrt":
            pytest.skip(why)
    return worker


@pytest.fixture(autouse=True)
def shared_caches(working_directory, tmp_path_factory):
    """Cold builds are most of these tests' time."""
    (shared := tmp_path_factory.getbasetemp() / CACHE).mkdir(exist_ok=True)
    CACHE.symlink_to(shared)


@pytest.fixture
def non_zero(gpu):
    if gpu.library == "tensorrt_rtx":
        pytest.skip("TensorRT-RTX builds NonZero only with a plugin")


def test_a_run_exports_an_engine_that_loads_inspects_and_rebuilds(small, gpu):
    result = mpsearch.run(small(target="auto", max_miou_loss=0.05))
    assert result.summary["target"] == "tensorrt"
    assert result.best.latency_ms <= result.summary["fp16"]["latency_ms"]
    tensor = demo_tensor("images/000.png")
    model, (expected,) = mpsearch.load("run"), execute("model.onnx", {"image": tensor})
    assert np.mean(model(tensor).argmax(1) == expected.argmax(1)) > 0.98
    rows = json.loads(cli("inspect", "run/best.engine", "--profile", "--json").stdout)["layers"]
    assert set(result.best.plan) <= {name for row in rows for name in row["sources"]}
    assert all(row["ms"] > 0 for row in rows)
    assert result.evaluate({"/head/*": "fp32"}).within_budget
    assert result.summary["best"]["host_to_host_ms"] > 0
    assert "From host memory to host memory" in (result.folder / "report.html").read_text()

    trt = gpu.provider.open(gpu.library, Target())
    source = parse("(float[1,4] x) => (float y)", "y = Relu(x)").SerializeToString()
    parsed = trt.polygraphy.network_from_onnx_bytes(source, strongly_typed=not gpu.backend.scheme.weakly_typed)
    bare = trt.polygraphy.CreateConfig(
        profiling_verbosity=trt.trt.ProfilingVerbosity.LAYER_NAMES_ONLY,
        tactic_sources=[] if gpu.backend.scheme.opset else None,
    )
    Path("bare.engine").write_bytes(bytes(trt.polygraphy.engine_bytes_from_network(parsed, bare)))
    assert "built without detail" in cli("inspect", "bare.engine", "--profile").stdout


def test_a_loaded_engine_takes_an_array_that_is_on_the_gpu(small):
    cupy = pytest.importorskip("cupy")
    model = mpsearch.load(mpsearch.run(small(target="tensorrt", search={"trials": 1})).folder)
    tensor = demo_tensor("images/000.png")
    assert np.array_equal(model(cupy.asarray(tensor)), model(tensor))


def test_an_export_of_pixels_and_labels_gives_each_frame_its_own_mask(small):
    export = {"input": "uint8", "output": "labels"}
    result = mpsearch.run(small(target="tensorrt", export=export, max_miou_loss=0.05, search={"trials": 2}))
    assert not result.summary["best"]["export_savings_ms"]
    model, paths = mpsearch.load(result.folder), sorted(Path("images").iterdir())[:8]
    frame, masks = model.buffer(), []
    for path in paths:
        frame[0] = np.asarray(Image.open(path))
        masks.append(model(frame))
    for path, mask in zip(paths, masks, strict=True):
        assert np.mean(mask == execute("model.onnx", {"image": demo_tensor(path)})[0].argmax(1)) > 0.97
        assert np.array_equal(mask, model(path))


def test_an_output_whose_size_depends_on_the_data_is_never_replayed_at_an_old_size(non_zero):
    model = parse("(float[4] x) => (float y, int64 at)", "y = Relu(x) at = NonZero(y)").SerializeToString()
    with closing(open_worker(Target())[0]) as worker, worker.build(BuildSpec(model, {})) as engine:
        for values in ([1, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1], [0, 0, 0, 1]):
            found = engine.do(jobs.run, {"x": np.array(values, "f")})
            assert found["at"].tolist() == [np.flatnonzero(values).tolist()]


def test_the_pycuda_example_runs_an_engine_whose_output_size_depends_on_the_data(non_zero):
    pytest.importorskip("pycuda")
    model = parse("(float[8] x) => (float y, int64 at)", "y = Relu(x) at = NonZero(y)").SerializeToString()
    with closing(open_worker(Target())[0]) as worker:
        Path("best.engine").write_bytes(worker.build(BuildSpec(model, {})).do(jobs.files)["best.engine"])
    np.save("x.npy", np.array([0, 1, -1, 2, 0, 0, 3, -2], "f"))
    example = [sys.executable, ROOT / "experiments" / "run_engine_pycuda.py"]
    subprocess.run([*example, "best.engine", "x.npy"], check=True)
    assert np.load("outputs.npz")["at"].tolist() == [[1, 3, 6]]
    assert np.load("outputs.npz")["y"].sum() == 6
    assert "does not load" in subprocess.run([*example, "x.npy", "x.npy"], capture_output=True, text=True).stderr


def test_the_layer_level_api_builds_what_its_trtexec_command_says(small, gpu):
    """trtexec is not in NVIDIA's wheels, so its arguments are carried out through Polygraphy."""
    runtime = gpu.provider.open(gpu.library, Target())
    if not hasattr(runtime.trt.ILayer, "precision"):
        pytest.skip("this TensorRT has no layer-level API")
    target = {"name": "tensorrt", "precision_api": "layer"}
    result = mpsearch.run(small(target=target, max_miou_loss=0.2, pin={"*": "int8", "/head/*": "fp16"}))
    assert {row["name"]: row["built"] for row in result.summary["layers"]} == dict(result.best.plan)

    trt, backend, script = runtime.trt, runtime.polygraphy, (result.folder / "trtexec.sh").read_text()
    given = dict(word.removeprefix("--").partition("=")[::2] for word in shlex.split(script)[1:])
    types = {"fp32": trt.float32, "fp16": trt.float16, "int8": trt.int8}
    parsed = backend.network_from_onnx_path(str(result.folder / given["onnx"]))
    precisions = {name: types[kind] for name, kind in re.findall(r"'(.*?)':(\w+)", given["layerPrecisions"])}
    backend.set_layer_precisions(parsed, precisions)
    config = backend.CreateConfig(
        fp16="fp16" in given,
        int8="int8" in given,
        tf32="noTF32" not in given,
        precision_constraints=given["precisionConstraints"],
        calibrator=backend.Calibrator([], cache=str(result.folder / given["calib"])),
        load_timing_cache=str(result.folder / given["timingCacheFile"]),
        tactic_sources=[trt.TacticSource.EDGE_MASK_CONVOLUTIONS, trt.TacticSource.JIT_CONVOLUTIONS],
    )
    rebuilt, tensor = (
        runtime.load(bytes(backend.engine_bytes_from_network(parsed, config))),
        demo_tensor("images/000.png"),
    )
    assert relative_error(rebuilt.run({"image": tensor})["logits"], mpsearch.load(result.folder)(tensor)) < 0.01


def test_an_engine_may_not_run_host_code_and_reads_shapes_on_the_host():
    model = parse("(float[1,2,4,4] x, int64[4] sizes) => (float y)", "y = Resize(x, , , sizes)").SerializeToString()
    values = {"sizes": ShapeRange(min=(1, 2, 6, 6), opt=(1, 2, 8, 8), max=(1, 2, 16, 16))}
    feed = {"x": np.arange(32, dtype="f").reshape(1, 2, 4, 4), "sizes": np.array([1, 2, 12, 8])}
    with closing(open_worker(Target())[0]) as worker, worker.build(BuildSpec(model, {}, values=values)) as engine:
        assert np.array_equal(engine.do(jobs.run, feed)["y"], execute(model, feed)[0])
        assert worker.time([engine], feed, 1).min() > 0
        assert engine.do(jobs.kernels, feed)
        assert not engine.do(lambda n: getattr(jobs._engines[n]._runtime, "engine_host_code_allowed", False))


def test_mixed_plans_build_as_asked_around_concats_adds_and_pools():
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w) ra = Relu(a) b = Conv<pads=[1,1,1,1]>(ra, w) rb = Relu(b)
        c = Conv<pads=[1,1,1,1]>(rb, w) s = Add(c, ra) rs = Relu(s)
        p = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(ra)
        j = Concat<axis=1>(p, rb, rs) d = Conv(j, v) g = GlobalAveragePool(j) e = Conv(g, v) y = Add(d, e)"""
    model = parse("(float[4,32,32,32] x) => (float y)", body, w=(32, 32, 3, 3), v=(32, 96, 1, 1))
    with closing(open_worker(Target())[0]) as worker:
        context, feed = laid_out(model, find_capabilities(worker, laid_out(model, GPU)[0].network, ["int8"]))
        for words in ("int8 fp16 int8 fp16 int8", "fp16 int8 fp16 int8 fp16", "int8 fp32 int8 int8 fp32"):
            asked = dict(zip(context.network.layers, words.split(), strict=True))
            plan = {
                name: "fp16" if context.obstacle(name, precision) else precision for name, precision in asked.items()
            }
            with worker.build(spec_of(context, plan)) as engine:
                assert relative_error(engine.do(jobs.run, feed)["y"], execute(model, feed)[0]) < 0.05
                built = attribute(engine.do(jobs.kernels, None), context).built
            assert {name for name in built if built[name] == "int8"} == {name for name in plan if plan[name] == "int8"}
            assert all(built.get(name, "fp32") == "fp32" for name in plan if plan[name] == "fp32")


def test_only_the_layers_that_overflow_stay_fp32(fixtures):
    model = onnx.load(fixtures / "models" / "repvgg.onnx")
    first, second = [node for node in model.graph.node if node.op_type == "Conv"][5:7]
    for tensor in model.graph.initializer:
        factor = 2.0**15 if tensor.name in first.input else 2.0**-15 if tensor.name == second.input[1] else 1
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * factor, tensor.name))
    data = {"images": fixtures / "camvid" / "calib"}
    result = mpsearch.run(
        model=model,
        input=CAMVID | {"shape": [4, 3, 352, 480]},
        data=data,
        precisions=["fp16"],
        max_miou_loss=0.01,
        target="tensorrt",
    )
    assert [name for name, precision in result.best.plan.items() if precision == "fp32"] == [first.name, second.name]
    assert result.best.loss < 0.01
    assert result.summary["fp16"]["error"] or result.summary["fp16"]["miou_loss"] > 0.1


@pytest.mark.parametrize(
    ("name", "images", "settings", "sizes"),
    [
        (
            "pphumanseg_lite",
            "pedestrians/images",
            {"mean": 0.5, "std": 0.5},
            [(1, 128, 192), (1, 224, 398), (2, 320, 512)],
        ),
        ("liteseg", "camvid/calib", CAMVID, [(1, 192, 256), (1, 352, 480), (2, 512, 704)]),
    ],
)
def test_an_engine_stays_dynamic(fixtures, name, images, settings, sizes):
    shapes = {end: [n, 3, h, w] for end, (n, h, w) in zip(("min", "opt", "max"), sizes, strict=True)}
    source = fixtures / "models" / f"{name}.onnx"
    result = mpsearch.run(
        model=source,
        input=settings | {"shape": shapes},
        data={"images": fixtures / images},
        target="tensorrt",
        search={"trials": 3},
    )
    assert result.summary["best"]["error_across_shapes"].keys() == shapes.keys()
    model = mpsearch.load(result.folder)
    for shape in shapes.values():
        tensor = np.random.default_rng(0).normal(size=shape).astype("f")
        assert relative_error(model(tensor), execute(source, {"x": tensor})[0]) < 0.05


def test_a_transformer_block_is_rewritten_equalized_and_built_in_int8():
    body = """
        p = Conv<strides=[4,4]>(x, patch) f = Reshape(p, flat) t = Transpose<perm=[0,2,1]>(f)
        n = LayerNormalization(t, gain) q = MatMul(n, wq) k = MatMul(n, wk) v = MatMul(n, wv)
        kt = Transpose<perm=[0,2,1]>(k) a = MatMul(q, kt) m = Add(a, mask) s = Softmax(m)
        bad = IsNaN(s) g = Where(bad, zero, s) o = MatMul(g, v) y = Add(t, o)"""
    random = np.random.default_rng(0)
    model = parse(
        "(float[2,3,32,32] x) => (float y)",
        body,
        patch=(64, 3, 4, 4),
        flat=np.array([2, 64, 64]),
        gain=np.geomspace(0.05, 1, 64, dtype="f"),
        mask=np.zeros((64, 64), "f"),
        zero=np.float32(0),
        **dict.fromkeys(("wq", "wk", "wv"), (64, 64)),
    )
    images = list(random.normal(size=(24, 3, 32, 32)).astype("f"))
    result = mpsearch.run(model=model, data={"images": images}, metric="similarity", pin={"MatMul_*": "int8"})
    assert result.summary["target"] == "tensorrt"
    assert "int8" in result.summary["best"]["layers"]
    assert "IsNaN" not in {node.op_type for node in onnx.load(result.folder / "best.onnx").graph.node}
    assert "n" in CalibrationTable.parse((result.folder / TABLE).read_bytes(), TABLE).gains
    tensor = np.stack(images[:2])
    assert relative_error(mpsearch.load(result.folder)(tensor), execute(model, {"x": tensor})[0]) < 0.05
