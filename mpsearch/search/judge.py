"""Builds candidates on a bench and measures them against FP32."""

import copy
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from mpsearch.data.score import Loss
from mpsearch.errors import BuildError, InputError
from mpsearch.model.prepare import relative_error
from mpsearch.plan import Plan, Precision, describe
from mpsearch.quantize.placement import Layout
from mpsearch.search.budget import Budget
from mpsearch.search.trial import Measurement
from mpsearch.targets import jobs
from mpsearch.targets.attribution import attribute
from mpsearch.targets.base import Blueprint
from mpsearch.targets.bench import Bench, Built, Latency
from mpsearch.targets.blueprint import make_blueprint, plain
from mpsearch.task import Task

SAME = 1e-4  # the relative error within which a target's FP32 can stand for true FP32
TRIAL_ROUNDS = 5
CHECKPOINTS = (12, 36)  # after this many images, a plan whose fate is clear stops


class Judge:
    def __init__(self, bench: Bench, task: Task) -> None:
        self.bench, self.task = bench, task
        self.anchor = self.build(*self.plain("fp32"), "plain FP32")  # every timing takes turns with it
        self.truth = self.anchor  # where the reference comes from
        self._reference: dict[int, np.ndarray] = {}

    @cached_property
    def ends(self) -> dict[str, "Judge"]:
        """For the ends of a shape range, with the same engines."""
        judges = {name: copy.copy(self) for name in self.task.ends}
        for name, judge in judges.items():
            judge.task, judge._reference = self.task.ends[name], {}
        return judges

    def loss(self, engine: Built, indices: Sequence[int]) -> Loss:
        reference = self.reference(indices)
        return self.task.metric.loss(indices, reference if engine is self.truth else self.tallies(engine, indices))

    def plain(self, precision: Precision) -> tuple[Layout, Plan]:
        return plain(self.task.plain, precision, self.bench.features.dialect)

    def build(self, layout: Layout, plan: Plan, label: str) -> Built:
        return self.bench.build(partial(make_blueprint, layout, plan), label)

    def check_fp32(self, indices: Sequence[int]) -> None:
        """Stops unless the target runs the FP32 model, and FP32's answers on these images mean something. Where the
        target's differ from ONNX Runtime's, by TF32 or a wrong kernel, ONNX Runtime's are the reference."""
        try:
            found = self.anchor.do(jobs.run, self.task.feed)
        except BuildError as error:
            raise InputError(f"{self.bench.info.library} cannot run the FP32 model: {error}") from None
        if not all(relative_error(found[name], expected) <= SAME for name, expected in self.task.fp32.items()):
            self.truth = self.bench.build(
                lambda: Blueprint(self.task.plain.serialize(), {}, profiled=False, on_cpu=True)
            )
        self.task.check_reference(indices, self.reference(indices))

    def reference(self, indices: Sequence[int]) -> np.ndarray:
        """FP32's tallies. It runs once on each image, and its answers are kept for scoring others."""
        if new := [index for index in indices if index not in self._reference]:
            self._reference.update(zip(new, self.tallies(self.truth, new, is_reference=True), strict=True))
        return np.array([self._reference[index] for index in indices])

    def tallies(self, engine: Built, indices: Sequence[int], *, is_reference: bool = False) -> np.ndarray:
        return engine.do(jobs.score, self.task.metric, list(indices), is_reference, patience=1 + len(indices) / 200)

    def anchor_ms(self) -> float:
        return float(np.median(self.bench.time([self.anchor], self.task.feed, TRIAL_ROUNDS)))

    def measure(
        self, layout: Layout, plan: Plan, indices: Sequence[int], anchor_ms: float, budget: Budget, finish: bool
    ) -> Measurement:
        """Latency is the ratio to the anchor, round by round, times `anchor_ms`: the machine's drift cancels, and
        trials compare across hours and workers. With `finish`, even a hopeless plan is scored on all images."""
        with self.build(layout, plan, f"a trial of {describe(plan.counts())}") as engine:
            kernels = engine.do(jobs.kernels, self.task.feed)
            judges = [self, *(self.ends[name] for name in self.task.resized_ends)]
            parts: list[list[np.ndarray]] = [[] for _ in judges]
            done = 0
            for end in [*(count for count in CHECKPOINTS if 2 * count <= len(indices)), len(indices)]:
                losses = []
                for judge, tallies in zip(judges, parts, strict=True):
                    tallies.append(judge.tallies(engine, indices[done:end]))
                    losses.append(judge.task.metric.loss(indices[:end], np.concatenate(tallies)))
                loss, done = max(losses, key=budget.used), end
                if not np.isfinite([each.value for each in losses]).all():
                    raise BuildError("its loss is not a number")
                if (hopeless := not finish and budget.hopeless(loss)) or budget.negligible(loss):
                    break
            own, anchor = self.bench.time([engine, self.anchor], self.task.feed, TRIAL_ROUNDS)
        latency = Latency.of(own / anchor * anchor_ms)
        return Measurement(
            latency, loss, attribute(kernels, layout, latency.ms), stopped_early=hopeless and done < len(indices)
        )
