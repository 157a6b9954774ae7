from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpsearch.config.experiment import Calibration
from mpsearch.graph.editor import export
from mpsearch.graph.prepare import relative_error
from mpsearch.quantize.capabilities import QuantizerConfig
from mpsearch.quantize.pixels import Pixels
from mpsearch.quantize.simulate import GATES, gated
from tests.support import CPU, GPU, everywhere, execute, laid_out, parse, write

SIGNED = replace(GPU, configs={("int8", "conv"): QuantizerConfig()}, options=frozenset())
NORMALIZATIONS = [
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    (0.5, 0.5),
    (0, 1 / 255),
    ((0.1, 0.5, 0.9), (1, 2, 0.3)),
]


@given(st.integers(0, 10**6), st.integers(0, 100), st.integers(150, 255))
def test_the_grid_holds_every_value_and_the_padding(seed, darkest, brightest):
    random = np.random.default_rng(seed)
    mean, std = random.uniform(0, 1, 3), random.uniform(0.1, 1, 3)
    rows = ((random.integers(darkest, brightest + 1, (500, 3)) / 255 - mean) / std).astype("f")
    pixels = Pixels.find(rows)
    levels = (np.append(rows, [[0, 0, 0]], 0) - pixels.centres) / pixels.steps
    assert np.abs(levels - np.rint(levels))[:-1].max() < 1e-2
    assert -128 <= np.rint(levels).min() <= np.rint(levels).max() <= 127


@pytest.mark.parametrize(
    "values", [np.random.default_rng(0).random(500), np.arange(500.0), np.arange(3.0), [np.nan] * 99]
)
def test_other_values_are_not_taken_for_a_picture(values):
    assert Pixels.find(np.array(values, "f")[:, None]) is None


@pytest.mark.parametrize("attributes", ["pads=[1,1,1,1]", "pads=[0,0,1,2], strides=[2,2]", "dilations=[2,2]"])
@pytest.mark.parametrize(("mean", "std"), NORMALIZATIONS)
def test_an_int8_layer_reads_a_picture_without_rounding_it(mean, std, attributes):
    random = np.random.default_rng(0)
    model = parse("(float[1,3,16,16] x) => (float y)", f"y = Conv<{attributes}>(x, w, b)", w=(8, 3, 3, 3), b=(8,))
    pictures = (random.integers(0, 256, (8, 1, 16, 16, 3)) / 255 - mean) / std
    items = [{"x": picture.transpose(0, 3, 1, 2).astype("f")} for picture in pictures]

    def error(capabilities, **settings):
        """Against the simulated layer, with only its weights and its output rounded."""
        context, feed = laid_out(model, capabilities, items, settings=Calibration(**settings))
        points = context.int8_points()
        gates = np.array([point.kind != "read" for point in points])
        (built,) = execute(write(context, everywhere(context, "int8")), feed, optimize=capabilities is CPU)
        assert relative_error(built, execute(model, feed)[0]) < 0.03
        return relative_error(
            built[..., 1:-1, 1:-1],
            execute(export(gated(context, points).tidy()), feed | {GATES: gates})[0][..., 1:-1, 1:-1],
        )

    assert error(SIGNED) < 1e-5
    assert error(SIGNED, exact_pixels=False) > 1e-3
    assert error(CPU) < 1e-3
