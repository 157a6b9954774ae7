"""One INT8 model is right on x86 processors with and without VNNI."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpsearch.backends.onnxruntime.processor import saturates
from mpsearch.graph.prepare import relative_error
from mpsearch.quantize import rounding
from mpsearch.quantize.capabilities import QuantizerConfig
from mpsearch.quantize.scales import Scales
from tests.support import CPU, GPU, everywhere, execute, laid_out, parse, write

# The input's shape, the layer, and its weights' shape.
LAYERS = [
    ("1,16,9,9", "Conv(x, w)", (16, 16, 3, 3)),
    ("1,3,9,9", "Conv(x, w)", (16, 3, 3, 3)),
    ("1,7,9,9", "Conv(x, w)", (5, 7, 1, 1)),
    ("1,6,9,9", "Conv(x, w)", (5, 6, 3, 1)),
    ("1,1,9,9", "Conv(x, w)", (8, 1, 3, 3)),
    ("1,12,9,9", "Conv<group=4>(x, w)", (8, 3, 3, 3)),
    ("1,4,9,9", "Conv<group=4>(x, w)", (8, 1, 3, 3)),
    ("1,16,9,9", "Conv<group=16>(x, w)", (16, 1, 3, 3)),
    ("1,5,9,9", "Conv<group=5>(x, w)", (5, 1, 5, 5)),
    ("1,5,4,4,4", "Conv(x, w)", (8, 5, 2, 2, 2)),
    ("1,8,9,9", "ConvTranspose(x, w)", (8, 8, 2, 2)),
    ("2,9,33", "MatMul(x, w)", (33, 8)),
    ("1,32", "Gemm<transB=1>(x, w)", (8, 32)),
]
RUN_ALL = """
import pathlib, numpy, onnxruntime
for path in pathlib.Path().glob("*.onnx"):
    feed = {"x": numpy.load(f"{path.stem}.npy")}
    numpy.save(f"{path.stem}.out.npy", onnxruntime.InferenceSession(path).run(None, feed)[0])
"""


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_corrected_rounding_keeps_every_pair_within_the_bound(seed, inputs, size, correlated):
    random = np.random.default_rng(seed)
    matrix = random.uniform(0.9, 1, (1, 6, inputs, size * size)) * random.choice([-1, 1], (1, 6, 1, 1))
    mixing = random.normal(size=(inputs, 2))
    steps = rounding.in_steps(matrix, rounding.weight_scales(matrix, paired=True))
    levels = rounding.round_weights(steps, (size, size), mixing @ mixing.T if correlated else None, paired=True)
    for padding in (0, inputs % 2):
        rows = np.pad(levels[0].astype(int), [(0, 0), (0, padding), (0, 0)]).swapaxes(1, 2).reshape(6, -1)
        assert np.abs(np.add.reduceat(rows, range(0, rows.shape[1], 2), axis=1)).max() <= 128
    assert np.abs(levels - steps).mean() < 2


def test_the_bound_costs_little_and_another_targets_table_is_made_to_fit():
    random = np.random.default_rng(0)
    model = parse("(float[1,32,16,16] x) => (float y)", "y = Conv(x, w)", w=(16, 32, 1, 1))
    mixing = random.normal(size=(32, 4))
    items = [{"x": np.tensordot(mixing, random.normal(size=(4, 16, 16)), 1)[None].astype("f")} for _ in range(8)]
    own, other = (laid_out(model, capabilities, items)[0].scales for capabilities in (CPU, GPU))
    (node,) = own.network.layers.values()
    bounded, free, refitted = (
        scales.weights(node, "int8", QuantizerConfig())
        for scales in (own, other, Scales(other.network, other.table, other.settings, own.scheme))
    )
    assert [rounding.saturates(rounded.levels) for rounded in (bounded, free, refitted)] == [False, True, False]
    errors = [
        np.linalg.norm((r.values[0, :, :, 0] - node.inputs[1].values[:, :, 0, 0]) @ mixing) for r in (bounded, free)
    ]
    assert errors[0] < 1.5 * errors[1]


def test_every_kind_of_layer_is_right_without_vnni():
    """Valgrind hides AVX-512 and VNNI from what it runs."""
    hidden = [] if saturates() else ["valgrind", "--tool=none", "--quiet"]
    if hidden and not shutil.which("valgrind"):
        pytest.skip("this processor does not saturate, and valgrind is not installed")
    random, expected = np.random.default_rng(0), {}
    for number, (shape, layer, kernel) in enumerate(LAYERS):
        model = parse(f"(float[{shape}] x) => (float y)", f"y = {layer}", w=random.uniform(0.7, 1, kernel).astype("f"))
        items = [{"x": random.uniform(0.8, 1, tuple(map(int, shape.split(",")))).astype("f")} for _ in range(4)]
        context, feed = laid_out(model, CPU, items)
        for name, options in ((f"{number}-padded", CPU.options), (f"{number}", ())):
            variant = context.with_options(options)
            Path(f"{name}.onnx").write_bytes(write(variant, everywhere(variant, "int8")).SerializeToString())
            np.save(name, feed["x"])
            expected[name] = execute(model, feed)[0]
    subprocess.run([*hidden, sys.executable, "-c", RUN_ALL], check=True)
    errors = {name: relative_error(np.load(f"{name}.out.npy"), values) for name, values in expected.items()}
    assert {name: error for name, error in errors.items() if error > 0.01} == {}
