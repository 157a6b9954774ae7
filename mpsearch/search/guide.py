"""What guides the search once the uniform plans are measured: each layer's sensitivity, and on a GPU a way to score
plans without building them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from mpsearch.data.metrics import MeanIoU
from mpsearch.errors import BuildError
from mpsearch.files import device_lock
from mpsearch.quantize.placement import Layout, Site
from mpsearch.search.gated import GatedScorer
from mpsearch.search.judge import Judge
from mpsearch.search.predict import Structure
from mpsearch.search.probe_cpu import probe_on_cpu
from mpsearch.search.sensitivity import measure_sensitivity
from mpsearch.search.space import Space
from mpsearch.search.study import Study


class Guide:
    def __init__(
        self,
        study: Study,
        judge: Judge,
        layout: Layout,
        space: Space,
        images: Sequence[int],
        reference: np.ndarray,
        say: Callable[[str], None],
    ) -> None:
        self.layout, self.space, self.images = layout, space, images
        self._study, self._metric, self._say = study, judge.task.metric, say
        self._lock = threading.Lock()
        self.measured: Structure | None = None
        self.gated = None
        bench, self.slow_builds = judge.bench, judge.bench.features.slow_builds
        if isinstance(self._metric, MeanIoU) and bench.info.target == "tensorrt":
            self.gated = GatedScorer(bench, layout, self._metric, images, reference)

    def structure(self) -> Structure:
        """Measured on first use, by one worker."""
        with self._lock:
            if self.measured is None:
                rows = self._study.once_json(
                    "sensitivity", lambda: list(measure_sensitivity(self.layout, self._probe).items())
                )
                self.measured = Structure(self.layout, self.space, {Site(*site): noise for site, noise in rows})
            return self.measured

    def _probe(self, groups: Sequence[Sequence[Site]]) -> Sequence[float]:
        self._say("Measuring each layer's sensitivity")
        if self.gated and not self.gated.on_cpu:
            with suppress(BuildError):
                return self.gated.probe(groups)
        with device_lock("cpu"):
            return probe_on_cpu(self.layout, self._metric, self.images, groups)
