from types import SimpleNamespace

import pytest

from mpsearch.config.plan import Plan
from mpsearch.evaluate.attribution import Profile
from mpsearch.evaluate.budget import Budget, Loss
from mpsearch.evaluate.evaluator import Measurement
from mpsearch.evaluate.worker import Latency
from mpsearch.search.predict import CostGraph
from mpsearch.search.sampler import GuidedSampler
from mpsearch.search.sensitivity import groups
from mpsearch.search.space import make_space
from mpsearch.search.states import Goal, Purpose
from mpsearch.search.trial import Trial
from tests.support import CPU, laid_out, parse


def analyzed(body):
    context, _ = laid_out(parse("(float[1,8,8,8] x) => (float y)", body, w=(8, 8, 1, 1)), CPU)
    space = make_space(context, ["int8"], {})
    graph = CostGraph(context, space, {source: 1.0 for group in groups(context) for source in group})
    return space, SimpleNamespace(
        space=space, gated=None, slow_builds=False, images=range(200), cost_graph=lambda: graph
    )


@pytest.mark.parametrize(("images", "again"), [(36, True), (200, False)])
def test_a_clear_pass_under_a_larger_budget_is_finished_when_a_smaller_one_leaves_it_open(images, again):
    space, analyzer = analyzed("y = Conv(x, w)")

    def trial(number, precision, ms, loss):
        found = Measurement(Latency(ms, ms, ms), loss, Profile({}, dict.fromkeys(space, ms), 0))
        return Trial(number, Plan(dict.fromkeys(space, precision)), Purpose.uniform(precision), found, None)

    trials = [trial(0, "int8", 1, Loss(0.016, 0, 0, 0.004, images)), trial(1, "fp32", 2, Loss(0, 0, 0, 0, 12))]
    proposal = GuidedSampler(analyzer, Budget(0.02), screens=False).propose(trials, [])
    assert bool(proposal and proposal.plan == trials[0].plan and proposal.purpose.goal is Goal.BUDGET) == again


@pytest.mark.parametrize(("rival_ms", "aims_again"), [(14.2, False), (15.5, True)])
def test_a_lucky_timing_does_not_make_a_gain_of_what_a_plan_as_fast_has_already(rival_ms, aims_again):
    """In INT8 the first two layers save 2 ms each, the third next to nothing, and the last is slower."""
    space, analyzer = analyzed(
        "a = Conv(x, w) r = Relu(a) b = Conv(r, w) s = Relu(b) c = Conv(s, w) t = Relu(c) y = Conv(t, w)"
    )

    def trial(count, ms):
        plan = Plan({name: "int8" if number < count else "fp32" for number, name in enumerate(space)})
        times = {name: cost if plan[name] == "int8" else 4 for name, cost in zip(space, (2, 2, 3.99, 12), strict=True)}
        found = Measurement(Latency(ms, ms, ms), Loss(0.001 * count, 0, 0, 0, 200), Profile({}, times, 0))
        return Trial(count, plan, Purpose(Goal.EXPLORE, ""), found, None)

    trials = [trial(0, 16), trial(1, 14), trial(2, rival_ms), trial(4, 20)]
    proposal = GuidedSampler(analyzer, Budget(0.02), screens=False).propose(trials, [])
    assert bool(proposal and proposal.purpose.goal is Goal.BUDGET) == aims_again
