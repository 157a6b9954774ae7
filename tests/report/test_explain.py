"""The reason that the report gives for a layer's precision is the true one."""

import pytest

from mpsearch.config.plan import Plan
from mpsearch.evaluate.attribution import Profile
from mpsearch.evaluate.budget import Budget, Loss
from mpsearch.evaluate.evaluator import Measurement
from mpsearch.evaluate.worker import Latency
from mpsearch.report import explain
from mpsearch.search.predict import CostGraph
from mpsearch.search.sensitivity import measure_sensitivity
from mpsearch.search.space import make_space
from mpsearch.search.states import Purpose
from mpsearch.search.trial import Trial
from tests.support import CPU, laid_out, parse

LAYERS = ("Conv_0", "Conv_1", "ConvTranspose_0")
FLOATS = Plan(dict.fromkeys(LAYERS, "fp32"))


@pytest.fixture(scope="module")
def graph():
    body = "a = Conv(x, w) r = Relu(a) b = Conv(r, w) s = Relu(b) y = ConvTranspose(s, w)"
    context, _ = laid_out(parse("(float[1,8,8,8] x) => (float y)", body, w=(8, 8, 1, 1)), CPU)
    sensitivity = measure_sensitivity(context, lambda groups: [1.0] * len(groups))
    return CostGraph(context, make_space(context, ["int8"], {}), sensitivity)


def trials(int8_ms, converting_ms, loss):
    """Each layer takes 1 ms in FP32."""

    def uniform(number, precision, ms, conversions, loss):
        plan = Plan(dict.fromkeys(LAYERS[:2], precision) | {LAYERS[2]: "fp32"})
        total, profile = 2 * ms + 1 + conversions, Profile({}, dict(zip(LAYERS, (ms, ms, 1), strict=True)), conversions)
        measurement = Measurement(Latency(total, total, total), Loss(loss, loss, loss, 0, 100), profile)
        return Trial(number, plan, Purpose.uniform(precision), measurement, None)

    return [uniform(0, "int8", int8_ms, converting_ms, loss), uniform(1, "fp32", 1, 0, 0)]


@pytest.mark.parametrize(
    ("measured", "reason", "finding"),
    [
        ((1.5, 0, 0.01), "INT8 is no faster for it", "2 layers are slower by 1 ms in all"),
        ((0.5, 3, 0.01), "converting to and from INT8 would cost more", "Its conversions take 3 ms against 0 ms"),
        ((0.5, 0, 4), "too noisy for what it would save", "INT8 everywhere is faster but loses 4,"),
    ],
)
def test_why_int8_does_not_pay(graph, measured, reason, finding):
    reasons = explain.LayerReasons(graph, trials(*measured), Budget(1), {"Conv_1": "fp32"}, FLOATS)
    assert reasons.of("Conv_0")["reason"].startswith(reason)
    assert reasons.of("Conv_1")["reason"] == "pinned"
    assert "no working INT8 kernel for transposed conv" in reasons.of("ConvTranspose_0")["reason"]
    (found,) = explain.findings(graph, trials(*measured), Budget(1), FLOATS, FLOATS)
    assert finding in found


def test_a_layer_that_was_built_otherwise_is_named():
    (found,) = explain.findings(None, [], None, Plan({"a": "int8", "b": "int8"}), {"a": "int8", "b": "fp16"})
    assert found.endswith("1 of 2 layers in another precision than asked: b (int8 -> fp16).")
