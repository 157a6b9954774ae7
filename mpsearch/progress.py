"""Lines that say what a run is doing. Nothing animates, since nothing of ours may run during a timing."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mpsearch.files import as_bytes

logger = logging.getLogger(__name__)
FIRST_NOTICE, NEXT_NOTICES = 2, 20  # seconds into a build


class Progress:
    def __init__(self, *, shown: bool = True) -> None:
        self._shown, self._started = shown, time.monotonic()

    def say(self, text: str) -> None:
        logger.info("%s", text)
        if self._shown:
            print(f"[{time.monotonic() - self._started:5.1f} s] {as_bytes(text).decode()}", flush=True)

    @contextmanager
    def building(self, label: str) -> Iterator[None]:
        """Says nothing of a quick build."""
        started, done = time.monotonic(), threading.Event()

        def remind() -> None:
            wait = FIRST_NOTICE
            while not done.wait(wait):
                self.say(f"Building {label}: {time.monotonic() - started:.0f} s so far")
                wait = NEXT_NOTICES

        reminder = threading.Thread(target=remind, daemon=True)
        reminder.start()
        outcome = "Gave up building {} after {:.0f} s"
        try:
            yield
            outcome = "Built {} in {:.0f} s"
        finally:
            done.set()
            reminder.join()
            if (seconds := time.monotonic() - started) > FIRST_NOTICE:
                self.say(outcome.format(label, seconds))


QUIET = Progress(shown=False)
