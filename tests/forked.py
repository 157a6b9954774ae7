"""Python processes forked from one that has done their imports, which take longer than most of the tests' jobs.

The manual's examples, the notebooks and the runs that get killed start from nothing, as users' processes do.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from multiprocessing import forkserver, reduction
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from mpsearch.evaluate import process

CONTEXT = multiprocessing.get_context("forkserver")
IMPORTS = ["tests.scripted", "mpsearch.cli.commands", "mpsearch.runs.pipeline", "optuna.storages._rdb.storage"]
IMPORTS += ["alembic.command", "sqlalchemy.orm", "scipy.linalg", __name__]


def start_server():
    CONTEXT.set_forkserver_preload(IMPORTS)
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path), OPENBLAS_NUM_THREADS="1"):
        forkserver.ensure_running()
    _fork_workers()


def _fork_workers():
    process.subprocess = SimpleNamespace(Popen=Worker, PIPE=subprocess.PIPE)


class _Shared:
    """An open file, which arrives in the child as a descriptor."""

    def __init__(self, file):
        self._file = file

    def __reduce__(self):
        return _detach, (reduction.DupFd(self._file.fileno()),)


def _detach(duplicate):
    return duplicate.detach()


def _execute(command, environment, descriptors):
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
    for descriptor in set(descriptors) - {0, 1, 2}:
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    _python, option, code, *arguments = command
    sys.stdin, sys.argv, tempfile.tempdir = os.fdopen(0), [option, *arguments], None
    _fork_workers()
    exec(code, {})


def _fork(command, environment, *files, daemon):
    child = CONTEXT.Process(target=_execute, args=(command, environment, [*map(_Shared, files)]), daemon=daemon)
    child.start()
    return child


def run(command):
    """As subprocess.run does it for `python -c`, with the output captured."""
    with tempfile.TemporaryDirectory() as scratch:
        out, err = Path(scratch, "out"), Path(scratch, "err")
        with open(os.devnull) as nothing, out.open("w") as stdout, err.open("w") as stderr:
            (child := _fork(command, dict(os.environ), nothing, stdout, stderr, daemon=False)).join()
        return subprocess.CompletedProcess(command, child.exitcode, out.read_text("utf-8"), err.read_text("utf-8"))


class Worker:
    """What `process.Process` needs of Popen."""

    def __init__(self, command, *, stderr, env, **_):
        (requests, ask), (hear, replies) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(ask, "wb"), os.fdopen(hear, "rb")
        with open(requests, "rb") as stdin, open(replies, "wb") as stdout:
            self._child = _fork(command, env, stdin, stdout, stderr, daemon=True)
        self.kill = self._child.kill

    def poll(self):
        return self._child.exitcode

    def wait(self):
        self._child.join()
        return self._child.exitcode
