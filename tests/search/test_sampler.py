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


@pytest.mark.parametrize(("images", "again"), [(36, True), (200, False)])
def test_a_clear_pass_under_a_larger_budget_is_finished_when_a_smaller_one_leaves_it_open(images, again):
    context, _ = laid_out(parse("(float[1,8,8,8] x) => (float y)", "y = Conv(x, w)", w=(8, 8, 1, 1)), CPU)
    space = make_space(context, ["int8"], {})
    graph = CostGraph(context, space, {source: 1.0 for group in groups(context) for source in group})
    analyzer = SimpleNamespace(space=space, gated=None, slow_builds=False, images=range(200), cost_graph=lambda: graph)

    def trial(number, precision, ms, loss):
        found = Measurement(Latency(ms, ms, ms), loss, Profile({}, dict.fromkeys(space, ms), 0))
        return Trial(number, Plan(dict.fromkeys(space, precision)), Purpose.uniform(precision), found, None)

    trials = [trial(0, "int8", 1, Loss(0.016, 0, 0, 0.004, images)), trial(1, "fp32", 2, Loss(0, 0, 0, 0, 12))]
    proposal = GuidedSampler(analyzer, Budget(0.02), screens=False).propose(trials, [])
    assert bool(proposal and proposal.plan == trials[0].plan and proposal.purpose.goal is Goal.BUDGET) == again
