"""Chooses how layers are written, by timing the model with each choice turned over.

Where builds are slow, choices that change different parts of the graph are turned over in one build, and each is
judged by the kernels of its own part.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from mpsearch.backends.backend import Backend
from mpsearch.config.plan import Plan, describe
from mpsearch.errors import BuildError
from mpsearch.evaluate import jobs
from mpsearch.evaluate.attribution import unit_named, units_of
from mpsearch.evaluate.budget import MARGIN, Budget
from mpsearch.evaluate.evaluator import CHECKPOINTS, Evaluator
from mpsearch.evaluate.worker import EngineHandle
from mpsearch.quantize.capabilities import ROUND_PIXELS
from mpsearch.quantize.context import QuantizationContext
from mpsearch.search.space import Space, uniform_plans

logger = logging.getLogger(__name__)
ROUNDS = 5
OPTION_GAIN = 0.01  # less than this is noise, and the default stays
CLEARLY_SLOWER = 1.1  # more than the options for 8-bit layers are expected to make up
CLEARLY_QUIETER = 1.25  # a ratio of losses that a few images can show


def _as_written(backend: Backend, context: QuantizationContext, plan: Plan) -> dict[str, list[object]]:
    """For each unit, the operators that it became, their attributes and the operators that feed them."""
    nodes = backend.write(context, plan).graph.node
    makers = {output: node.op_type for node in nodes for output in node.output}
    written: dict[str, list[object]] = defaultdict(list)
    for node in nodes:
        if unit := unit_named(node.name, context):
            written[unit].append((node.op_type, list(node.attribute), [makers.get(name) for name in node.input]))
    return written


def regions(
    backend: Backend, context: QuantizationContext, plan: Plan, options: Collection[str]
) -> dict[str, set[str]]:
    """For each of the options that changes this plan's graph, the units whose time it may change."""
    usual, found = _as_written(backend, context, plan), {}
    for option in options:
        other = _as_written(backend, context.with_options(context.capabilities.options ^ {option}), plan)
        if changed := {unit for unit in context.units if usual.get(unit) != other.get(unit)}:
            found[option] = changed.union(*(context.fed_by[unit] + context.feeds[unit] for unit in changed))
    return found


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
    def __init__(self, evaluator: Evaluator, context: QuantizationContext, plan: Plan) -> None:
        self._evaluator, self.context, self.plan = evaluator, context, plan
        self.current = self._build(context, f"{describe(plan.counts())} with the usual options")

    def _build(self, context: QuantizationContext, label: str) -> EngineHandle:
        worker = self._evaluator.worker
        return worker.build(replace(worker.backend.lower(context, self.plan), profiled=False), label)

    def _turned(self, options: Collection[str]) -> tuple[QuantizationContext, EngineHandle]:
        usual = self.context.capabilities.options
        context = self.context.with_options(usual ^ set(options))
        return context, self._build(context, ", ".join(f"no {name}" if name in usual else name for name in options))

    def _gain_needed(self, options: Collection[str]) -> float:
        """Exact pixels are the more accurate, so they win a tie."""
        exact = list(options) == [ROUND_PIXELS] and ROUND_PIXELS in self.context.capabilities.options
        return -OPTION_GAIN if exact else OPTION_GAIN

    def _times(self, engine: EngineHandle) -> dict[str, float]:
        """By unit. A kernel that names none counts for the next that does, or for the last."""
        kernels = engine.do(jobs.kernels, self._evaluator.task.feed)
        found = units_of(kernels, self.context)
        times: dict[str, float] = defaultdict(float)
        owners = next(filter(None, reversed(found)), [])
        for kernel, units in zip(reversed(kernels), reversed(found), strict=True):
            owners = units or owners
            for unit in owners:
                times[unit] += (kernel.ms or 0) / len(owners)
        return times

    def loses_to(self, other: "_Tuner") -> bool:
        """So does a plan that cannot be built."""
        with suppress(BuildError):
            own, theirs = self._evaluator.worker.time([self.current, other.current], self._evaluator.task.feed, 2)
            return bool(np.min(own / theirs) > CLEARLY_SLOWER)
        return True

    def tune(self, options: Collection[str]) -> None:
        backend = self._evaluator.worker.backend
        parts = regions(backend, self.context, self.plan, options) if backend.slow_builds else {}
        for group in grouped(parts) if backend.slow_builds else [[option] for option in options]:
            try:
                challenges = [self.promising(group, parts) if len(group) > 1 else group]
            except BuildError:
                challenges = [[option] for option in group]
            for challenge in filter(None, challenges):
                self.challenge(challenge)

    def close(self) -> None:
        self._evaluator.worker.unload(self.current.number)

    def promising(self, group: list[str], parts: Mapping[str, set[str]]) -> list[str]:
        with self._turned(group)[1] as challenger:
            old, new = self._times(self.current), self._times(challenger)
        gains = {option: sum(old[unit] - new[unit] for unit in parts[option]) for option in group}
        return [option for option in group if gains[option] > self._gain_needed([option]) * sum(old.values())]

    def challenge(self, options: Collection[str]) -> None:
        """Most challengers lose, and a glance shows it."""
        (context, challenger), worker = self._turned(options), self._evaluator.worker
        try:
            for rounds, quantile in ((2, 0), (ROUNDS, 0.75)):
                if challenger.spec == self.current.spec:
                    return
                new, old = worker.time([challenger, self.current], self._evaluator.task.feed, rounds)
                if np.quantile(new / old, quantile) > 1 - self._gain_needed(options):
                    return
            self.context, self.current, challenger = context, challenger, self.current
        except BuildError as error:
            logger.info("Not taking %s, which does not build: %s", challenger.label, error)
        finally:
            worker.unload(challenger.number)

    def spare_noise(self, option: str, budget: Budget, images: Sequence[int]) -> None:
        """Turns the option over if more of the gain over FP32 then fits the budget. A plan that takes n times the
        budget is expected to keep 1/n of its gain. A CPU can spare the time for only a few images."""
        evaluator, margin, clearly = self._evaluator, MARGIN, 1.0
        if not evaluator.worker.provider.on_gpu:
            images, margin, clearly = images[: CHECKPOINTS[0]], 0, CLEARLY_QUIETER

        def kept(engine: EngineHandle) -> float:
            return 1 / max(1, budget.used(evaluator.loss(images, evaluator.records(engine, images)), margin))

        if clearly * (before := kept(self.current)) >= 1:
            return
        context, challenger = self._turned([option])
        try:
            if (after := kept(challenger)) > clearly * before:
                engines = [evaluator.baseline, self.current, challenger]
                fp32, old, new = np.median(evaluator.worker.time(engines, evaluator.task.feed, ROUNDS), axis=1)
                if (fp32 - new) * after > (fp32 - old) * before:
                    self.context, self.current, challenger = context, challenger, self.current
        finally:
            evaluator.worker.unload(challenger.number)


def tune_options(
    evaluator: Evaluator,
    context: QuantizationContext,
    space: Space,
    budget: Budget,
    images: Sequence[int],
    say: Callable[[str], None],
) -> list[str]:
    """They are timed on the plan that is likely to be fastest. Those for FP16 layers alone are timed on FP16."""
    say("Timing the ways to write the layers")
    plans, backend = uniform_plans(space), evaluator.worker.backend
    plan, floats = next(iter(plans.values())), plans.get("fp16")
    tuner = _Tuner(evaluator, context, plan)
    if backend.slow_builds and floats and plan.has_eight_bits:
        other = _Tuner(evaluator, context, floats)
        if tuner.loses_to(other):
            tuner, other = other, tuner
        other.close()
    options = backend.options_for(context.network)
    later = [option for option in options if option in backend.only_in_fp16 and tuner.plan != floats]
    with closing(tuner):
        tuner.tune([option for option in options if option not in (*later, *backend.quiet)])
        noise = {*backend.quiet, *tuner.context.capabilities.options.intersection(backend.noisy)}
        for option in options if budget.latency_ms is None and tuner.plan.has_eight_bits else ():
            if option in noise:
                with suppress(BuildError):  # the plan's own trial reports it
                    tuner.spare_noise(option, budget, images)
    if floats and later:
        with closing(tuner := _Tuner(evaluator, tuner.context, floats)):
            tuner.tune(later)
    return sorted(tuner.context.capabilities.options)
