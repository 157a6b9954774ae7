"""What every metric offers. It measures each image once, and any set of those records can then be scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpsearch.config.experiment import Experiment
from mpsearch.data.fitting import Window
from mpsearch.data.outputs import MaskOutput
from mpsearch.data.samples import Samples
from mpsearch.evaluate.budget import MAX_LOSS, Budget
from mpsearch.evaluate.dataset import Dataset
from mpsearch.evaluate.metrics.noise import Meter, relative_meter
from mpsearch.graph.editor import Editor
from mpsearch.graph.network import Network

Outputs = Mapping[str, np.ndarray]  # of one image
Records = Sequence[Any]
CURE = "Check input.color, input.divide_by, input.mean and input.std against how the model was trained"


@dataclass(frozen=True)
class Sample:
    """One image. A user's metric class gets this too."""

    index: int
    name: str
    path: Path | None = None
    label_path: Path | None = None
    window: Window | None = None  # the part of the picture that the model saw


@dataclass(frozen=True)
class Resamples:
    """Sets of images to score. The first is the images as they are."""

    block: np.ndarray  # of each image
    draws: np.ndarray  # as (sets, blocks): how often each block is in each set

    def sets(self, records: Records) -> Iterator[list[Any]]:
        for draw in self.draws:
            yield [records[number] for number in np.repeat(np.arange(len(records)), draw[self.block]).tolist()]

    def sums(self, records: Records) -> np.ndarray:
        totals = np.zeros((self.draws.shape[1], *np.shape(records[0])))
        np.add.at(totals, self.block, np.asarray(records))
        return np.tensordot(self.draws.astype(float), totals, 1)


class ClassScores(NamedTuple):
    overlap: np.ndarray  # as (sets, classes), and NaN where the truth lacks the class
    scored: np.ndarray  # which classes are in the mean
    found: np.ndarray  # as (sets, classes): whether the model finds it, beyond accident


@dataclass(frozen=True)
class Scores:
    """By output, with a value for each set of images."""

    outputs: Mapping[str, np.ndarray]  # those that the budget is for
    labelled: Sequence[str] = ()  # which of them are against labels
    label_free: Mapping[str, np.ndarray] = field(default_factory=dict)  # against FP32's masks
    classes: ClassScores | None = None
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # relative errors, with a budget of their own


class Change(NamedTuple):
    """A mask that differs from FP32's, for the report."""

    image: int
    output: MaskOutput
    reference: np.ndarray
    mask: np.ndarray


class InGraph(Protocol):
    """Measuring as part of a graph, so that no output leaves the device."""

    def add_to(self, editor: Editor) -> None: ...

    def feed(self, batch: Sequence[int]) -> dict[str, np.ndarray]: ...

    def records(self, outputs: Outputs) -> Records: ...


@dataclass(frozen=True)
class Metric(ABC):
    """It is sent to the worker, where `remember` and `measure` run. Only the abstract methods have to be written."""

    samples: Samples
    scored: tuple[str, ...]  # the outputs that it reads
    higher_is_better = True
    name = "loss"
    score_name = "score"  # of its own value, where there are labels
    resamples = 400

    @abstractmethod
    def measure(self, outputs: Outputs, sample: Sample) -> Any:
        """A small record of one image."""

    @abstractmethod
    def score(self, records: Records) -> float: ...

    def scores(self, records: Records, resamples: Resamples) -> Scores:
        """A metric whose records add up can do this faster."""
        return Scores({"all": np.array(list(map(self.score, resamples.sets(records))))})

    def remember(self, outputs: Outputs, sample: Sample) -> None:
        """Gets FP32's outputs before they are measured, and keeps them for `reference`."""
        for number, name in enumerate(self.scored):
            np.save(self.samples.path(sample.index, f"output{number}"), outputs[name])

    def reference(self, index: int) -> dict[str, np.ndarray]:
        return {name: self.samples.load(index, f"output{number}") for number, name in enumerate(self.scored)}

    @property
    def packing(self) -> str | None:
        """If its records can be kept on disk, what they depend on besides the model and the data."""
        return None

    def pack(self, index: int, record: Any, is_reference: bool) -> bytes:
        """For the reference, this includes what `remember` kept."""
        raise NotImplementedError

    def unpack(self, index: int, packed: bytes) -> Any:
        raise NotImplementedError

    def sample(self, index: int) -> Sample:
        return Sample(index, self.samples.names[index])

    def budget(self, experiment: Experiment) -> Budget:
        return Budget.of(experiment.max_loss, MAX_LOSS, experiment.max_latency_ms)

    def check(self, dataset: Dataset, indices: Sequence[int], fp32: Records) -> None:  # noqa: B027
        """Stops a run in which FP32's records say so little that every plan would pass."""

    def resized(self, dataset: Dataset) -> "Metric":
        """For the same images at another size."""
        return replace(self, samples=dataset.samples)

    def noise_meters(self, network: Network) -> dict[str, Meter]:
        """How the search reads the noise of a rounding, by the tensor that it is read from."""
        return dict.fromkeys(self.scored, relative_meter)

    def in_graph(self) -> InGraph | None:
        return None

    @property
    def masks(self) -> tuple[MaskOutput, ...]:
        """The outputs that it reads as masks."""
        return ()

    def true_places(self) -> dict[str, np.ndarray]:
        """Where the labelled classes lie in each image, by output, which helps to tell images apart."""
        return {}

    def class_rows(self, fp32: Records, records: Records, resamples: Resamples) -> list[dict[str, Any]]:
        return []

    def most_changed(self, records: Records, run: Callable[[int], Outputs]) -> list[Change]:
        return []
