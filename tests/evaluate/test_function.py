"""The user's own metric is a loss, and a run knows which code it was."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

from mpsearch import InputError
from tests.scenes import check_reference, colour_model, loss_of, scenes, task_of

DATA = {"images": scenes(6)["images"]}


def task_with(metric):
    return task_of(colour_model(), DATA, metric=metric)


def shifted(outputs):
    return {"y": outputs["y"] + 1}


def agreement(a, b):
    return np.mean(a["y"].argmax(1) == b["y"].argmax(1))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (agreement, "gives 1 for FP32 against itself"),
        (lambda a, b: agreement(a, b) - 1, "change its sign"),
        (lambda a, b: -np.abs(a["y"] - b["y"]).mean(), "change its sign"),
        (lambda a, b: (a["y"] - b["y"]).mean(), "change its sign"),
        (lambda a, b: 0, "0 however wrong"),
    ],
)
def test_a_metric_that_would_pass_a_broken_plan_is_refused(metric, message):
    with pytest.raises(InputError, match=message):
        check_reference(task_with(metric))


@pytest.mark.parametrize(
    ("metric", "expected"), [(lambda a, b: 1 - agreement(a, b), 0), (lambda a, b: abs(a["y"] - b["y"]).max(), 1)]
)
def test_a_loss_is_accepted(metric, expected):
    task = task_with(metric)
    check_reference(task)
    assert loss_of(task, shifted).value == pytest.approx(expected, abs=1e-4)


def write_package(factor):
    Path("scoring").mkdir(exist_ok=True)
    Path("scoring/__init__.py").write_text("from .weights import FACTOR\n")
    Path("scoring/weights.py").write_text(f"FACTOR = {factor}\n")


@pytest.mark.parametrize(
    "code",
    [
        "import scoring\ndef loss(a, b):\n    return scoring.FACTOR * abs(a['y'] - b['y']).mean()\n",
        "def loss(a, b):\n    from scoring import FACTOR\n    return FACTOR * abs(a['y'] - b['y']).mean()\n",
    ],
    ids=["at the top", "in the function"],
)
def test_an_edit_to_imported_code_changes_the_digest_and_the_loss(code):
    Path("mine.py").write_text(code)
    digests = []
    for factor in (2, 3, 2):
        write_package(factor)
        task = task_with("mine.py:loss")
        assert loss_of(task, shifted).value == pytest.approx(factor, abs=1e-4)
        digests.append(task.data_digest)
    assert digests[0] == digests[2] != digests[1]


def test_a_function_given_as_an_object_is_known_by_its_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("given_metric.py").write_text("def loss(a, b):\n    import scoring\n    return scoring.FACTOR\n")
    function, digests = importlib.import_module("given_metric").loss, []
    try:
        for factor in (2, 3, 2):
            write_package(factor)
            digests.append(task_with(function).data_digest)
    finally:
        del sys.modules["given_metric"]
    assert digests[0] == digests[2] != digests[1]
