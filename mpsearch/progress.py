"""Lines that say what a run is doing. Nothing animates, since nothing of ours may run during a timing."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from mpsearch.plan import describe

if TYPE_CHECKING:
    from mpsearch.search.budget import Budget
    from mpsearch.search.trial import Trial


class Progress:
    def __init__(self, *, shown: bool = True) -> None:
        self._shown, self._started = shown, time.monotonic()

    def say(self, text: str) -> None:
        if self._shown:
            print(f"[{time.monotonic() - self._started:5.1f} s] {text}", flush=True)

    def trial(self, trial: Trial, budget: Budget) -> None:
        result = f"failed: {trial.error}"
        if found := trial.measurement:
            verdict = "ok" if trial.passes(budget) else "over" if budget.used(found.loss, 0) > 1 else "too close"
            verdict = f"over after {found.loss.images} images" if found.stopped_early else verdict
            result = f"{found.latency.ms:8.3f} ms  loss {found.loss.value:7.4f}  {verdict}"
        self.say(f"Trial {trial.number:<3} {describe(trial.plan.counts()):<26} {result}")
