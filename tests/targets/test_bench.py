import ctypes
import time
from contextlib import closing

import numpy as np
import pytest

from mpsearch import BuildError
from mpsearch.experiment import Target
from mpsearch.quantize.rules import Form
from mpsearch.targets import jobs, probe
from mpsearch.targets.attribution import attribute
from mpsearch.targets.bench import Bench
from mpsearch.targets.blueprint import make_blueprint
from tests.graphs import random_graph
from tests.support import CPU, everywhere, laid_out, random_plan


@pytest.fixture(scope="module")
def bench():
    with closing(Bench("onnxruntime", Target(build_timeout=5))) as opened:
        yield opened


@pytest.mark.parametrize(
    ("fault", "message"), [((ctypes.string_at, [], 0), "crashed"), ((time.sleep, [], 60), "no answer within 5 s")]
)
def test_engines_outlive_a_crash_or_a_hang(bench, fault, message):
    layout, feed = laid_out(random_graph(0), CPU)
    with bench.build(make_blueprint(layout, everywhere(layout, "int8"))) as engine:
        before = engine.do(jobs.run, feed)["y"]
        with pytest.raises(BuildError, match=message):
            bench.call(*fault)
        assert np.array_equal(engine.do(jobs.run, feed)["y"], before)


@pytest.mark.parametrize("seed", range(40))
def test_the_cpu_builds_each_layer_as_planned(bench, seed):
    layout, feed = laid_out(random_graph(seed), CPU)
    plan = random_plan(layout, seed, ("int8", "fp32"))
    with bench.build(make_blueprint(layout, plan)) as engine:
        assert attribute(engine.do(jobs.kernels, feed), layout).built == plan


def test_the_probe_tells_real_kernels_from_fallbacks_and_wrong_numbers(bench, monkeypatch):
    assert probe.try_form(bench, "int8", "conv", Form()) == probe.WORKS
    assert probe.try_form(bench, "int8", "transposed conv", Form()) == "falls back to FP32"
    network, table, feed, expected = probe._tiny("conv")
    monkeypatch.setattr(probe, "_tiny", lambda *_: (network, table, feed, 1.2 * expected))
    assert probe.try_form(bench, "int8", "conv", Form()).startswith("wrong")
