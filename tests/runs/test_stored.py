"""Runs that earlier versions stored still open, report, build, load and resume."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import mpsearch
from mpsearch.evaluate.worker import DeviceWorker
from mpsearch.graph import rewrite
from mpsearch.runs import steps
from tests import scripted
from tests.support import ROOT, cli, execute, parse


@pytest.fixture(params=sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name)
def stored(request):
    """The run was made in /example, and its paths are moved here."""
    shutil.unpack_archive(request.param, ".")
    experiment = Path("run/experiment.yaml")
    experiment.write_text(experiment.read_text().replace("/example", str(Path.cwd())))
    return json.loads(Path("run/summary.json").read_text())


def test_it_opens_reports_builds_and_loads(stored, monkeypatch):
    result = mpsearch.open_run("run")
    assert result.summary == stored
    assert len(result.trials) == len(result.study.trials) == 3
    assert result.front and result.best.latency_ms == stored["best"]["latency_ms"]
    assert cli("report", "run").returncode == 0
    assert "within the budget" in Path("run/report.html").read_text()
    built = mpsearch.build("run/plan.yaml", "built")
    assert built.best.plan == result.best.plan and built.best.within_budget and built.summary["best"]["held_out"]
    monkeypatch.setattr(scripted, "CPU", replace(scripted.CPU, saturates=lambda: False))
    ((name, entry),) = stored["inputs"].items()
    tensor = np.random.default_rng(0).random(entry["opt"], np.float32)
    assert np.array_equal(mpsearch.load("run")(tensor), execute(onnx.load("run/best.onnx"), {name: tensor})[0])


def test_it_resumes_with_its_trials_on_the_runtime_that_made_it(stored, monkeypatch):
    start, runtime = DeviceWorker._start, stored["runtime"]

    def as_then(worker):
        start(worker)
        worker.info = replace(worker.info, version=runtime["version"], device=runtime["device"])

    monkeypatch.setattr(DeviceWorker, "_start", as_then)
    before = [(trial.params, trial.values) for trial in mpsearch.open_run("run").study.trials]
    result = mpsearch.run("experiment.yaml", search={"trials": 5}, max_miou_loss=0.11)
    assert [(trial.params, trial.values) for trial in result.study.trials][:3] == before
    assert len(result.trials) == 5 and not Path("run/previous").exists()
    assert result.summary["held_out_images"] == stored["held_out_images"]


def test_a_run_that_left_a_concat_whole_resumes_and_takes_new_weights(small, monkeypatch):
    body = """a = Conv<strides=[4,4]>(image, stem) b = Conv<strides=[2,2]>(a, w) u = Resize(b, , twice)
        c = Concat<axis=1>(a, u) d = Conv(c, v) r = Relu(d) logits = Conv<pads=[4,4,4,4]>(r, large)"""
    weights = {"stem": (8, 3, 4, 4), "w": (8, 8, 2, 2), "v": (8, 16, 1, 1), "large": (5, 8, 9, 9)}
    signature, twice = "(float[1,3,128,160] image) => (float logits)", np.float32([1, 1, 2, 2])
    for seed, name in enumerate(("model.onnx", "retrained.onnx")):
        onnx.save(parse(signature, body, seed=seed, twice=twice, **weights), name)
    experiment = small(data={"images": "images"}, max_miou_loss=0.5)
    with monkeypatch.context() as released:
        released.setattr(steps, "forms", lambda *given: rewrite.forms(*given)[-1:])
        before = mpsearch.run(experiment, search={"trials": 1})
    resumed = mpsearch.run(experiment, search={"trials": 2})
    assert len(resumed.trials) == 2 and not Path("run/previous").exists()
    assert len(resumed.best.plan) == len(before.best.plan) == 4
    assert mpsearch.build("run/plan.yaml", "built", model="retrained.onnx").best.plan == resumed.best.plan
    assert len(mpsearch.run(experiment, output="fresh", search={"trials": 1}).best.plan) == 5
