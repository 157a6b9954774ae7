"""Scores INT8 plans without building them, on one engine with a switch at every rounding."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpsearch.config.plan import Plan
from mpsearch.errors import BuildError
from mpsearch.evaluate import jobs
from mpsearch.evaluate.budget import Loss
from mpsearch.evaluate.evaluator import Evaluator
from mpsearch.evaluate.metrics.interface import InGraph
from mpsearch.evaluate.worker import EngineHandle
from mpsearch.graph.editor import export
from mpsearch.graph.inputs import image_pixels
from mpsearch.quantize.context import QuantizationContext, QuantizationPoint
from mpsearch.quantize.simulate import gate_vector, gated

logger = logging.getLogger(__name__)
PROBE_IMAGES = 32
MAX_RESIDENT_PIXELS = 2**25


class GatedScorer:
    def __init__(
        self, evaluator: Evaluator, context: QuantizationContext, in_graph: InGraph, indices: Sequence[int]
    ) -> None:
        """Nothing is built until the first score."""
        self._indices = list(indices[: max(8, MAX_RESIDENT_PIXELS // image_pixels(context.network.inputs))])
        self._worker, self._metric, self._loss = evaluator.worker, evaluator.task.metric, evaluator.loss
        self._context, self._in_graph, self._points = context, in_graph, context.int8_points()
        self._engine: EngineHandle | None = None
        self._failure: BuildError | None = None
        self._proven = False

    def _score(self, gates: list[np.ndarray], images: int) -> list[Loss]:
        if self._failure:
            raise self._failure
        if self._engine is None:
            self._in_graph.add_to(editor := gated(self._context, self._points))
            spec = self._worker.backend.as_it_is(export(editor.tidy()), self._context.network.inputs)
            self._engine = self._worker.build(replace(spec, profiled=False), "the gated graph")
        indices, metric = self._indices[:images], self._metric
        rows = np.array(gates if self._proven else [*gates, gate_vector(self._points, ())])
        try:
            found = self._engine.do(
                jobs.measure_gated, self._in_graph, metric.samples, self._indices, rows, len(indices)
            )
            losses = [self._loss(indices, records) for records in found]
            if not self._proven and (floor := losses.pop().label_free or 0) > 0.01:
                raise BuildError(f"the gated graph differs from FP32 by {floor:.3f} with every switch off")
        except BuildError as error:
            logger.warning("Going on without the gated graph: %s", error)
            self._failure = error
            raise
        self._proven = True
        return losses

    def loss(self, plan: Plan) -> Loss:
        return self._score([gate_vector(self._points, self._context.place(plan).points)], len(self._indices))[0]

    def probe(self, groups: Sequence[Sequence[QuantizationPoint]]) -> list[float]:
        """The label-free loss grows as the square root of the noise."""
        sources = [set(self._context.noise_sources(point)) for point in self._points]
        gates = [np.array([not own.isdisjoint(group) for own in sources]) for group in groups]
        return [(loss.label_free or 0) ** 2 for loss in self._score(gates, PROBE_IMAGES)]
