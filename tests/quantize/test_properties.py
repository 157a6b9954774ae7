"""What holds for any graph and any plan."""

import numpy as np
import onnx
import pytest

from mpsearch.model.prepare import relative_error
from mpsearch.quantize.simulate import GATES, gate_vector, gated
from mpsearch.quantize.write import write
from mpsearch.search.sensitivity import eight_bit_sites
from tests.graphs import random_graph
from tests.support import CPU, GPU, everywhere, execute, laid_out, random_plan


@pytest.fixture(scope="module", params=[(seed, rules) for seed in range(24) for rules in ("cpu", "gpu")], ids=str)
def case(request):
    seed, rules = request.param
    model = random_graph(seed)
    layout, feed = laid_out(model, CPU if rules == "cpu" else GPU)
    return seed, layout, feed, execute(model, feed)[0]


def test_the_all_fp32_plan_equals_the_source(case):
    _, layout, feed, expected = case
    assert relative_error(execute(write(layout, everywhere(layout, "fp32")), feed)[0], expected) < 1e-5


def test_any_plan_is_valid_keeps_the_interface_and_stays_close(case):
    seed, layout, feed, expected = case
    for plan in (everywhere(layout, "int8"), random_plan(layout, seed), random_plan(layout, seed, ("fp16", "fp8"))):
        model = write(layout, plan)
        onnx.checker.check_model(model, full_check=True)
        assert [port.name for port in (*model.graph.input, *model.graph.output)] == ["x", "y"]
        (found,) = execute(model, feed, optimize=layout.rules.unsigned)
        assert found.dtype == np.float32
        assert relative_error(found, expected) < 0.15


def test_the_gated_graph_agrees_with_the_built_plan(case):
    seed, layout, feed, expected = case
    sites = eight_bit_sites(layout)
    switchable = gated(layout, sites)
    for plan in (everywhere(layout, "int8"), random_plan(layout, seed, ("fp32", "int8", "int8"))):
        gates = gate_vector(sites, layout.place(plan).sites)
        (simulated,) = execute(switchable, feed | {GATES: gates}, optimize=False)
        (built,) = execute(write(layout, plan), feed, optimize=layout.rules.unsigned)
        noise = relative_error(built, expected)
        # A value that falls on the other side of a step changes all rounding after it, so the two are not identical.
        assert relative_error(simulated, expected) == pytest.approx(noise, rel=0.2, abs=1e-3)
        assert relative_error(simulated, built) <= 1.1 * noise + 1e-3


def test_writing_is_pure(case):
    seed, layout, *_ = case
    before = layout.network.serialize()
    first, second = (write(layout, random_plan(layout, seed)).SerializeToString() for _ in range(2))
    assert first == second
    assert layout.network.serialize() == before
