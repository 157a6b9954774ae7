import ctypes
import time
from contextlib import closing

import numpy as np
import pytest

from mpsearch import BuildError
from mpsearch.backends.onnxruntime.provider import PROVIDER
from mpsearch.config.experiment import Target
from mpsearch.evaluate import jobs, probe
from mpsearch.evaluate.attribution import attribute
from mpsearch.evaluate.worker import DeviceWorker
from mpsearch.quantize.capabilities import QuantizerConfig
from tests.graphs import random_graph
from tests.support import CPU, everywhere, laid_out, random_plan, spec_of


@pytest.fixture(scope="module")
def worker():
    with closing(DeviceWorker(PROVIDER, "onnxruntime", Target(build_timeout=1000))) as opened:
        yield opened


@pytest.mark.parametrize(
    ("fault", "patience", "message"),
    [((ctypes.string_at, [], 0), 1, "crashed"), ((time.sleep, [], 3600), 1e-4, "no answer within 0.1 s")],
)
def test_engines_outlive_a_crash_or_a_hang(worker, fault, patience, message):
    context, feed = laid_out(random_graph(0), CPU)
    with worker.build(spec_of(context, everywhere(context, "int8"))) as engine:
        before = engine.do(jobs.run, feed)["y"]
        with pytest.raises(BuildError, match=message):
            worker.call(*fault, patience=patience)
        assert np.array_equal(engine.do(jobs.run, feed)["y"], before)


@pytest.mark.parametrize("seed", range(40))
def test_the_cpu_builds_each_layer_as_planned(worker, seed):
    context, feed = laid_out(random_graph(seed), CPU)
    plan = random_plan(context, seed, ("int8", "fp32"))
    with worker.build(spec_of(context, plan)) as engine:
        assert attribute(engine.do(jobs.kernels, feed), context).built == plan


def test_the_probe_tells_real_kernels_from_fallbacks_and_wrong_numbers(worker, monkeypatch):
    assert probe.try_config(worker, "int8", "conv", QuantizerConfig()).verdict is probe.Verdict.WORKS
    assert str(probe.try_config(worker, "int8", "transposed conv", QuantizerConfig())) == "falls back to FP32"
    network, table, feed, expected = probe._tiny("conv")
    monkeypatch.setattr(probe, "_tiny", lambda *_: (network, table, feed, 1.2 * expected))
    assert probe.try_config(worker, "int8", "conv", QuantizerConfig()).verdict is probe.Verdict.WRONG


def test_a_workers_traceback_is_logged(worker, caplog):
    def divide():
        return 1 / 0

    with pytest.raises(BuildError, match="division by zero"):
        worker.call(divide, [])
    assert "in divide" in caplog.text
