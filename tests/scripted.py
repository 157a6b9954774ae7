"""A runtime whose answers are ONNX Runtime's and whose latencies are scripted, so that no test has to win a race.

`main` is the command line with that runtime in the CPU's place.
"""

from dataclasses import replace

from mpsearch.backends.onnxruntime.provider import PROVIDER
from mpsearch.backends.onnxruntime.runtime import OnnxRuntime, Session
from mpsearch.config.registry import RUNTIMES

CPU = replace(PROVIDER, runtime="tests.scripted:ScriptedRuntime")
GPU = replace(CPU, title="Scripted", on_gpu=True)
PRODUCT_MS = {"int8": 0.4, "fp32": 1.0}
OTHER_MS = 0.01
BYTE_MS = 1.0  # so long that no real time comes near it


class ScriptedSession(Session):
    def hold(self, feed):
        """The gated graph holds its feed in parts, and is never timed."""
        return super().hold(feed) if len(feed) == len(self._session.get_inputs()) else dict(feed)

    def copy_ms(self, size, upward):
        return size * BYTE_MS

    def kernels(self, feed):
        return [replace(k, ms=PRODUCT_MS[k.precision] if k.multiplies else OTHER_MS) for k in super().kernels(feed)]

    def time(self, feed, runs):
        if self._kernels is None:  # it is being profiled
            return super().time(feed, runs)
        return [sum(kernel.ms for kernel in self.kernels(feed))] * runs


class ScriptedRuntime(OnnxRuntime):
    def __init__(self, library, settings, gpu):
        super().__init__(library, settings, gpu)
        if settings.name == "scripted":
            self.info = replace(self.info, target="scripted")

    def build(self, spec):
        return ScriptedSession(spec.model, 1, profiled=True)


def install():
    RUNTIMES["onnxruntime"] = "tests.scripted:CPU"


def main():
    from mpsearch.cli import commands

    install()
    commands.main()
