"""Chooses how layers without weights are written, by timing the model with each choice turned over."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from mpsearch.errors import BuildError
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.rules import options_for
from mpsearch.search.judge import Judge
from mpsearch.search.space import Space, uniform_plans
from mpsearch.targets.bench import Built
from mpsearch.targets.blueprint import make_blueprint

ROUNDS = 5
MIN_GAIN = 0.01  # less than this is noise, and the default stays


def with_options(layout: Layout, options: Iterable[str]) -> Layout:
    return Layout(layout.scales, replace(layout.rules, options=frozenset(options)), layout.held)


def _is_faster(judge: Judge, challenger: Built, current: Built) -> bool:
    """Most challengers lose, and a glance shows it."""
    for rounds, quantile in ((2, 0), (ROUNDS, 0.75)):
        new, old = judge.bench.time([challenger, current], judge.task.feed, rounds)
        if np.quantile(new / old, quantile) > 1 - MIN_GAIN:
            return False
    return True


def tune_options(judge: Judge, layout: Layout, space: Space, say: Callable[[str], None]) -> list[str]:
    """They are timed on the plan that is likely to be fastest: INT8 on a CPU, and FP16 on a GPU."""
    say("Timing the ways to write layers without weights")
    bench, uniform = judge.bench, uniform_plans(space)
    plan = uniform["fp16"] if "fp16" in uniform and not layout.rules.unsigned else next(iter(uniform.values()))
    present = {node.op for node in layout.network.graph.nodes} if bench.settings.precision_api == "graph" else set()
    current = bench.build(replace(make_blueprint(layout, plan, bench.settings), profiled=False))
    for option, op in options_for(unsigned=layout.rules.unsigned).items():
        if op not in present:
            continue
        other = with_options(layout, layout.rules.options ^ {option})
        challenger = bench.build(replace(make_blueprint(other, plan, bench.settings), profiled=False))
        try:
            if challenger.blueprint != current.blueprint and _is_faster(judge, challenger, current):
                layout, current, challenger = other, challenger, current
        except BuildError:
            pass  # a choice that does not build is not taken
        bench.unload(challenger.number)
    bench.unload(current.number)
    return sorted(layout.rules.options)
