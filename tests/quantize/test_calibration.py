from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpsearch import InputError
from mpsearch.config import yamlfile
from mpsearch.config.experiment import Calibration, Experiment
from mpsearch.evaluate.task import load_task
from mpsearch.graph.matching import counterparts
from mpsearch.graph.prepare import relative_error
from mpsearch.graph.source import load_source
from mpsearch.quantize import rounding, table
from mpsearch.quantize.calibrate import cached_table
from mpsearch.quantize.histogram import Histogram, bin_counts
from tests.support import CPU, GPU, everywhere, execute, laid_out, parse, write


def histogram(*batches):
    counts = sum(map(bin_counts, batches))
    return Histogram(np.flatnonzero(counts), counts[counts > 0], min(map(np.min, batches)), max(map(np.max, batches)))


@given(st.integers(0, 10**6), st.floats(-12, 12))
def test_streamed_percentiles_match_numpy_at_any_magnitude(seed, exponent):
    values = np.random.default_rng(seed).normal(size=40_000) * 10**exponent
    found = histogram(*np.split(values, 4)).choose("percentile", symmetric=False, percentile=99)
    assert found == pytest.approx(np.percentile(values, [1, 99]), rel=0.02)


def test_only_min_max_follows_an_outlier_and_least_error_has_the_least():
    values = np.append(np.random.default_rng(0).laplace(size=4_000_000), 60)
    tops = {m: histogram(values).choose(m, symmetric=True)[1] for m in ("minmax", "percentile", "entropy", "error")}
    errors = {
        m: np.square(np.rint(values * 127 / top).clip(-127, 127) * top / 127 - values).mean() for m, top in tops.items()
    }
    assert tops.pop("minmax") == 60
    assert all(5 < top < 30 for top in tops.values())
    assert errors["error"] <= 1.02 * min(errors.values())


def test_corrected_rounding_adds_less_noise_than_nearest():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(32, 8))
    covariance, steps = mixing @ mixing.T + 0.1 * np.eye(32), random.uniform(-100, 100, (1, 16, 32, 9))
    corrected, nearest = (
        rounding.output_power(levels - steps, (3, 3), covariance)
        for levels in (rounding.round_weights(steps, (3, 3), covariance), np.rint(steps))
    )
    assert corrected < 0.3 * nearest


def test_equalizing_rescues_uneven_channels():
    random, gains = np.random.default_rng(0), np.geomspace(0.01, 1, 16)
    first = (random.normal(size=(16, 4, 1, 1)) * gains[:, None, None, None]).astype("f")
    second = (random.normal(size=(4, 16, 1, 1)) / gains[:, None, None]).astype("f")
    model = parse("(float[1,4,16,16] x) => (float y)", "a = Conv(x, w) r = Relu(a) y = Conv(r, v)", w=first, v=second)
    errors = []
    for equalize in (True, False):
        context, feed = laid_out(model, CPU, settings=Calibration(equalize=equalize))
        errors.append(
            relative_error(execute(write(context, everywhere(context, "int8")), feed)[0], execute(model, feed)[0])
        )
    assert errors[0] < errors[1] / 3


def test_equalizing_rescues_tokens_with_an_outlying_channel():
    scale, random = np.float32([100] + [1] * 31), np.random.default_rng(0)
    numbers = {"g": scale, "b": scale / 3, "w": (random.normal(size=(32, 8)) / scale[:, None]).astype("f")}
    model = parse("(float[1,64,32] x) => (float y)", "n = LayerNormalization(x, g, b) y = MatMul(n, w)", **numbers)
    errors = {}
    for equalize, precision in ((True, "fp32"), (True, "int8"), (False, "int8")):
        context, feed = laid_out(model, CPU, settings=Calibration(equalize=equalize))
        (found,) = execute(write(context, everywhere(context, precision)), feed)
        errors[equalize, precision] = relative_error(found, execute(model, feed)[0])
    assert errors[True, "fp32"] < 1e-5
    assert errors[True, "int8"] < errors[False, "int8"] / 3


@pytest.mark.parametrize("capabilities", [CPU, GPU])
def test_an_activation_gets_gains_of_its_own_only_before_an_8_bit_layer(capabilities):
    scale, random = np.float32([100] + [1] * 31), np.random.default_rng(0)
    numbers = {"g": np.diag(scale), "w": (random.normal(size=(32, 8)) / scale[:, None]).astype("f")}
    body = "h = MatMul(x, g) s = Sigmoid(h) a = Mul(h, s) y = MatMul(a, w)"
    model, errors = parse("(float[1,64,32] x) => (float y)", body, **numbers), {}
    for equalize, precision in ((True, "fp32"), (True, "int8"), (False, "int8")):
        context, feed = laid_out(model, capabilities, settings=Calibration(equalize=equalize))
        written = write(context, {"MatMul_0": "fp32", "MatMul_1": precision})
        assert [node.op_type for node in written.graph.node].count("Mul") == 1 + (equalize and precision == "int8")
        assert counterparts(context.network, laid_out(model, CPU, settings=Calibration(equalize=False))[0].network)
        errors[equalize, precision] = relative_error(execute(written, feed)[0], execute(model, feed)[0])
    assert errors[True, "fp32"] < 1e-5
    assert errors[True, "int8"] < errors[False, "int8"] / 3


def test_only_layers_that_overflow_are_kept_from_fp16():
    random = np.random.default_rng(0)
    big, small = ((random.normal(size=(8, 8, 1, 1)) * scale).astype("f") for scale in (1e4, 1e-4))
    body = "a = Conv(x, w) r = Relu(a) b = Conv(r, big) s = Relu(b) c = Conv(s, small) t = Relu(c) y = Conv(t, w)"
    model = parse("(float[1,8,16,16] x) => (float y)", body, w=(8, 8, 1, 1), big=big, small=small)
    context, feed = laid_out(model, GPU)
    plan = everywhere(context, "fp16")
    assert list(plan.values()) == ["fp16", "fp32", "fp32", "fp16"]
    assert context.place(plan).precisions["Relu_1"] == "fp32"
    assert relative_error(execute(write(context, plan), feed)[0], execute(model, feed)[0]) < 5e-3


def test_a_table_is_reused_only_for_the_same_model_data_and_preprocessing(small, tmp_path_factory):
    def tables_after(paired=False, **changes):
        experiment = yamlfile.load(small(**changes), Experiment)
        task = load_task(experiment, load_source(experiment.model), tmp_path_factory.mktemp("scratch"))
        cached_table(task.prepared, task.samples, range(4), experiment.calibration, task.known, paired=paired)
        return len(list(Path("calib").glob("table-*")))

    assert tables_after() == tables_after() == tables_after(calibration={"method": "entropy"}) == 1
    assert tables_after(input={"mean": 0.5}) == 2
    assert tables_after(input={"mean": 0.5, "color": "bgr"}) == 3
    Path("images/017.png").replace("images/000.png")
    assert tables_after() == 4
    model = onnx.load("model.onnx")
    model.graph.initializer[0].raw_data = bytes(len(model.graph.initializer[0].raw_data))
    onnx.save(model, "model.onnx")
    assert tables_after() == 5
    assert tables_after(paired=True) == 6


def test_a_newer_table_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(table, "FORMAT_VERSION", 7)
    with pytest.raises(InputError, match="format version 7"):
        table.CalibrationTable.parse(table.CalibrationTable().serialize(), "t.npz")


@pytest.mark.parametrize(("other_reader", "clipped"), [("", True), ("z = Neg(c)", False)])
def test_no_levels_are_spent_where_silu_is_zero(other_reader, clipped):
    outputs = "float y, float z" if other_reader else "float y"
    body = f"c = Conv(x, w) s = Sigmoid(c) m = Mul(c, s) y = Conv(m, v) {other_reader}"
    weights = np.random.default_rng(0).normal(0, 20, (4, 3, 1, 1)).astype("f")
    context, _ = laid_out(parse(f"(float[1,3,8,8] x) => ({outputs})", body, w=weights, v=(2, 4, 1, 1)), CPU)
    low, high = context.scales.span("c")
    assert high > 20 and (low >= -8) == clipped
