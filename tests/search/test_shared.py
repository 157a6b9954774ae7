"""Workers on one PostgreSQL study. MPSEARCH_TEST_POSTGRES holds the URL of a database that they may write to."""

import os
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import onnx
import pytest
import sqlalchemy
from optuna.trial import TrialState

import mpsearch
from mpsearch.evaluate.evaluator import Evaluator
from mpsearch.evaluate.worker import DeviceWorker
from mpsearch.runs import steps
from mpsearch.search.study import Study, server_url
from tests.support import MPSEARCH, cli, start, wait_for

URL = os.environ.get("MPSEARCH_TEST_POSTGRES")


@pytest.mark.parametrize(
    "url", ["postgresql://me:hunter2@127.0.0.1:1/db", "postgresql://me:a@hunter2@127.0.0.1/db", "me:hunter2"]
)
def test_an_error_never_shows_the_password(tiny, url):
    done = cli("run", tiny(storage=url))
    assert done.returncode == 2
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.skipif(not URL, reason="MPSEARCH_TEST_POSTGRES is not set")
def test_two_workers_share_a_study_and_outlive_each_other(small):
    shared = {"storage": URL, "study": uuid.uuid4().hex, "search": {"sampler": "tpe", "trials": 6}}
    shared["max_miou_loss"] = 0.05  # so that a trial wins: a plain build would make a table of its own

    @contextmanager
    def worker(name, prelude, until):
        Path(name).mkdir()
        with start(small(f"{name}.yaml", output=f"{name}/run", **shared), prelude, cwd=name) as child:
            try:
                wait_for(child, until)
                yield child
            finally:
                child.kill()

    stick = "import signal; from mpsearch.evaluate.evaluator import Evaluator; "
    stick += "Evaluator.measure = lambda *_: (print('stuck', flush=True), signal.pause()); "
    with worker("a", stick, "stuck") as victim, worker("b", "", "Trial") as survivor:
        victim.kill()
        said = survivor.stdout.read()
        survivor.wait()
    assert survivor.returncode == 0, said

    trials = mpsearch.open_run("b/run").study.trials
    (dead,) = [trial for trial in trials if trial.state == TrialState.FAIL]
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    assert len(complete) == 6
    assert dead.params in [trial.params for trial in complete]
    assert len(list(Path().glob("*/calib/table-*"))) == 1
    password = sqlalchemy.make_url(URL).password
    assert password not in said
    assert not any(password.encode() in path.read_bytes() for path in Path("b").rglob("*") if path.is_file())

    Path("images/000.png").unlink()
    refused = cli("run", small(**shared))
    assert refused.returncode == 2 and "other data" in refused.stderr


@pytest.mark.skipif(not URL, reason="MPSEARCH_TEST_POSTGRES is not set")
def test_guided_workers_propose_different_plans(small):
    shared = {"storage": URL, "study": uuid.uuid4().hex, "max_miou_loss": 0.0012}
    workers = [subprocess.Popen([*MPSEARCH, "run", small(f"{n}.yaml", output=n, **shared)]) for n in ("a", "b")]
    assert [worker.wait() for worker in workers] == [0, 0]
    plans = [tuple(sorted(trial.params.items())) for trial in mpsearch.open_run("a").study.trials]
    assert len(set(plans)) == len(plans) > 2


def test_local_workers_share_the_trials(small, monkeypatch):
    with pytest.raises(mpsearch.InputError, match="a GPU for each"):
        mpsearch.run(small(), workers=2)
    measure, further = Evaluator.measure, set()
    monkeypatch.setattr(
        steps, "more_workers", lambda first, _: [DeviceWorker(first.provider, first.library, first.settings)]
    )
    monkeypatch.setattr(
        Evaluator, "measure", lambda evaluator, *more: further.add(evaluator.worker) or measure(evaluator, *more)
    )
    result = mpsearch.run(small(search={"sampler": "tpe", "trials": 8}), workers=2)
    assert (len(further), len(result.trials)) == (2, 8)


@pytest.mark.skipif(not URL, reason="MPSEARCH_TEST_POSTGRES is not set")
def test_a_worker_outlives_being_given_up_and_a_trial_without_a_heartbeat(tiny, monkeypatch):
    model = onnx.load("model.onnx")
    next(node for node in model.graph.node if node.op_type == "Conv").name = long = "layer/" * 100
    onnx.save(model, "model.onnx")
    name, measure, calls = uuid.uuid4().hex, Evaluator.measure, []

    def given_up(evaluator, *arguments):
        if not calls:
            other = Study(server_url(URL), name).optuna
            other.tell(0, state=TrialState.FAIL)  # as another worker does after a silence
            other.ask()  # and then dies at once
        calls.append(1)
        return measure(evaluator, *arguments)

    monkeypatch.setattr(Evaluator, "measure", given_up)
    monkeypatch.setattr("mpsearch.search.study.GRACE_SECONDS", 5)
    result = mpsearch.run(tiny(storage=URL, study=name, search={"trials": 2}))
    assert [trial.state for trial in result.study.trials] == [TrialState.FAIL] * 2 + [TrialState.COMPLETE] * 2
    assert all(long in point.plan for point in result.front)
