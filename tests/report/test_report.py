import csv
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import onnx
import pytest

import mpsearch
from mpsearch.evaluate.budget import shown
from tests.support import cli

HOSTILE = "=1+1</script><img src=x onerror=\"document.title='hacked'\">[/b]"


@pytest.fixture
def page():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=chromium).new_context(offline=True).new_page()
        opened.problems = []
        opened.on("pageerror", lambda error: opened.problems.append(error))
        opened.on("requestfailed", lambda request: opened.problems.append(request))
        yield opened


def test_the_report_draws_offline_and_stays_usable_at_1000_layers(finished, page):
    shutil.copytree(finished.folder, "run")
    summary = finished.summary | {
        "layers": [finished.summary["layers"][n % 14] | {"name": f"/block.{n}/Conv"} for n in range(1000)]
    }
    Path("run/summary.json").write_text(json.dumps(summary))
    assert cli("report", "run").returncode == 0
    heights = []
    for folder in (finished.folder, Path("run")):
        page.goto((folder / "report.html").resolve().as_uri())
        page.wait_for_selector("#front .point")
        heights.append(page.evaluate("document.body.scrollHeight"))
    assert heights[1] < 1.2 * heights[0]
    assert "Deploy best.onnx" in page.inner_text(".card")
    assert page.evaluate("[...document.images].length >= 4 && [...document.images].every(image => image.naturalWidth)")
    page.click("#layers th:text('Sensitivity')")
    noisiest = max(summary["layers"], key=lambda layer: layer["sensitivity"])
    assert noisiest["name"] in page.inner_text("#layers tbody tr")
    page.fill("#filter", "block.99")
    assert page.locator("#layers tbody tr:visible").count() == 11
    assert not page.problems


def test_names_stay_text(tiny, page):
    model = onnx.load("model.onnx")
    model.graph.node[0].name = HOSTILE
    onnx.save(model, "model.onnx")
    for path in Path("images").iterdir():
        path.rename(path.with_stem(f"<b>{path.stem}"))
    result = mpsearch.run(tiny())
    page.goto(Path("run/report.html").resolve().as_uri())
    assert HOSTILE in page.inner_text("#layers") and "<b>0" in page.inner_text("body")
    assert page.title() == "mpsearch: model" and not page.problems
    with open("run/trials.csv", newline="") as file:
        assert not any(cell.startswith(("=", "+", "@")) for row in csv.reader(file) for cell in row)
    assert HOSTILE in result.front[0].plan
    assert HOSTILE in cli("inspect", "run/best.onnx").stdout
    assert mpsearch.build("run/plan.yaml", "again").best.plan == result.best.plan


def test_optuna_dashboard_opens_the_study(finished):
    pytest.importorskip("optuna_dashboard")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [
        Path(sys.executable).with_name("optuna-dashboard"),
        f"sqlite:///{finished.folder}/study.db",
        f"--port={port}",
    ]
    with subprocess.Popen(command) as server:
        try:
            for _ in range(100):
                time.sleep(0.2)
                with socket.socket() as link:
                    if not link.connect_ex(("127.0.0.1", port)):
                        break
            study = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/api/studies/1"))
        finally:
            server.kill()
    assert study["objective_names"] == ["label-free mIoU loss", "latency (ms)"]
    assert len(study["trials"]) == len(finished.trials)


def test_a_loss_that_rounds_to_zero_has_no_minus():
    assert [shown(loss) for loss in (-1e-6, -2e-4, None)] == ["0.0000", "-0.0002", "-"]
