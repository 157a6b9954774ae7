"""Chooses how layers without weights are written, by timing the model with each choice turned over.

Where builds are slow, choices that change different parts of the graph are turned over in one build, and each is
judged by the kernels of its own part.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from mpsearch.errors import BuildError
from mpsearch.plan import Plan
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.rules import ROUND_PIXELS, options_for
from mpsearch.quantize.write import write
from mpsearch.search.judge import Judge
from mpsearch.search.space import Space, uniform_plans
from mpsearch.targets import jobs
from mpsearch.targets.attribution import unit_named, units_of
from mpsearch.targets.bench import Built
from mpsearch.targets.blueprint import make_blueprint

ROUNDS = 5
MIN_GAIN = 0.01  # less than this is noise, and the default stays


def _as_written(layout: Layout, plan: Plan) -> dict[str, list[object]]:
    """For each unit, the operators that it became and those that feed them."""
    nodes = write(layout, plan).graph.node
    makers = {output: node.op_type for node in nodes for output in node.output}
    written: dict[str, list[object]] = defaultdict(list)
    for node in nodes:
        if unit := unit_named(node.name, layout):
            written[unit].append((node.op_type, [makers.get(name) for name in node.input]))
    return written


def regions(layout: Layout, plan: Plan) -> dict[str, set[str]]:
    """For each option that changes this plan's graph, the units whose time it may change."""
    usual, found = _as_written(layout, plan), {}
    for option in _relevant(layout):
        other = _as_written(layout.with_options(layout.rules.options ^ {option}), plan)
        if changed := {unit for unit in layout.units if usual.get(unit) != other.get(unit)}:
            found[option] = changed.union(*(layout.fed_by[unit] + layout.feeds[unit] for unit in changed))
    return found


def _relevant(layout: Layout) -> list[str]:
    present = {node.op for node in layout.network.graph.nodes}
    return [option for option, op in options_for(unsigned=layout.rules.unsigned).items() if op in present]


def grouped(parts: Mapping[str, set[str]]) -> list[list[str]]:
    """Few groups, in each of which no two parts meet."""
    groups: list[list[str]] = []
    for option in sorted(parts, key=lambda option: -len(parts[option])):
        free = (group for group in groups if all(parts[option].isdisjoint(parts[other]) for other in group))
        if (group := next(free, None)) is None:
            groups.append([option])
        else:
            group.append(option)
    return groups


class _Tuner:
    def __init__(self, judge: Judge, layout: Layout, plan: Plan) -> None:
        self._judge, self.layout, self._plan = judge, layout, plan
        self.current = self._build(layout, "the usual options")

    def _build(self, layout: Layout, label: str) -> Built:
        return self._judge.bench.build(replace(make_blueprint(layout, self._plan), profiled=False), label)

    def _turned(self, options: Collection[str]) -> tuple[Layout, Built]:
        usual = self.layout.rules.options
        layout = self.layout.with_options(usual ^ set(options))
        return layout, self._build(layout, ", ".join(f"no {name}" if name in usual else name for name in options))

    def _gain_needed(self, options: Collection[str]) -> float:
        """Exact pixels are the more accurate, so they win a tie."""
        return -MIN_GAIN if list(options) == [ROUND_PIXELS] and ROUND_PIXELS in self.layout.rules.options else MIN_GAIN

    def _times(self, engine: Built) -> dict[str, float]:
        """By unit. A kernel that names none counts for the next that does, or for the last."""
        kernels = engine.do(jobs.kernels, self._judge.task.feed)
        found = units_of(kernels, self.layout)
        times: dict[str, float] = defaultdict(float)
        owners = next(filter(None, reversed(found)), [])
        for kernel, units in zip(reversed(kernels), reversed(found), strict=True):
            owners = units or owners
            for unit in owners:
                times[unit] += (kernel.ms or 0) / len(owners)
        return times

    def promising(self, group: list[str], parts: Mapping[str, set[str]]) -> list[str]:
        with self._turned(group)[1] as challenger:
            old, new = self._times(self.current), self._times(challenger)
        gains = {option: sum(old[unit] - new[unit] for unit in parts[option]) for option in group}
        return [option for option in group if gains[option] > self._gain_needed([option]) * sum(old.values())]

    def challenge(self, options: Collection[str]) -> None:
        """Most challengers lose, and a glance shows it."""
        (layout, challenger), bench = self._turned(options), self._judge.bench
        try:
            for rounds, quantile in ((2, 0), (ROUNDS, 0.75)):
                if challenger.blueprint == self.current.blueprint:
                    return
                new, old = bench.time([challenger, self.current], self._judge.task.feed, rounds)
                if np.quantile(new / old, quantile) > 1 - self._gain_needed(options):
                    return
            self.layout, self.current, challenger = layout, challenger, self.current
        except BuildError:
            pass  # a choice that does not build is not taken
        finally:
            bench.unload(challenger.number)


def tune_options(judge: Judge, layout: Layout, space: Space, say: Callable[[str], None]) -> list[str]:
    """They are timed on the plan that is likely to be fastest."""
    say("Timing the ways to write layers without weights")
    plan = next(iter(uniform_plans(space).values()))
    parts = regions(layout, plan) if judge.bench.features.slow_builds else None
    groups = [[option] for option in _relevant(layout)] if parts is None else grouped(parts)
    tuner = _Tuner(judge, layout, plan)
    for group in groups:
        try:
            challenges = [tuner.promising(group, parts) if parts and len(group) > 1 else group]
        except BuildError:
            challenges = [[option] for option in group]
        for options in filter(None, challenges):
            tuner.challenge(options)
    judge.bench.unload(tuner.current.number)
    return sorted(tuner.layout.rules.options)
