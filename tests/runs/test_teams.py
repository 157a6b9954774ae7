"""A latency to meet, retrained models, other trials, comparisons, and what a script needs."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import mpsearch
from mpsearch import InputError
from mpsearch.cli.scaffold import write_experiment
from mpsearch.config import yamlfile
from mpsearch.config.experiment import Experiment
from mpsearch.graph.matching import counterparts
from tests.scenes import colour_model, scene
from tests.support import CPU, cli, demo_tensor, execute, laid_out, parse


def test_a_latency_gets_the_most_accurate_plan_that_meets_it(small, tuned):
    """Scripted, FP32 takes 14 ms and all-INT8 under 6."""
    path = small(max_miou_loss=None, max_latency_ms=9)
    result = mpsearch.run(path)
    fast = result.trials[result.trials.latency_ms <= 9]
    assert result.best.within_budget and 8 < result.best.latency_ms <= 9
    assert result.trials.miou_loss[result.best.trial] == fast.miou_loss.min() < fast.miou_loss[0] / 2
    assert mpsearch.run(path, max_latency_ms=20).best.plan.counts() == {"fp32": 14}
    assert mpsearch.build("run/plan.yaml", "other", trial=result.best.trial).best.plan == result.best.plan

    done = cli("run", path, "--set", "max_latency_ms=2", "--json")
    assert done.returncode == 3 and json.loads(done.stdout)["best"]["layers"] == {"int8": 14}
    assert "OVER the 2 ms allowed by 3.7" in done.stderr
    both = mpsearch.run(path, max_latency_ms=6, max_miou_loss=0.0015)
    assert not both.best.within_budget and both.best.loss <= 0.0015 and 6 < both.best.latency_ms < 9


def retrained(source, *, renumber):
    model, random = onnx.load(source), np.random.default_rng(0)
    for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) == 4):
        values = onnx.numpy_helper.to_array(tensor)
        tensor.raw_data = (values * random.normal(1, 0.03, values.shape)).astype("f").tobytes()
    names = [node.name for node in model.graph.node]
    for node, name in zip(model.graph.node, names[::-1] if renumber else names, strict=True):
        node.name = name
    return model


def test_a_plan_is_kept_for_new_weights_whatever_the_layers_are_called(finished, demo):
    model = retrained(demo.parent / "model.onnx", renumber=True)
    built = mpsearch.build(finished.folder / "plan.yaml", "new", model=model)
    assert list(built.best.plan.values()) == list(finished.best.plan.values()) and built.best.plan != finished.best.plan
    assert built.summary["held_out_images"] == finished.summary["held_out_images"]
    feed = {"image": demo_tensor(demo.parent / "images" / "000.png")}
    ours, new, old = (execute(m, feed)[0] for m in ("new/best.onnx", model, demo.parent / "model.onnx"))
    assert np.abs(ours - new).mean() < np.abs(ours - old).mean() / 2

    comparison = json.loads(cli("compare", finished.folder, "new", "--json").stdout)
    assert [run["loss"] for run in comparison["runs"]] == [finished.best.loss, built.best.loss]
    assert comparison["notes"] == ["The models' weights or layers differ."] and len(comparison["classes"]) == 5

    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Elu"
    with pytest.raises(InputError, match=r"only the plan has .*stem.*\(Relu\); only the new model has .*\(Elu\)"):
        mpsearch.build(finished.folder / "plan.yaml", "changed", model=model)


def test_twin_branches_are_told_apart_by_where_they_lead():
    def network(body):
        return laid_out(parse("(float[1,4,8,8] x) => (float y)", body, w=(4, 4, 1, 1), v=(4, 4, 1, 1)), CPU)[0].network

    first = network("a = Conv(x, w) b = Conv(x, v) y = Sub(a, b)")
    second = network("b = Conv(x, v) a = Conv(x, w) y = Sub(a, b)")
    assert counterparts(first, second) == {"Conv_0": "Conv_1", "Conv_1": "Conv_0", "Sub_0": "Sub_0"}


def test_the_advice_names_a_trial_whose_command_builds_it(finished, demo):
    advice = {row["text"].split(":")[0].split(",")[0]: row for row in finished.summary["advice"]}
    (faster,) = (row["trial"] for text, row in advice.items() if "next faster" in text)
    (safer,) = (row["trial"] for text, row in advice.items() if "next safer" in text)
    trials = finished.trials
    assert trials.latency_ms[faster] < trials.latency_ms[finished.best.trial] < trials.latency_ms[safer]
    assert any("between this plan and all-INT8" in text for text in advice)
    assert f"mpsearch build plan.yaml --trial {faster} " in (finished.folder / "report.html").read_text()

    done = cli("build", finished.folder / "plan.yaml", "--trial", 0, "--output", "int8", "--json")
    assert done.returncode == 3 and json.loads(done.stdout)["best"]["layers"] == {"int8": 14}
    said = cli("compare", finished.folder, "int8").stdout
    assert all(name in said for name, precision in finished.best.plan.items() if precision == "fp32")
    assert (
        "no trial 99"
        in json.loads(cli("build", finished.folder / "plan.yaml", "--trial", 99, "--json").stdout)["error"]
    )


def test_a_generator_serves_later_builds_and_the_report_names_classes():
    data = {"images": (scene(seed) for seed in range(9)), "class_names": ["grass", "<b>rick", "sea", "night"]}
    result = mpsearch.run(model=colour_model(), data=data, target="onnxruntime")
    assert result.evaluate({"*": "fp32"}).loss == 0
    assert result.export(0, "first").summary["best"]["score"] == result.summary["best"]["score"] > 0.99
    page = (result.folder / "report.html").read_text()
    assert "&lt;b&gt;rick" in page and "mIoU goes from FP32" in page


def test_set_reads_as_the_file_would():
    data, lines = {"target": "onnxruntime", "input": [{"std": "2"}], "pin": {"a": "fp32"}}, {("pin",): 3}
    for assignment in ("target.threads=2", "input.mean=[1, 2]", "pin./up.0/*=int8", "data.label_map.7=0", "study="):
        yamlfile.assign(data, lines, assignment)
    assert data == {
        "target": {"name": "onnxruntime", "threads": "2"},
        "input": {"std": "2", "mean": ["1", "2"]},
        "pin": {"a": "fp32", "/up.0/*": "int8"},
        "data": {"label_map": {"7": "0"}},
        "study": None,
    }
    with pytest.raises(InputError, match="KEY=VALUE") as refusal:
        yamlfile.assign(data, lines, "postgresql://me:secret@host/db?a=b")
    assert "secret" not in str(refusal.value)


def initialised(model):
    onnx.save(model, "model.onnx")
    write_experiment(Path("model.onnx"), Path("e.yaml"))
    return yamlfile.validate(yaml.safe_load(Path("e.yaml").read_text()), Experiment, base=Path(), where="e.yaml")


def test_init_reads_a_hugging_face_configuration():
    given = {
        "size": {"height": 96, "width": 64},
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
        "do_reduce_labels": True,
    }
    Path("preprocessor_config.json").write_bytes(json.dumps(given).encode("utf-8-sig"))
    Path("config.json").write_text(json.dumps({"id2label": {"10": "c: d", "2": "b", "0": "a"}}))
    experiment = initialised(colour_model(shape=("n", 3, "h", "w")))
    (entry,), data = experiment.input, experiment.data
    assert (entry.shape.opt, entry.mean, entry.std) == ((1, 3, 96, 64), (0.5,) * 3, (0.25,) * 3)
    assert (data.class_names, data.reduce_zero_label) == (("a", "b", "c: d"), True)


def test_init_reads_ultralytics_metadata():
    model = colour_model(shape=(1, 3, "h", "w"))
    onnx.helper.set_model_props(model, {"imgsz": "[320, 640]", "stride": "32", "names": "{0: 'person', 1: 'car'}"})
    experiment = initialised(model)
    (entry,) = experiment.input
    assert (entry.shape.opt, entry.resize, entry.interpolation) == ((1, 3, 320, 640), "letterbox", "opencv")
    assert (entry.mean, entry.std, entry.divide_by, experiment.data.class_names) == ((0,), (1,), 255, ("person", "car"))
