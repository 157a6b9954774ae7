"""The integer program is checked against trying every plan."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from mpsearch.config.plan import Plan
from mpsearch.evaluate.attribution import Profile
from mpsearch.evaluate.budget import Loss
from mpsearch.evaluate.worker import Latency
from mpsearch.search.predict import CostGraph, LatencyModel, fit_noise
from mpsearch.search.program import solve
from mpsearch.search.sensitivity import groups
from mpsearch.search.space import make_space, uniform_plans
from mpsearch.search.trial import Measurement
from tests.graphs import random_graph
from tests.support import CPU, GPU, laid_out


def invented(seed, capabilities):
    """A real graph with random sensitivities and costs."""
    random = np.random.default_rng(seed)
    context, _ = laid_out(random_graph(seed), capabilities)
    pins = dict.fromkeys(list(context.network.layers)[9:], "fp32")
    space = make_space(context, ["int8"], pins)
    cost_graph = CostGraph(
        context, space, {source: random.exponential() for group in groups(context) for source in group}
    )
    trials = []
    for precision, plan in uniform_plans(space).items():
        times = {name: random.uniform(0.1, 1) * (1 if precision == "fp32" else 0.5) for name in context.units}
        trials.append((plan, Measurement(Latency(1, 1, 1), Loss(0, 0, 0, 0, 1), Profile({}, times, 0.3, 0.3, 0.01))))
    return cost_graph, LatencyModel(cost_graph, trials)


@pytest.mark.parametrize("capabilities", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("seed", range(6))
def test_it_finds_the_fastest_plan_under_the_cap(seed, capabilities):
    cost_graph, latency = invented(seed, capabilities)
    cap = 0.6 * sum(cost_graph.noise.values())
    plans = (
        Plan(dict(zip(cost_graph.space, choice, strict=True)))
        for choice in itertools.product(*cost_graph.space.values())
    )
    allowed = [plan for plan in plans if sum(cost_graph.noise[term] for term in cost_graph.active_terms(plan)) <= cap]
    best = solve(cost_graph, latency, cost_graph.noise, cap)
    assert best in allowed
    assert latency.predict(best) == pytest.approx(min(map(latency.predict, allowed)), rel=0.01)
    assert solve(cost_graph, latency, cost_graph.noise, cap, taken=[best]) != best


def test_a_conversion_costs_a_kernel_however_small_its_tensor_and_all_cost_what_was_measured():
    cost_graph, latency = invented(0, GPU)
    edges = cost_graph.converted(cost_graph.context.place(uniform_plans(cost_graph.space)["int8"]).precisions)
    assert sum(map(latency.conversion, edges)) == pytest.approx(0.3)
    assert latency.conversion(replace(edges[0], size=0)) == 0.01


def test_the_noise_model_follows_the_trials():
    cost_graph, _ = invented(0, CPU)
    plan = uniform_plans(cost_graph.space)["int8"]
    noise = fit_noise(cost_graph, [(plan, 1.3)])
    assert sum(noise[term] for term in cost_graph.active_terms(plan)) == pytest.approx(1.3**2)
