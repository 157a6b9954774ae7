import re
from dataclasses import replace
from pathlib import Path

import pytest

import mpsearch
from mpsearch.config.plan import Plan
from mpsearch.evaluate.attribution import Profile
from mpsearch.evaluate.budget import Budget, Loss
from mpsearch.evaluate.evaluator import Evaluator, Measurement
from mpsearch.evaluate.worker import Latency
from mpsearch.runs import steps
from mpsearch.search.short_list import Candidate, short_list
from mpsearch.search.states import Purpose
from mpsearch.search.trial import Trial


def trial(number, ms, loss, precision="int8", purpose=""):
    measurement = Measurement(Latency(ms, ms, ms), Loss(loss, loss, loss, 0, 100), Profile({}, {}, 0))
    return Trial(number, Plan({"layer": precision}), Purpose.parse(purpose), measurement, None)


@pytest.mark.parametrize(("rival_ms", "expected"), [(10.3, [1, 2, 3, 5]), (11, [1, 3, 5])])
def test_a_plan_that_is_no_safer_is_listed_only_if_it_may_be_as_fast(rival_ms, expected):
    rows = [(9, 1.2), (10, 0.9), (rival_ms, 0.95), (12, 0.5), (13, 0.5), (30, 0, "fp32")]
    trials = [trial(number, *row) for number, row in enumerate(rows)]
    assert [candidate.trial for candidate in short_list(trials, None, Budget(1))] == expected


@pytest.mark.parametrize(("mix_ms", "expected"), [(9.95, [0]), (9.5, [1])])
def test_a_mix_of_floats_has_to_beat_the_uniform_plan_clearly(mix_ms, expected):
    trials = [trial(0, 10, 0.1, "fp16", "all FP16"), trial(1, mix_ms, 0.1, "fp16")]
    assert [candidate.trial for candidate in short_list(trials, None, Budget(1))] == expected


def test_clearly_slower_plans_are_reserves_unless_accuracy_ranks_them():
    trials = [trial(number, *row) for number, row in enumerate([(10, 0.9), (10.2, 0.8), (12, 0.5), (30, 0, "fp32")])]
    assert [candidate.reserve for candidate in short_list(trials, None, Budget(1))] == [False, False, True, True]
    assert not any(candidate.reserve for candidate in short_list(trials, None, Budget(1, latency_ms=20)))


@pytest.mark.parametrize(("budget", "winner"), [(0.5, "fast"), (0.001, "safe")])
def test_a_reserve_is_built_only_when_the_faster_plan_fails(small, tuned, monkeypatch, budget, winner):
    def listed(trials, context, _):
        fast = Candidate("fast", context, Plan(dict.fromkeys(context.network.layers, "int8")), 0)
        safe = Plan(dict.fromkeys(context.network.layers, "fp32") | {"/deep/deep.2/deep.2.0/Conv": "int8"})
        return [fast, replace(fast, name="safe", plan=safe, reserve=True)]

    built, build = [], Evaluator.build
    monkeypatch.setattr(steps, "short_list", listed)
    monkeypatch.setattr(Evaluator, "build", lambda *given: built.append(given[-1]) or build(*given))
    summary = mpsearch.run(small(max_miou_loss=budget, search={"trials": 1})).summary
    assert summary["best"]["name"] == winner
    assert ("safe" in built) == (winner == "safe")
    assert [row["name"] for row in summary["rejected"]] == (["fast"] if winner == "safe" else [])
    assert summary["best"]["images"] == 18
    for row in summary["rejected"]:  # the held-out images were enough
        assert row["images"] is None and row["held_out"]["miou_loss"] > budget
        assert re.search(r"fast, which lost [\d.]+ on held-out images[,.]", Path("run/report.html").read_text())
