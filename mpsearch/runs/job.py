"""What a search and a build share: a claimed folder with its log, a worker, and the steps that both take."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mpsearch.config.experiment import Experiment
from mpsearch.data.split import Split
from mpsearch.evaluate.choose import open_worker
from mpsearch.evaluate.evaluator import Evaluator
from mpsearch.evaluate.task import Task
from mpsearch.evaluate.worker import DeviceWorker
from mpsearch.files import LOG
from mpsearch.graph.network import Network
from mpsearch.progress import Progress
from mpsearch.quantize.calibrate import cached_table
from mpsearch.quantize.capabilities import Capabilities
from mpsearch.quantize.context import QuantizationContext
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import CalibrationTable
from mpsearch.runs.folder import RunFolder, claim
from mpsearch.runs.log import logging_to


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    folder: RunFolder
    worker: DeviceWorker
    why_target: str
    started: float  # on time.monotonic's clock
    stack: ExitStack  # closes when the job ends

    def say(self, text: str) -> None:
        self.folder.progress.say(text)

    def evaluator(self, task: Task, indices: Sequence[int]) -> Evaluator:
        self.say("Running the FP32 reference")
        evaluator = Evaluator(self.worker, task)
        evaluator.check_fp32(indices)
        return evaluator

    def table(self, task: Task, split: Split, network: Network, **changes: bool) -> bytes:
        """`changes` replace the experiment's calibration settings."""
        settings = self.experiment.calibration.model_copy(update=changes)
        paired = self.worker.backend.scheme.bounded_pairs
        return cached_table(network, *task.calibration_set(split), settings, task.known, paired=paired)

    def context(
        self, network: Network, table: CalibrationTable, capabilities: Capabilities, named: Collection[str]
    ) -> QuantizationContext:
        """Those of the `named` nodes that have no weights are held at FP32."""
        scales = Scales(network, table, self.experiment.calibration, self.worker.backend.scheme)
        return QuantizationContext(scales, capabilities, set(named) - network.layers.keys())


@contextmanager
def open_job(
    experiment: Experiment, output: Path, file: Path | None, progress: Progress, gpu: str | None = None
) -> Iterator[Job]:
    """`file` is the experiment or the plan, which is an input too."""
    started, inputs = time.monotonic(), [*experiment.files, *filter(None, [file])]
    with claim(output, inputs, progress) as folder, logging_to(output / LOG), ExitStack() as stack:
        worker, why_target = open_worker(experiment.target, gpu, progress)
        stack.enter_context(closing(worker))
        progress.say(f"Target: {worker.info}, {why_target}")
        yield Job(experiment, folder, worker, why_target, started, stack)
