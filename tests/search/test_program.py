"""The integer program is checked against trying every plan."""

import itertools

import numpy as np
import pytest

from mpsearch.data.score import Loss
from mpsearch.plan import Plan
from mpsearch.search.predict import LatencyModel, Structure, fit_noise
from mpsearch.search.program import solve
from mpsearch.search.sensitivity import groups
from mpsearch.search.space import make_space, uniform_plans
from mpsearch.search.trial import Measurement
from mpsearch.targets.attribution import Profile
from mpsearch.targets.bench import Latency
from tests.graphs import random_graph
from tests.support import CPU, GPU, laid_out


def invented(seed, rules):
    """A real graph with random sensitivities and costs."""
    random = np.random.default_rng(seed)
    layout, _ = laid_out(random_graph(seed), rules)
    pins = dict.fromkeys(list(layout.network.layers)[9:], "fp32")
    space = make_space(layout, ["int8"], pins)
    structure = Structure(layout, space, {source: random.exponential() for group in groups(layout) for source in group})
    trials = []
    for precision, plan in uniform_plans(space).items():
        times = {name: random.uniform(0.1, 1) * (1 if precision == "fp32" else 0.5) for name in layout.units}
        trials.append((plan, Measurement(Latency(1, 1, 1), Loss(0, 0, 0, 0, 1), Profile({}, times, 0.3))))
    return structure, LatencyModel(structure, trials)


@pytest.mark.parametrize("rules", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("seed", range(6))
def test_it_finds_the_fastest_plan_under_the_cap(seed, rules):
    structure, latency = invented(seed, rules)
    cap = 0.6 * sum(structure.noise.values())
    plans = (
        Plan(dict(zip(structure.space, choice, strict=True))) for choice in itertools.product(*structure.space.values())
    )
    allowed = [plan for plan in plans if sum(structure.noise[term] for term in structure.active_terms(plan)) <= cap]
    best = solve(structure, latency, structure.noise, cap)
    assert best in allowed
    assert latency.predict(best) == pytest.approx(min(map(latency.predict, allowed)), rel=0.01)
    assert solve(structure, latency, structure.noise, cap, taken=[best]) != best


def test_the_noise_model_follows_the_trials():
    structure, _ = invented(0, CPU)
    plan = uniform_plans(structure.space)["int8"]
    noise = fit_noise(structure, [(plan, 1.3)])
    assert sum(noise[term] for term in structure.active_terms(plan)) == pytest.approx(1.3**2)
