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
from tests import scripted
from tests.support import ROOT, cli, execute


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
