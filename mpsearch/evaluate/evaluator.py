"""Builds candidates in a worker and measures them against FP32."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from mpsearch import __version__
from mpsearch.backends.interface import BuildSpec
from mpsearch.config.plan import Plan, Precision, describe
from mpsearch.errors import BuildError, InputError
from mpsearch.evaluate import jobs
from mpsearch.evaluate.attribution import Profile, attribute
from mpsearch.evaluate.bootstrap import loss_of, scores_of
from mpsearch.evaluate.budget import Budget, Loss
from mpsearch.evaluate.metrics.interface import Scores
from mpsearch.evaluate.records import kept_records
from mpsearch.evaluate.task import Task
from mpsearch.evaluate.worker import DeviceWorker, EngineHandle, Latency
from mpsearch.files import digest
from mpsearch.graph.prepare import relative_error
from mpsearch.quantize.context import QuantizationContext

logger = logging.getLogger(__name__)
SAME = 1e-4  # the relative error within which a target's FP32 can stand for true FP32
NOT_A_NUMBER = "its score is not a number; run.log has any error of the metric's"
TRIAL_ROUNDS, MOST_ROUNDS = 5, 20
STEADY = 0.015  # the relative standard error of a median at which more rounds are not worth their time
CHECKPOINTS = (12, 36, 80)  # after this many images, a plan whose fate is clear stops
FOR_A_PASS = 36  # fewer images can miss what a plan is bad at


@dataclass(frozen=True)
class Measurement:
    latency: Latency
    loss: Loss
    profile: Profile
    stopped_early: bool = False


class Evaluator:
    def __init__(self, worker: DeviceWorker, task: Task) -> None:
        self.worker, self.task = worker, task
        self.baseline = self.build(*self.plain("fp32"), "plain FP32")  # every timing takes turns with it
        self.truth = self.baseline  # where the reference comes from
        self._reference: dict[int, Any] = {}
        self._scores: dict[tuple[int, ...], Scores] = {}  # FP32's, by set of images

    @cached_property
    def ends(self) -> dict[str, "Evaluator"]:
        """For the ends of a shape range, with the same engines."""
        evaluators = {name: copy.copy(self) for name in self.task.ends}
        for name, evaluator in evaluators.items():
            evaluator.task, evaluator._reference, evaluator._scores = self.task.ends[name], {}, {}
        return evaluators

    def loss(self, indices: Sequence[int], records: Sequence[Any]) -> Loss:
        metric, key = self.task.metric, tuple(indices)
        if key not in self._scores:
            self._scores[key] = scores_of(metric, indices, self.reference(indices))
        return loss_of(metric, indices, self._scores[key], scores_of(metric, indices, records))

    def plain(self, precision: Precision) -> tuple[QuantizationContext, Plan]:
        return self.worker.backend.plain(self.task.prepared, precision)

    def build(self, context: QuantizationContext, plan: Plan, label: str) -> EngineHandle:
        return self.worker.build(partial(self.worker.backend.lower, context, plan), label)

    def check_fp32(self, indices: Sequence[int]) -> None:
        """Stops unless the target runs the FP32 model, and FP32's answers on these images mean something. Where the
        target's differ from ONNX Runtime's, by TF32 or a wrong kernel, ONNX Runtime's are the reference."""
        try:
            found = self.baseline.do(jobs.run, self.task.feed)
        except BuildError as error:
            raise InputError(f"{self.worker.info.library} cannot run the FP32 model: {error}") from None
        task = self.task
        if not all(relative_error(found[name], expected) <= SAME for name, expected in task.dataset.fp32.items()):
            logger.info("FP32 on %s differs from true FP32, which is the reference", self.worker.info)
            self.truth = self.worker.build(
                lambda: BuildSpec(task.prepared.serialize(), {}, profiled=False, on_cpu=True)
            )
        task.metric.check(task.dataset, indices, self.reference(indices))

    def reference(self, indices: Sequence[int]) -> list[Any]:
        """FP32's records. It runs once on each image, and its answers are kept for scoring others."""
        if new := [index for index in indices if index not in self._reference]:
            self._reference.update(zip(new, self._measure(self.truth, new, is_reference=True), strict=True))
        return [self._reference[index] for index in indices]

    def records(self, engine: EngineHandle, indices: Sequence[int]) -> list[Any]:
        reference = self.reference(indices)
        return reference if engine is self.truth else self._measure(engine, indices, is_reference=False)

    def _measure(self, engine: EngineHandle, indices: Sequence[int], *, is_reference: bool) -> list[Any]:
        def measure(images: Sequence[int]) -> list[Any]:
            return engine.do(jobs.measure, metric, list(images), is_reference, patience=1 + len(images) / 200)

        task, metric = self.task, self.task.metric
        parts = [metric.packing, self._fingerprint(self.truth), self._fingerprint(engine)]
        if not all(parts):
            return measure(indices)
        shapes = [entry.shape.opt for entry in task.samples.inputs]
        key = digest(parts, is_reference, __version__, task.data_digest, task.dataset.identity, shapes)
        return kept_records(key, metric, indices, measure, is_reference)

    def _fingerprint(self, engine: EngineHandle) -> str | None:
        """Engines with the same one give the same answers. On a GPU, two builds may choose different kernels."""
        on_cpu = not self.worker.provider.on_gpu or (engine is self.truth and engine is not self.baseline)
        return engine.do(jobs.fingerprint) if on_cpu else None

    def sibling(self, worker: DeviceWorker) -> "Evaluator":
        """For another device, with the reference that this one has made."""
        other = Evaluator(worker, self.task)
        for own, theirs in zip((self, *self.ends.values()), (other, *other.ends.values()), strict=True):
            theirs._reference = own._reference
        return other

    def baseline_ms(self) -> float:
        return float(np.median(self.worker.time([self.baseline], self.task.feed, TRIAL_ROUNDS)))

    def over_baseline(self, engine: EngineHandle, most_rounds: int) -> np.ndarray:
        """Its time over FP32's in each round. There are more rounds while they disagree, as on a busy machine."""
        ratios = np.empty(0)
        while len(ratios) < most_rounds:
            own, baseline = self.worker.time([engine, self.baseline], self.task.feed, TRIAL_ROUNDS)
            ratios = np.append(ratios, own / baseline)
            low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
            if (high - low) / np.sqrt(len(ratios)) <= STEADY * middle:
                break
        return ratios

    def measure(
        self,
        context: QuantizationContext,
        plan: Plan,
        indices: Sequence[int],
        baseline_ms: float,
        budget: Budget,
        finish: bool,
    ) -> Measurement:
        """Latency is the ratio to FP32, round by round, times `baseline_ms`: the machine's drift cancels, and
        trials compare across hours and workers. With `finish`, a clear verdict ends the scoring only at the last
        checkpoint, and the timing may take longer: every layer's predicted cost hangs on it."""
        with self.build(context, plan, f"a trial of {describe(plan.counts())}") as engine:
            kernels = engine.do(jobs.kernels, self.task.feed)
            evaluators = [self, *(self.ends[name] for name in self.task.resized_ends)]
            parts: list[list[Any]] = [[] for _ in evaluators]
            done = 0
            for end in [*(count for count in CHECKPOINTS if 2 * count <= len(indices)), len(indices)]:
                losses = []
                for evaluator, records in zip(evaluators, parts, strict=True):
                    records += evaluator.records(engine, indices[done:end])
                    losses.append(evaluator.loss(indices[:end], records))
                loss, done = max(losses, key=budget.used), end
                if not all(each.is_finite for each in losses):
                    if end < len(indices):  # a score may need more images than these
                        continue
                    raise BuildError(NOT_A_NUMBER)
                may_stop = not finish or end == CHECKPOINTS[-1]
                hopeless = may_stop and budget.hopeless(loss)
                if hopeless or budget.negligible(loss) or (may_stop and end >= FOR_A_PASS and budget.ample(loss)):
                    break
            latency = Latency.of(self.over_baseline(engine, MOST_ROUNDS if finish else TRIAL_ROUNDS) * baseline_ms)
        return Measurement(latency, loss, attribute(kernels, context, latency.ms), hopeless and done < len(indices))
