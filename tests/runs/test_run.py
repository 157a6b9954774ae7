"""The contract, through the command line and the Python API."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import optuna
import pytest
import yaml
from PIL import Image
from sklearn.metrics import jaccard_score

import mpsearch
from mpsearch import InputError
from mpsearch.config.registry import RUNTIMES
from mpsearch.data.split import spread
from mpsearch.demo.scenes import MEAN, STD
from mpsearch.evaluate.choose import installed
from mpsearch.evaluate.evaluator import Evaluator
from tests import scripted
from tests.support import cli, demo_tensor, few_images, needs_rtx, parse

NORMALIZED = {"mean": MEAN, "std": STD}


def masks_of(model, folder):
    session, paths = onnxruntime.InferenceSession(model), sorted(folder.iterdir())
    return np.ravel([session.run(None, {"image": demo_tensor(path)})[0].argmax(1) for path in paths])


def test_the_demo_needs_a_mix_and_meets_its_budget_by_other_code(finished, demo):
    summary = finished.summary
    assert {"best.onnx", "plan.yaml", "trials.csv", "report.html", "study.db", "summary.json"} <= set(
        os.listdir(finished.folder)
    )
    assert summary["best"]["layers"].keys() == {"int8", "fp32"}
    assert finished.trials.set_index("purpose").miou_loss["all INT8"] > summary["budget"]["loss"]
    reference, found = (
        masks_of(model, demo.parent / "images") for model in (demo.parent / "model.onnx", finished.folder / "best.onnx")
    )
    loss = 1 - jaccard_score(reference, found, average="macro")
    assert loss == pytest.approx(summary["best"]["miou_loss"], abs=3e-4)
    assert max(loss, summary["best"]["held_out"]["miou_loss"]) <= summary["budget"]["loss"]
    assert (summary["format_version"], summary["target"], summary["baseline"]["miou_loss"]) == (1, "onnxruntime", 0)


def test_the_study_is_plain_optuna(finished):
    (name,) = optuna.get_all_study_names(url := f"sqlite:///{finished.folder}/study.db")
    study = optuna.load_study(study_name=name, storage=url)
    assert study.metric_names == ["label-free mIoU loss", "latency (ms)"]
    assert study.trials[0].params.keys() == finished.best.plan.keys()
    assert all(trial.values[0] <= 0.0015 for trial in study.best_trials)


def test_with_masks_the_loss_is_the_difference_in_miou(small):
    best = mpsearch.run(
        small(data={"images": "images", "masks": "masks"}, max_miou_loss=None, max_class_iou_loss=0.03)
    ).summary["best"]
    truth = np.ravel([Image.open(path) for path in sorted(Path("masks").iterdir())])
    before, after = (
        jaccard_score(truth, masks_of(model, Path("images")), average=None) for model in ("model.onnx", "run/best.onnx")
    )
    assert best["miou_loss"] == best["loss_with_masks"] == pytest.approx(np.mean(before - after), abs=3e-4)
    assert best["worst_class_loss"] == pytest.approx(np.max(before - after), abs=1e-3)
    assert best["label_free_loss"] > 0


def test_pins_and_limits_are_honoured(small):
    pin = {"/deep/*": "fp32", "/fine/fine.0/Conv": "int8"}
    result = mpsearch.run(small(pin=pin, max_miou_loss=0.05, search={"trials": 5, "sampler": "nsga2"}))
    assert len(result.trials) == 5
    assert set(result.trials.filter(like="/deep/").to_numpy().ravel()) == {"fp32"}
    assert result.best.plan["/fine/fine.0/Conv"] == "int8"
    floats = mpsearch.run(small(precisions=["fp32"], output="floats"))
    assert set(floats.best.plan.values()) == {"fp32"}
    timed = mpsearch.run(small(search={"minutes": 0.001}, output="timed"))
    assert (len(timed.trials), timed.summary["stopped"]) == (2, "the time limit was reached")


def test_one_line_registers_a_runtime(small, tuned, monkeypatch):
    """This one calls itself a GPU, so the search scores plans on the gated graph."""
    monkeypatch.setitem(RUNTIMES, "scripted", "tests.scripted:GPU")
    result = mpsearch.run(small(target="scripted", precisions=["int8"]))
    layers = result.summary["best"]["layers"]
    products = sum(scripted.PRODUCT_MS[precision] * count for precision, count in layers.items())
    assert layers.keys() == {"int8", "fp32"} and products < result.best.latency_ms < products + 1
    assert "without the gated graph" not in Path("run/run.log").read_text()
    assert result.summary["best"]["host_to_host_ms"] > 0
    assert result.summary["best"]["export_savings_ms"] == {
        "input: uint8": (4 - 1) * 3 * 128 * 160 * scripted.BYTE_MS,
        "output: labels": (4 * 5 - 1) * 128 * 160 * scripted.BYTE_MS,
    }
    assert "export: {input: uint8, output: labels}" in Path("run/report.html").read_text()
    assert mpsearch.build("run/plan.yaml", "again").summary["target"] == "scripted"
    assert mpsearch.load("again")(demo_tensor("images/000.png")).shape == (1, 5, 128, 160)


def test_the_log_has_what_verbose_shows_and_a_refusal_leaves_it_alone(tiny):
    done = cli("run", tiny(search={"trials": 1}), "--verbose")
    log = Path("run/run.log").read_text()
    assert "int8 conv, FP32 scales: works" in done.stderr and "Trial 0" not in done.stderr
    assert "int8 conv, FP32 scales: works" in log and "Trial 0" in log
    with pytest.raises(InputError):
        mpsearch.run(tiny(pin={"nothing": "fp32"}))
    assert Path("run/run.log").read_text() == log


def test_optunas_verbosity_is_the_callers(finished):
    assert finished.study.trials
    assert optuna.logging.get_verbosity() == optuna.logging.INFO


def test_a_crash_costs_one_trial(small, monkeypatch):
    measure, calls = Evaluator.measure, []

    def crash_on_the_third(evaluator, *arguments):
        calls.append(evaluator)
        if len(calls) == 3:
            evaluator.worker.call(signal.raise_signal, [], signal.SIGSEGV)
        return measure(evaluator, *arguments)

    monkeypatch.setattr(Evaluator, "measure", crash_on_the_third)
    result = mpsearch.run(small())
    assert result.trials.error.notna().tolist()[:4] == [False, False, True, False]
    assert result.best.within_budget


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "nothing.onnx"}, "does not exist"),
        ({"pin": {"/haed/Conv": "fp32"}}, "Did you mean '/head/Conv'"),
        ({"pin": {"/head/Conv": "fp8"}}, "'/head/Conv' cannot be fp8"),
        ({"input": {"divide_by": 1e6}}, "every plan would pass"),
        ({"data": {"images": "images/000.png"}}, "list file"),
        pytest.param(
            {"target": {"name": "tensorrt", "precision_api": "layer"}},
            "Error: The layer-level precision API is gone",
            marks=pytest.mark.skipif(installed("tensorrt") or not installed("tensorrt_rtx"), reason="needs RTX alone"),
        ),
        pytest.param(
            {"target": "tensorrt"},
            "cannot be used here",
            marks=pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="has a GPU"),
        ),
    ],
)
def test_wrong_input_gives_status_2_and_one_line(tiny, changes, message):
    done = cli("run", tiny(**changes))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_a_moved_folder_builds_the_same_model_and_edits_take_effect(small):
    mpsearch.run(small())
    Path("run").rename("moved")
    assert mpsearch.build("moved/plan.yaml", "again").summary["best"]["held_out"]
    assert Path("again/best.onnx").read_bytes() == Path("moved/best.onnx").read_bytes()

    plan = yaml.safe_load(Path("moved/plan.yaml").read_text())
    plan["layers"] |= {"/up/up.0/up.0.0/Conv": "FP32", "/Concat_1": "fp32"}
    Path("moved/plan.yaml").write_bytes(yaml.safe_dump(plan).replace("\n", "\r\n").encode("utf-8-sig"))
    Path("model.onnx").rename("elsewhere.onnx")
    shutil.rmtree("images")
    done = cli("build", "moved/plan.yaml", "--output", "edited")
    assert "Unchecked" in done.stdout
    rows = json.loads(cli("inspect", "edited/best.onnx", "--json").stdout)["layers"]
    precisions = {row["name"]: row["precision"] for row in rows}
    assert [precisions[name] for name in ("/up/up.0/up.0.0/Conv", "/Concat_1", "/up/up.1/up.1.0/Conv")] == [
        "fp32",
        "fp32",
        "int8",
    ]

    onnx.save(parse("(float[1] x) => (float y)", "y = Relu(x)"), "model.onnx")
    with pytest.raises(InputError, match="has changed since"):
        mpsearch.build("moved/plan.yaml", "stale")
    Path("moved/plan.yaml").write_text(yaml.safe_dump(plan | {"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        mpsearch.build("moved/plan.yaml", "newer")


@needs_rtx
def test_an_engine_is_built_for_a_gpu_that_is_not_here(finished):
    done = cli("build", finished.folder / "plan.yaml", "--target", "tensorrt", "--gpu", "sm89", "--output", "ada")
    summary = mpsearch.open_run("ada").summary
    assert done.returncode == 0 and Path("ada/best.engine").stat().st_size
    assert (summary["checked"], summary["best"]["latency_ms"], summary["best"]["miou_loss"]) == (False, None, None)
    assert "sm89" in cli("build", finished.folder / "plan.yaml", "--gpu", "sm12", "--output", "none").stderr


def test_objects_in_and_out(demo, capsys):
    def changed(reference, candidate):
        return np.mean(reference["logits"].argmax(1) != candidate["logits"].argmax(1))

    model, images = onnx.load(demo.parent / "model.onnx"), few_images(demo, 18)
    result = mpsearch.run(
        model=model, input=NORMALIZED, data={"images": images}, metric=changed, max_loss=0.002, target="onnxruntime"
    )
    assert "Trial 0" in capsys.readouterr().out
    assert 0 < result.best.loss <= 0.002
    assert result.sensitivities.index[0].startswith("/stem")
    assert result.evaluate({"*": "fp32"}).loss < 1e-4
    safest = result.front[-1]
    assert result.export(safest, "safe").best.plan == safest.plan
    assert mpsearch.open_run(result.folder).best == result.best
    assert "<table>" in result._repr_html_()


def test_each_output_meets_the_budget_from_a_generator_of_arrays():
    body = "a = Conv(x, w) r = Relu(a) y = Conv(r, v) z = Conv(r, u)"
    model = parse("(float[2,3,32,32] x) => (float y, float z)", body, w=(16, 3, 3, 3), v=(2, 16, 1, 1), u=(5, 16, 1, 1))
    arrays = (np.random.default_rng(seed).normal(size=(3, 32, 32)) for seed in range(15))
    result = mpsearch.run(model=model, data={"images": arrays}, pin={"Conv_0": "int8"}, target="onnxruntime")
    by_output = result.summary["best"]["loss_by_output"]
    assert by_output.keys() == {"y", "z"} and result.best.loss == max(by_output.values()) <= 0.05
    assert mpsearch.load(result.folder)(np.zeros((2, 3, 32, 32))).keys() == {"y", "z"}


def test_a_metric_file_and_a_dynamic_range(small):
    Path("mine.py").write_text("def gap(a, b):\n    return abs(a['logits'] - b['logits']).mean()\n")
    shape = {"min": [1, 3, 64, 64], "opt": [1, 3, 128, 160], "max": [2, 3, 256, 256]}
    model = onnx.load("model.onnx")
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"d{axis}"
    onnx.save(model, "model.onnx")
    result = mpsearch.run(
        small(
            input=yaml.safe_load(json.dumps(NORMALIZED)) | {"shape": shape},
            metric="mine.py:gap",
            max_miou_loss=None,
            max_loss=0.5,
        )
    )
    assert result.summary["best"]["error_across_shapes"].keys() == shape.keys()
    loaded = mpsearch.load("run")
    assert loaded(np.zeros(shape["max"], "f")).shape == (2, 5, 256, 256)
    with pytest.raises(InputError, match="was built for"):
        loaded(np.zeros((3, 3, 64, 64), "f"))


def test_an_earlier_export_is_refused_where_it_would_saturate(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(scripted, "CPU", replace(scripted.CPU, saturates=lambda: True))
    folder = shutil.copytree(finished.folder, tmp_path / "run")

    def load(made_on, **more):
        runtime = finished.summary["runtime"] | {"device": f"{made_on}, 1 thread"}
        earlier = {key: value for key, value in finished.summary.items() if key != "weights"}
        (folder / "summary.json").write_text(json.dumps(earlier | {"runtime": runtime} | more))
        return mpsearch.load(folder)

    assert load("Other (avx512f)")(np.zeros((1, 3, 128, 160), "f")).shape == (1, 5, 128, 160)
    assert load("New (avx512_vnni)", weights=finished.summary["weights"])
    with pytest.raises(mpsearch.MpsearchError, match="without VNNI"):
        load("New (avx512_vnni)")


def test_an_imported_calibration_cache_sets_the_scales(small):
    Path("old.cache").write_text("TRT-8601-EntropyCalibration2\n/down/down.0/down.0.2/Relu_output_0: 3e000000\n")
    mpsearch.run(small(calibration={"tensorrt_cache": "old.cache"}, pin={"*": "int8"}, max_miou_loss=0.5))
    assert any(onnx.numpy_helper.to_array(t).tolist() == 0.125 for t in onnx.load("run/best.onnx").graph.initializer)


def test_init_writes_a_file_that_runs(small):
    assert cli("init", "model.onnx").returncode == 0
    text = Path("experiment.yaml").read_text()
    assert "CONFIRM" in text and Path("experiment.schema.json").is_file()
    assert cli("run", "experiment.yaml").returncode == 0
    assert cli("init", "model.onnx").returncode == 2
    assert Path("experiment.yaml").read_text() == text


def test_doctor_and_inspect(finished):
    said = cli("doctor").stdout
    rows = [re.split(r"  +", line.strip()) for line in said[said.index("ONNX Runtime") :].splitlines()]
    assert ["INT8", "conv", "FP32 scales", "works"] in rows
    assert ["INT8", "transposed conv", "FP32 scales", "falls back to FP32"] in rows
    assert installed("tensorrt") or "tensorrt: not installed" in said
    kernels = mpsearch.inspect(finished.folder / "best.onnx", profile=True, target="onnxruntime")
    built = {
        kernel.sources[0]: kernel.precision
        for kernel in kernels
        if kernel.multiplies and kernel.sources[0] in finished.best.plan
    }
    assert built == finished.best.plan
    assert "Conversions:" in cli("inspect", finished.folder / "best.onnx", "--profile").stdout


def test_help_loads_nothing_heavy():
    code = (
        "import sys, mpsearch.cli.commands; print(sorted({'numpy', 'onnx', 'optuna', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("name", "settings", "more"),
    [
        ("pphumanseg_lite", {"shape": [1, 3, 128, 192], "mean": 0.5, "std": 0.5}, {}),
        ("deeplabv3_voc", {"mean": 0.5, "std": 0.5}, {"max_miou_loss": 0.2}),
    ],
)
def test_real_models_search_and_pass_the_tensorrt_builder(fixtures, name, settings, more):
    data = {"images": spread(sorted((fixtures / "pedestrians" / "images").iterdir()), 8)}
    source = fixtures / "models" / f"{name}.onnx"
    result = mpsearch.run(model=source, input=settings, data=data, target="onnxruntime", search={"trials": 3}, **more)
    assert result.best.within_budget and not result.trials.fell_back.any()
    before, after = (
        [(port.name, port.type.tensor_type.elem_type) for port in onnx.load(path).graph.output]
        for path in (source, result.folder / "best.onnx")
    )
    assert before == after
    if installed("tensorrt_rtx"):
        assert (mpsearch.build(result.folder / "plan.yaml", "ada", gpu="sm89").folder / "best.engine").stat().st_size
