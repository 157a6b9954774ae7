"""Nothing is lost, and nothing mixes."""

import json
import random
import resource
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import onnx
import pytest

import mpsearch
from mpsearch import InputError
from mpsearch.runs.folder import claim
from tests.support import cli, start, wait_for

LONG = {"sampler": "tpe", "trials": 14}


def finished_trials(path="run/study.db"):
    if not Path(path).exists():
        return set()
    with closing(sqlite3.connect(path)) as database:
        return set(
            database.execute(
                "SELECT number, datetime_complete, value FROM trial_values JOIN trials USING (trial_id) "
                "WHERE state = 'COMPLETE' AND objective = 1"
            )
        )


def assert_whole():
    if Path("run/best.onnx").exists():
        onnx.checker.check_model("run/best.onnx")
    if Path("run/summary.json").exists():
        assert all(Path("run", name).is_file() for name in json.loads(Path("run/summary.json").read_text())["files"])


def test_kill_at_random_moments_loses_no_finished_trial(small):
    path, moments, kept = small(search=LONG), random.Random(0), set()
    for after, longest in [
        ("Target", 1),
        ("reference", 1),
        ("Trial", 1),
        ("Trial", 0.5),
        ("Trial", 2),
        ("Search ended", 2),
    ]:
        with start(path) as process:
            wait_for(process, after)
            time.sleep(moments.uniform(0, longest))
            process.kill()
        assert kept <= (kept := finished_trials())
        assert_whole()
    assert cli("run", path).returncode == 0
    assert kept == finished_trials()
    assert len(mpsearch.open_run("run").trials) == 14
    assert not list(Path("run").rglob("*.partial"))


def test_ctrl_c_exports_the_best_so_far(small):
    with start(small(search=LONG, max_miou_loss=0.2)) as process:
        wait_for(process, "Trial 2")
        process.send_signal(signal.SIGINT)
        wait_for(process, "interrupted")
        process.send_signal(signal.SIGINT)  # one more, while it exports, is put off
        assert process.stdout.read() and process.wait() == 0
    result = mpsearch.open_run("run")
    assert 3 <= len(result.trials) < 14
    assert "int8" in result.best.plan.values()


@pytest.mark.parametrize("limit", [40_000, 300_000, 2_000_000])
def test_a_full_disk_gives_one_message_and_then_resumes(tiny, limit, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep a module's bytecode cut short
    path = tiny(search={"trials": 2})
    done = cli("run", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    kept = finished_trials()
    assert_whole()
    assert cli("run", path).returncode == 0
    assert kept <= finished_trials()


def test_more_trials_or_another_budget_reuse_measurements_and_other_changes_set_them_aside(small):
    mpsearch.run(small(search={"trials": 2}))
    first = finished_trials()
    tight = mpsearch.run(small())
    second = finished_trials()
    assert len(first) == 2 and first < second
    assert tight.study.trials[0].constraints["budget"] > 0

    Path("run/plan.yaml").write_text(edited := Path("run/plan.yaml").read_text().replace("int8", "fp32"))
    loose = mpsearch.run(small(max_miou_loss=0.2))
    third = finished_trials()
    assert second <= third
    assert loose.study.trials[0].constraints["budget"] < 0
    assert [path.read_text() for path in Path("run").glob("plan.edited-*")] == [edited]

    mpsearch.run(small(input={"mean": [0.48, 0.45, 0.4], "std": 0.22}, search={"trials": 2}))
    assert finished_trials().isdisjoint(third)
    (earlier,) = Path("run/previous").iterdir()
    assert finished_trials(earlier / "study.db") == third
    assert mpsearch.open_run(earlier).best == loose.best

    mpsearch.run(small(max_miou_loss=0.2))
    assert third <= finished_trials()
    assert "nothing has changed" in cli("run", "run/experiment.yaml").stdout


def test_a_folder_is_taken_only_if_it_is_ours_and_free(tiny):
    Path("run").mkdir()
    Path("run/best.onnx").write_text("mine")
    with pytest.raises(InputError, match="not from mpsearch"):
        mpsearch.run(tiny())
    assert [path.read_text() for path in Path("run").iterdir()] == ["mine"]
    with claim(Path("other")):
        done = cli("run", tiny(output="other"))
    assert done.returncode == 2 and "Another mpsearch" in done.stderr


def test_a_newer_study_is_refused_by_name(tiny):
    mpsearch.run(tiny(search={"trials": 1})).study.set_user_attr("format_version", 9)
    with pytest.raises(InputError, match="format version 9"):
        mpsearch.run(tiny())
