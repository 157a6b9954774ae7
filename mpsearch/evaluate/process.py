"""A child process that runs what it is sent, so that a runtime's crash or hang costs one call.

It is a plain subprocess rather than a multiprocessing one, which would import the user's script a second time.
"""

import logging
import os
import pickle
import queue
import re
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import cloudpickle

from mpsearch.errors import BuildError, MpsearchError

logger = logging.getLogger(__name__)
R = TypeVar("R")
# TensorRT 8 logs these as errors whenever it loads a timing cache, and then uses the cache.
HARMLESS = re.compile("myelinCache.h|timing cache will not be used")


class CrashError(BuildError):
    """The child died or hung, which may be no fault of what it was asked."""


class Process:
    def __init__(self, environment: Mapping[str, str] = {}) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the child
        # Python would look in the working folder first, where any random.py may lie. It comes last, if at all.
        paths = sorted(map(os.path.abspath, sys.path), key=lambda path: path == os.getcwd())
        paths.append(str(Path(__file__).parents[2]))
        self._child = subprocess.Popen(
            [
                sys.executable,
                "-c",
                f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()",
                *paths,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment},
            start_new_session=True,  # Ctrl-C is for the parent, which decides what happens next
        )
        self._replies: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=_pump, args=(self._child.stdout, self._replies), daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def call(self, function: Callable[..., R], *arguments: Any, timeout: float | None = None) -> R:
        assert self._child.stdin is not None
        start = self._log.seek(0, os.SEEK_END)
        try:
            _send(self._child.stdin, (function, arguments))
            reply = self._replies.get(timeout=timeout)
        except BrokenPipeError:
            reply = None
        except BaseException as error:
            self.close()  # it is still busy, and its answer would be taken for the next one
            if isinstance(error, queue.Empty):
                raise CrashError(f"there was no answer within {timeout:g} s (target.build_timeout)") from None
            raise
        if reply is None:
            raise CrashError(f"the runtime crashed with status {self._child.wait()}. {self._complaints(start)}".strip())
        result, failure, trace = pickle.loads(reply)
        if trace:
            logger.warning("The worker failed:\n%s", trace)
        if isinstance(failure, str):
            raise BuildError(self._complaints(start) or failure)
        if failure is not None:
            raise failure
        return result

    def _complaints(self, start: int) -> str:
        """TensorRT gives its reasons only to the log."""
        self._log.seek(start)
        said = self._log.read().decode(errors="replace")
        logger.warning("The worker said:\n%s", said[-20_000:])
        lines = [line for line in said.splitlines() if not HARMLESS.search(line)]
        errors = dict.fromkeys(line.split("] ", 1)[-1].strip() for line in lines if line.startswith(("[E]", "[!]")))
        return " ".join(line[:400] for line in list(errors)[:4])

    def close(self) -> None:
        self._child.kill()
        self._child.wait()


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(cloudpickle.dumps(message), stream)
    stream.flush()


def _pump(stream: IO[bytes], messages: queue.Queue[Any], then: Callable[[], None] = lambda: None) -> None:
    try:
        while True:
            messages.put(pickle.load(stream))
    except (EOFError, pickle.UnpicklingError):
        messages.put(None)
        then()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.Queue[Any] = queue.Queue()
    # The pipe closes when the parent dies, however it dies, and this process goes with it even in mid-build.
    threading.Thread(target=_pump, args=(sys.stdin.buffer, requests, lambda: os._exit(0)), daemon=True).start()
    for reply in map(_answer, iter(requests.get, None)):  # no name keeps a request, which can hold a whole model
        sys.stdout.flush()
        _send(replies, reply)


def _answer(request: bytes) -> tuple[Any, Exception | str | None, str]:
    try:
        function, arguments = pickle.loads(request)
        return function(*arguments), None, ""
    except (MpsearchError, OSError) as error:
        return None, error, traceback.format_exc()
    except Exception as error:  # runtimes raise types of their own, which the parent may not be able to import
        return None, " ".join(str(error).split())[:800] or repr(error), traceback.format_exc()
