"""Scores INT8 plans without building them, on one engine with a switch at every rounding.

Where builds are slow, that engine's would cost more than all that it saves, so it runs on the CPU.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpsearch.data.metrics import MeanIoU
from mpsearch.data.score import Loss
from mpsearch.errors import BuildError
from mpsearch.model.inputs import image_pixels
from mpsearch.plan import Plan
from mpsearch.quantize.placement import Layout, Site
from mpsearch.quantize.simulate import gate_vector, gated
from mpsearch.search.sensitivity import eight_bit_sites
from mpsearch.targets import jobs
from mpsearch.targets.bench import Bench, Built
from mpsearch.targets.blueprint import blueprint_of

PROBE_IMAGES = 32
MAX_RESIDENT_PIXELS = 2**25


class GatedScorer:
    def __init__(self, bench: Bench, layout: Layout, metric: MeanIoU, indices: Sequence[int], fp32: np.ndarray) -> None:
        """`fp32` holds FP32's tally for each of `indices`. Nothing is built until the first score."""
        self._indices = list(indices[: max(8, MAX_RESIDENT_PIXELS // image_pixels(layout.network.inputs))])
        self._bench, self._layout, self._metric, self._fp32 = bench, layout, metric, fp32[: len(self._indices)]
        self._sites = eight_bit_sites(layout)
        self._engine: Built | None = None
        self._failure: BuildError | None = None
        self._proven, self.on_cpu = False, bench.features.slow_builds

    def _score(self, gates: list[np.ndarray], images: int) -> list[Loss]:
        if self._failure:
            raise self._failure
        if self._engine is None:
            blueprint = blueprint_of(gated(self._layout, self._sites, self._metric), self._layout.network.inputs)
            self._engine = self._bench.build(replace(blueprint, profiled=False, on_cpu=self.on_cpu), "the gated graph")
        indices = self._indices[:images]
        try:
            rows = np.array([*gates, *[gate_vector(self._sites, ())] * (not self._proven)])
            tallies = self._engine.do(jobs.score_gated, self._metric, self._indices, rows, self._fp32[:images])
            losses = [self._metric.loss(indices, tally) for tally in tallies]
            if not self._proven and (floor := losses.pop().label_free or 0) > 0.01:
                raise BuildError(f"the gated graph differs from FP32 by {floor:.3f} with every switch off")
        except BuildError as error:
            self._failure = error
            raise
        self._proven = True
        return losses

    def loss(self, plan: Plan) -> Loss:
        return self._score([gate_vector(self._sites, self._layout.place(plan).sites)], len(self._indices))[0]

    def probe(self, groups: Sequence[Sequence[Site]]) -> list[float]:
        """The label-free loss grows as the square root of the noise."""
        sources = [set(self._layout.noise_sources(site)) for site in self._sites]
        gates = [np.array([not own.isdisjoint(group) for own in sources]) for group in groups]
        return [(loss.label_free or 0) ** 2 for loss in self._score(gates, PROBE_IMAGES)]
