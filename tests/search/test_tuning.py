"""Options are chosen for what they are worth within the budget."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import yaml

import mpsearch
from mpsearch.errors import BuildError
from mpsearch.evaluate.budget import Budget, Loss
from mpsearch.evaluate.worker import EngineHandle
from mpsearch.search.space import make_space
from mpsearch.search.tuning import tune_options
from tests.graphs import folded_skips
from tests.support import WEAK, laid_out, parse

BLOCKS = 24


def residual_network():
    """Each block adds little to the stream, so rounding the stream is most of the noise."""
    random, weights, lines = np.random.default_rng(0), {}, ["x0 = Conv(x, stem)"]
    for n in range(BLOCKS):
        weights[f"w{n}"] = random.normal(0, 0.01, (8, 8, 1, 1)).astype("f")
        lines.append(f"b{n} = Conv(x{n}, w{n}) x{n + 1} = Add(x{n}, b{n})")
    body = f"{' '.join(lines)} y = Conv(x{BLOCKS}, head)"
    return parse("(float[1,3,32,32] x) => (float y)", body, stem=(8, 3, 1, 1), head=(3, 8, 1, 1), **weights)


@pytest.mark.parametrize(("budget", "rounds_the_stream"), [(0.5, True), (0.025, False)])
def test_a_residual_stream_stays_in_floats_when_that_lets_more_layers_be_int8(budget, rounds_the_stream):
    images = list(np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8))
    settings = {"model": residual_network(), "input": {"mean": 0.5, "std": 0.25}, "data": {"images": images}}
    result = mpsearch.run(**settings, max_miou_loss=budget, target="onnxruntime", output="run", progress=False)
    assert ("int8 Add" in yaml.safe_load((result.folder / "plan.yaml").read_text())["options"]) == rounds_the_stream
    assert result.best.within_budget and result.best.plan.counts()["int8"] >= BLOCKS


def tuned_with(model, latency, loss=None):
    """The options of a search with slow builds, where `latency(nodes, in_int8)` is each engine's, and so is
    `loss(nodes)`."""
    context, feed = laid_out(model, WEAK)
    backend = replace(WEAK.policy, slow_builds=True)

    def time(engine):
        return latency(onnx.load_from_string(engine.spec.model).graph.node, "int8" in engine.spec.layer_settings.flags)

    worker = SimpleNamespace(
        backend=backend,
        provider=SimpleNamespace(on_gpu=True),
        build=lambda spec, label: EngineHandle(worker, 0, spec, label),
        time=lambda engines, _, rounds: np.array([[time(engine)] * rounds for engine in engines]),
        unload=lambda _: None,
    )
    evaluator = SimpleNamespace(
        worker=worker,
        task=SimpleNamespace(feed=feed),
        baseline=worker.build(backend.lower(context, dict.fromkeys(context.network.layers, "fp32")), "FP32"),
        records=lambda engine, _: loss(onnx.load_from_string(engine.spec.model).graph.node),
        loss=lambda _, value: Loss(value, 0, 0, 0.002, 100),
    )
    return tune_options(evaluator, context, make_space(context, ["int8", "fp16"], {}), Budget(0.05), [], print)


@pytest.mark.parametrize(("int8_ms", "tuned_in_int8"), [(0.7, True), (1.05, True), (1.3, False), (None, False)])
def test_slow_builds_are_not_spent_on_int8_that_loses_to_fp16(int8_ms, tuned_in_int8):
    """Pooling by a window is faster in FP16 and slower in INT8. Without a time, INT8 does not build."""
    int8_builds = set()

    def latency(nodes, in_int8):
        window = "AveragePool" in {node.op_type for node in nodes}
        if not in_int8:
            return 0.9 if window else 1
        int8_builds.add(str(nodes))
        if int8_ms is None:
            raise BuildError("no implementation")
        return int8_ms * (1.1 if window else 1)

    body = "a = Conv(x, w) g = GlobalAveragePool(a) y = Conv(g, w)"
    options = tuned_with(parse("(float[1,8,8,8] x) => (float y)", body, w=(8, 8, 1, 1)), latency)
    assert ("global pool as window" not in options) == tuned_in_int8
    assert (len(int8_builds) > 1) == tuned_in_int8


@pytest.mark.parametrize("int8_ms", [0.3, 3])
@pytest.mark.parametrize("grouped_ms", [0.5, 2])
def test_the_form_of_fp16_depthwise_layers_is_timed_whether_int8_wins_or_not(int8_ms, grouped_ms):
    def latency(nodes, in_int8):
        groups = [attribute.i for node in nodes for attribute in node.attribute if attribute.name == "group"]
        return int8_ms if in_int8 else grouped_ms if 2 in groups else 1

    model = parse("(float[1,16,8,8] x) => (float y)", "y = Conv<group=16>(x, w)", w=(16, 1, 5, 5))
    assert ("group large depthwise" in tuned_with(model, latency)) == (grouped_ms < 1)


@pytest.mark.parametrize(
    ("folded_loss", "unfolded_ms", "unfolds"),
    [(0.04, 0.31, False), (0.049, 0.31, True), (0.06, 0.31, True), (0.06, 0.6, False)],
)
def test_skips_are_unfolded_only_where_the_budget_needs_it_and_it_is_worth_its_time(folded_loss, unfolded_ms, unfolds):
    def has_adds(nodes):
        return any(node.op_type == "Add" for node in nodes)

    def latency(nodes, in_int8):
        return (unfolded_ms if has_adds(nodes) else 0.3) if in_int8 else 1

    options = tuned_with(folded_skips(1), latency, lambda nodes: folded_loss * (0.7 if has_adds(nodes) else 1))
    assert ("unfold skips" in options) == unfolds
