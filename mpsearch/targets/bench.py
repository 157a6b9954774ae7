"""One runtime on one device, in a process of its own."""

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mpsearch.errors import BuildError
from mpsearch.experiment import Target
from mpsearch.files import device_lock
from mpsearch.model.network import Feed
from mpsearch.progress import QUIET, Progress
from mpsearch.targets import jobs
from mpsearch.targets.base import Blueprint
from mpsearch.targets.process import CrashError, Process

R = TypeVar("R")
Recipe = Blueprint | bytes | Callable[[], Blueprint]  # a function spares holding one more copy of the weights


@dataclass(frozen=True)
class Latency:
    """The median of the rounds, and the range of their middle 80%."""

    ms: float
    low: float
    high: float

    @classmethod
    def of(cls, rounds: np.ndarray) -> "Latency":
        return cls(*np.quantile(rounds, [0.5, 0.1, 0.9]).tolist())


class Bench:
    def __init__(
        self,
        library: str,
        settings: Target,
        *,
        device: str | None = None,
        gpu: str | None = None,
        progress: Progress = QUIET,
    ) -> None:
        """`device` is an entry of CUDA_VISIBLE_DEVICES. `gpu` names one to build for, which need not be here."""
        self.library, self.settings, self._device, self._gpu = library, settings, device, gpu
        number = (device or os.environ.get("CUDA_VISIBLE_DEVICES", "0")).split(",")[0]
        self._lock = device_lock("cpu" if library == "onnxruntime" or gpu else f"gpu{number}")
        self._numbers, self.progress = itertools.count(), progress
        self._start()

    def _start(self) -> None:
        environment = {} if self._device is None else {"CUDA_VISIBLE_DEVICES": self._device}
        self._process = Process(environment)
        self._present: set[int] = set()
        try:
            self.info, self.features = self._process.call(
                jobs.start, self.library, self.settings, self._gpu, timeout=300
            )
        except BaseException:
            self._process.close()
            raise

    def call(self, function: Callable[..., R], engines: Sequence["Built"], *arguments: Any, patience: float = 1) -> R:
        """Calls the function in the process. If that dies, as when it is killed, a new one has a second try."""
        try:
            return self._call(function, engines, *arguments, patience=patience)
        except CrashError as error:
            self.progress.say(f"Trying again, since {error}")
            return self._call(function, engines, *arguments, patience=patience)

    def _call(self, function: Callable[..., R], engines: Sequence["Built"], *arguments: Any, patience: float) -> R:
        """First builds any of the engines that the process lacks."""
        if not self._process.alive:
            self._start()
        with self._lock:
            try:
                for engine in engines:
                    if engine.number not in self._present:
                        blueprint = engine.blueprint() if callable(engine.blueprint) else engine.blueprint
                        with self.progress.building(engine.label):
                            timeout = self.settings.build_timeout
                            self._process.call(jobs.build, engine.number, blueprint, timeout=timeout)
                        self._present.add(engine.number)
                return self._process.call(function, *arguments, timeout=self.settings.build_timeout * patience)
            except BuildError as error:
                if "cuda" in str(error).lower():  # a CUDA fault spoils the context for all later work
                    self._process.close()
                    raise CrashError(str(error)) from None
                raise

    def build(self, blueprint: Recipe, label: str = "the model") -> "Built":
        """The build itself waits for the first use."""
        return Built(self, next(self._numbers), blueprint, label)

    def unload(self, number: int) -> None:
        if number in self._present and self._process.alive:
            self._present.remove(number)
            with self._lock, suppress(BuildError):
                self._process.call(jobs.close, number, timeout=60)

    def time(self, engines: Sequence["Built"], feed: Feed, rounds: int) -> np.ndarray:
        return self.call(jobs.time_together, engines, [engine.number for engine in engines], feed, rounds, patience=10)

    def close(self) -> None:
        self._process.close()


@dataclass(frozen=True)
class Built:
    bench: Bench
    number: int
    blueprint: Recipe
    label: str

    def do(self, job: Callable[..., R], *arguments: Any, patience: float = 1) -> R:
        """Runs one of `jobs` on this engine."""
        return self.bench.call(job, [self], self.number, *arguments, patience=patience)

    def __enter__(self) -> "Built":
        return self

    def __exit__(self, *_: object) -> None:
        self.bench.unload(self.number)
