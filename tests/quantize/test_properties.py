"""What holds for any graph and any plan."""

import numpy as np
import onnx
import pytest

from mpsearch.graph.editor import export
from mpsearch.graph.prepare import relative_error
from mpsearch.quantize.simulate import GATES, gate_vector, gated
from tests.graphs import random_graph
from tests.support import CPU, GPU, everywhere, execute, laid_out, random_plan, write


@pytest.fixture(
    scope="module", params=[(seed, capabilities) for seed in range(24) for capabilities in ("cpu", "gpu")], ids=str
)
def case(request):
    seed, capabilities = request.param
    model = random_graph(seed)
    context, feed = laid_out(model, CPU if capabilities == "cpu" else GPU)
    return seed, context, feed, execute(model, feed)[0]


def test_the_all_fp32_plan_equals_the_source(case):
    _, context, feed, expected = case
    assert relative_error(execute(write(context, everywhere(context, "fp32")), feed)[0], expected) < 1e-5


def test_any_plan_is_valid_keeps_the_interface_and_stays_close(case):
    seed, context, feed, expected = case
    for plan in (everywhere(context, "int8"), random_plan(context, seed), random_plan(context, seed, ("fp16", "fp8"))):
        model = write(context, plan)
        onnx.checker.check_model(model, full_check=True)
        assert [port.name for port in (*model.graph.input, *model.graph.output)] == ["x", "y"]
        (found,) = execute(model, feed, optimize=context.capabilities is CPU)
        assert found.dtype == np.float32
        assert relative_error(found, expected) < 0.15


def test_the_gated_graph_agrees_with_the_built_plan(case):
    seed, context, feed, expected = case
    points = context.int8_points()
    switchable = export(gated(context, points).tidy())
    for plan in (everywhere(context, "int8"), random_plan(context, seed, ("fp32", "int8", "int8"))):
        gates = gate_vector(points, context.place(plan).points)
        (simulated,) = execute(switchable, feed | {GATES: gates}, optimize=False)
        (built,) = execute(write(context, plan), feed, optimize=context.capabilities is CPU)
        noise = relative_error(built, expected)
        # A value that falls on the other side of a step changes all rounding after it, so the two are not identical.
        assert relative_error(simulated, expected) == pytest.approx(noise, rel=0.2, abs=1e-3)
        assert relative_error(simulated, built) <= 1.1 * noise + 1e-3


def test_writing_is_pure(case):
    seed, context, *_ = case
    before = context.network.serialize()
    first, second = (write(context, random_plan(context, seed)).SerializeToString() for _ in range(2))
    assert first == second
    assert context.network.serialize() == before
