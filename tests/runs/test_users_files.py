"""What is the user's stays, and what is damaged or over the budget is never passed off as finished."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mpsearch
from mpsearch import InputError
from mpsearch.evaluate.evaluator import Evaluator
from tests.support import cli, needs_rtx, parse

QUICK = {"search": {"trials": 2}, "max_miou_loss": 0.2}


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_a_rerun_keeps_what_the_user_added_or_changed(tiny):
    mpsearch.run(tiny(**QUICK))
    own = {name: name.encode() for name in ("best.engine", "trtexec.sh", "calibration.cache", "trials.csv")}
    for name, content in own.items():
        Path("run", name).write_bytes(content)
    mpsearch.run(tiny(**QUICK | {"max_miou_loss": 0.3}))
    (kept,) = Path("run").glob("*.edited-*")
    assert kept.read_bytes() == own.pop("trials.csv")
    mpsearch.run(tiny(**QUICK, calibration={"method": "minmax"}))
    assert own.items() <= contents().items()


def test_an_input_is_never_written_over(tiny):
    mpsearch.build(mpsearch.run(tiny(**QUICK)).folder / "plan.yaml", "built")
    Path("built/experiment.yaml").write_text("model: best.onnx\ndata: {images: ../images}\noutput: .")
    before = contents("built")
    with pytest.raises(InputError, match=r"best\.onnx is an input"):
        mpsearch.run("built/experiment.yaml")
    assert contents("built") == before

    own = Path("run/experiment.yaml").read_text().replace("0.2\n", "0.25  # mine\n")
    Path("run/experiment.yaml").write_text(own)
    assert mpsearch.run("run/experiment.yaml").summary["budget"]["loss"] == 0.25
    assert Path("run/experiment.yaml").read_text() == own
    assert mpsearch.build("run/plan.yaml", "again").summary["budget"]["loss"] == 0.25


def test_a_refused_run_leaves_the_result_where_it_is(tiny):
    mpsearch.run(tiny(**QUICK))
    before = contents()
    with pytest.raises(InputError, match="cannot be fp16"):
        mpsearch.run(tiny(**QUICK, pin={"/head/*": "fp16"}))
    assert contents() == before
    assert not Path("run/previous").exists()


def test_a_damaged_result_is_made_again(small):
    mpsearch.run(path := small(**QUICK))
    for name in ("best.onnx", "study.db", "calibration.npz"):
        whole = Path("run", name).read_bytes()
        Path("run", name).write_bytes(damaged := whole[:5000] + bytes(40_000) + whole[45_000:])
        if name == "best.onnx":
            with pytest.raises(InputError, match="not the file that was checked"):
                mpsearch.load("run")
        assert "nothing has changed" not in cli("run", path).stdout
        assert damaged != Path("run", name).read_bytes()
        assert damaged in contents().values()
        assert len(mpsearch.open_run("run").study.trials) == 2
        assert "nothing has changed" in cli("run", path).stdout


def test_another_seed_holds_out_other_images(tiny):
    first = mpsearch.run(tiny(**QUICK)).summary["held_out_images"]
    assert mpsearch.run(tiny(**QUICK), search={"seed": 1}).summary["held_out_images"] != first


def test_a_result_over_the_budget_is_written_and_exits_3(tiny):
    path = tiny(max_miou_loss=1e-6, pin={"*": "int8"})
    for command in (["run", path], ["run", path], ["build", "run/plan.yaml"]):
        done = cli(*command)
        assert (done.returncode, "OVER the budget" in done.stdout) == (3, True)
    assert Path("run/report.html").is_file()


def test_a_build_without_masks_keeps_the_budget_and_says_what_it_measures(small):
    mpsearch.run(small(data={"images": "images", "masks": "masks"}, max_miou_loss=None, search={"trials": 2}))
    summary = mpsearch.build("run/plan.yaml", "built", images="images").summary
    assert (summary["budget"]["loss"], summary["loss"]) == (0.01, "label-free mIoU loss")
    assert "--masks" in summary["findings"][0]


@pytest.mark.parametrize("victim", ["a trial of", "trial "], ids=["search", "final check"])
def test_a_killed_worker_costs_no_plan(tiny, monkeypatch, victim):
    records, killed = Evaluator.records, []

    def kill_once(evaluator, engine, *arguments, **options):
        if engine.label.startswith(victim) and not killed:
            killed.append(engine.label)
            marker = Path("killed").absolute()
            engine.do(lambda _: marker.exists() or (marker.touch(), os.kill(os.getpid(), signal.SIGKILL)))
        return records(evaluator, engine, *arguments, **options)

    monkeypatch.setattr(Evaluator, "records", kill_once)
    result = mpsearch.run(tiny(**QUICK, pin={"/stem/*": "int8"}))
    assert killed and result.best.within_budget
    assert not any(row["error"] for row in (*result.summary["trials"], *result.summary["rejected"]))


@pytest.mark.parametrize("output", ["a{b}?c=d#e%41", os.fsdecode(b"caf\xe9")])
def test_any_name_will_do_for_the_output_and_the_images(tiny, output):
    os.rename("images/000.png", b"images/caf\xe9.png")
    os.rename("model.onnx", b"mod\xe8le.onnx")
    path = tiny(**QUICK, model=os.fsdecode(b"mod\xe8le.onnx"), output=output, data={"images": "images"})
    assert (done := cli("run", path)).returncode == 0, done.stderr
    assert len(mpsearch.open_run(output).study.trials) == 2
    assert mpsearch.build(Path(output, "plan.yaml"), "built").best.within_budget


def test_nothing_is_imported_from_the_working_folder(tiny):
    for name in ("random", "queue", "numpy"):
        Path(f"{name}.py").write_text("open('executed', 'w')")
    subprocess.run([sys.executable, "-m", "mpsearch", "run", tiny(**QUICK)], check=True)
    assert not Path("executed").exists()


def test_a_looping_link_on_the_command_line_is_named(finished):
    Path("loop").symlink_to("loop")
    for option in ("--images", "--output"):
        done = cli("build", finished.folder / "plan.yaml", "--output", "built", option, "loop")
        assert (done.returncode, done.stderr.count("\n"), "loop" in done.stderr) == (2, 1, True)


def test_excluded_int8_is_not_blamed_on_the_target(tiny):
    (finding,) = mpsearch.run(tiny(precisions=["fp32"])).summary["findings"]
    assert finding == "INT8 was not tried: INT8 is not in `precisions`."


@needs_rtx
def test_an_input_that_holds_a_shape_is_searched_and_built():
    body = 'c = Conv(x, w) y = Resize<mode="linear">(c, , , sizes)'
    model = parse("(float[1,4,8,8] x, int64[4] sizes) => (float y)", body, w=(4, 4, 1, 1))
    random = np.random.default_rng(0)
    items = [
        {"x": random.normal(size=(1, 4, 8, 8)).astype("f"), "sizes": np.array([1, 4, 12 + n % 5, 16])}
        for n in range(12)
    ]
    result = mpsearch.run(model=model, data={"images": items}, metric="similarity", target="onnxruntime")
    assert mpsearch.load(result.folder)(**items[3]).shape == (1, 4, 15, 16)
    built = mpsearch.build(result.folder / "plan.yaml", "built", gpu="sm89")
    assert "min: [1, 4, 12, 16]" in built.summary["experiment"]
    assert (built.folder / "best.engine").is_file()
