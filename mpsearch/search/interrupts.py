"""What Ctrl-C means: the first ends the search, and only a second abandons its export."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def _handled_by(handler: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def recorded_in(event: threading.Event) -> AbstractContextManager[None]:
    """Python drops a KeyboardInterrupt that lands in a finalizer, so the event is set too."""

    def interrupt() -> None:
        event.set()
        raise KeyboardInterrupt

    return _handled_by(interrupt)


def put_off(say: Callable[[str], None]) -> AbstractContextManager[None]:
    pressed = threading.Event()

    def interrupt() -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()
        say("Exporting the best plan so far. Press Ctrl-C again to stop without it; the trials are kept.")

    return _handled_by(interrupt)
