"""What guides the search once the uniform plans are measured: each layer's sensitivity, and on a GPU a way to score
plans without building them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from mpsearch.errors import BuildError
from mpsearch.evaluate.evaluator import Evaluator
from mpsearch.evaluate.gated import GatedScorer
from mpsearch.files import device_lock
from mpsearch.quantize.context import QuantizationContext, QuantizationPoint
from mpsearch.search.noise import probe_on_cpu
from mpsearch.search.predict import CostGraph
from mpsearch.search.sensitivity import measure_sensitivity
from mpsearch.search.space import Space
from mpsearch.search.study import Study


class SensitivityAnalyzer:
    def __init__(
        self,
        study: Study,
        evaluator: Evaluator,
        context: QuantizationContext,
        space: Space,
        images: Sequence[int],
        say: Callable[[str], None],
    ) -> None:
        self.context, self.space, self.images = context, space, images
        self._study, self._metric, self._say = study, evaluator.task.metric, say
        self._lock = threading.Lock()
        self.measured: CostGraph | None = None
        self.slow_builds = evaluator.worker.backend.slow_builds
        # A slow build of the gated graph costs more than all that it saves, and so does running it on the CPU.
        in_graph = self._metric.in_graph() if evaluator.worker.provider.on_gpu and not self.slow_builds else None
        self.gated = GatedScorer(evaluator, context, in_graph, images) if in_graph else None

    def cost_graph(self) -> CostGraph:
        """Measured on first use, by one worker."""
        with self._lock:
            if self.measured is None:
                measure = partial(measure_sensitivity, self.context, self._probe)
                rows = self._study.once_json("sensitivity", lambda: list(measure().items()))
                sensitivity = {QuantizationPoint(*point): noise for point, noise in rows}
                self.measured = CostGraph(self.context, self.space, sensitivity)
            return self.measured

    def _probe(self, groups: Sequence[Sequence[QuantizationPoint]]) -> Sequence[float]:
        self._say("Measuring each layer's sensitivity")
        if self.gated:
            with suppress(BuildError):
                return self.gated.probe(groups)
        with device_lock("cpu"):
            return probe_on_cpu(self.context, self._metric, self.images, groups)
