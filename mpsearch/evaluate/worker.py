"""One runtime on one device, in a process of its own."""

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mpsearch import memory
from mpsearch.backends.interface import BuildSpec
from mpsearch.backends.provider import Provider
from mpsearch.config.experiment import Target
from mpsearch.errors import BuildError
from mpsearch.evaluate import jobs
from mpsearch.evaluate.process import CrashError, Process
from mpsearch.files import MODEL, device_lock
from mpsearch.graph.network import Feed
from mpsearch.progress import QUIET, Progress

R = TypeVar("R")
Recipe = BuildSpec | bytes | Callable[[], BuildSpec]  # a function spares holding one more copy of the weights


@dataclass(frozen=True)
class Latency:
    """The median of the rounds, and the range of their middle 80%."""

    ms: float
    low: float
    high: float

    @classmethod
    def of(cls, rounds: np.ndarray) -> "Latency":
        return cls(*np.quantile(rounds, [0.5, 0.1, 0.9]).tolist())


class DeviceWorker:
    def __init__(
        self,
        provider: Provider,
        library: str,
        settings: Target,
        *,
        device: str | None = None,
        gpu: str | None = None,
        progress: Progress = QUIET,
    ) -> None:
        """`device` is an entry of CUDA_VISIBLE_DEVICES. `gpu` names one to build for, which need not be here."""
        self.provider, self.library, self.settings, self._device, self._gpu = provider, library, settings, device, gpu
        number = (device or os.environ.get("CUDA_VISIBLE_DEVICES", "0")).split(",")[0]
        self._lock = device_lock(f"gpu{number}" if provider.on_gpu and not gpu else "cpu")
        self._numbers, self.progress = itertools.count(), progress
        self._start()

    def _start(self) -> None:
        environment = {} if self._device is None else {"CUDA_VISIBLE_DEVICES": self._device}
        self._process = Process(environment)
        self._present: set[int] = set()
        try:
            opening = partial(self.provider.open, self.library, self.settings, self._gpu)
            self.info, self.backend = self._process.call(jobs.start, opening, timeout=300)
        except BaseException:
            self._process.close()
            raise

    def call(
        self, function: Callable[..., R], engines: Sequence["EngineHandle"], *arguments: Any, patience: float = 1
    ) -> R:
        """Calls the function in the process. If that dies, as when it is killed, a new one has a second try."""
        try:
            return self._call(function, engines, *arguments, patience=patience)
        except CrashError as error:
            self.progress.say(f"Trying again, since {error}")
            return self._call(function, engines, *arguments, patience=patience)

    def _call(
        self, function: Callable[..., R], engines: Sequence["EngineHandle"], *arguments: Any, patience: float
    ) -> R:
        """First builds any of the engines that the process lacks."""
        if not self._process.alive:
            self._start()
        with self._lock:
            try:
                for engine in engines:
                    if engine.number not in self._present:
                        self._build(engine)
                return self._process.call(function, *arguments, timeout=self.settings.build_timeout * patience)
            except BuildError as error:
                if "cuda" in str(error).lower():  # a CUDA fault spoils the context for all later work
                    self._process.close()
                    raise CrashError(str(error)) from None
                raise

    def _build(self, engine: "EngineHandle") -> None:
        spec = engine.written()
        memory.release()
        with self.progress.building(engine.label):
            self._process.call(jobs.build, engine.number, spec, timeout=self.settings.build_timeout)
        self._present.add(engine.number)

    def build(self, spec: Recipe, label: str = "the model") -> "EngineHandle":
        """The build itself waits for the first use."""
        return EngineHandle(self, next(self._numbers), spec, label)

    def unload(self, number: int) -> None:
        if number in self._present and self._process.alive:
            self._present.remove(number)
            with self._lock, suppress(BuildError):
                self._process.call(jobs.close, number, timeout=60)

    def time(self, engines: Sequence["EngineHandle"], feed: Feed, rounds: int) -> np.ndarray:
        return self.call(jobs.time_together, engines, [engine.number for engine in engines], feed, rounds, patience=10)

    def close(self) -> None:
        self._process.close()


@dataclass(frozen=True)
class EngineHandle:
    worker: DeviceWorker
    number: int
    spec: Recipe
    label: str

    def do(self, job: Callable[..., R], *arguments: Any, patience: float = 1) -> R:
        """Runs one of `jobs` on this engine."""
        return self.worker.call(job, [self], self.number, *arguments, patience=patience)

    def written(self) -> BuildSpec | bytes:
        return self.spec() if callable(self.spec) else self.spec

    def files(self) -> dict[str, bytes | str]:
        spec = self.written()
        return self.do(jobs.files) | ({MODEL: spec.model} if isinstance(spec, BuildSpec) else {})

    def __enter__(self) -> "EngineHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.worker.unload(self.number)
