"""Options are chosen for what they are worth within the budget."""

import numpy as np
import pytest
import yaml

import mpsearch
from tests.support import parse

BLOCKS = 24


def residual_network():
    """Each block adds little to the stream, so rounding the stream is most of the noise."""
    random, weights, lines = np.random.default_rng(0), {}, ["x0 = Conv(x, stem)"]
    for n in range(BLOCKS):
        weights[f"w{n}"] = random.normal(0, 0.01, (8, 8, 1, 1)).astype("f")
        lines.append(f"b{n} = Conv(x{n}, w{n}) x{n + 1} = Add(x{n}, b{n})")
    body = f"{' '.join(lines)} y = Conv(x{BLOCKS}, head)"
    return parse("(float[1,3,32,32] x) => (float y)", body, stem=(8, 3, 1, 1), head=(3, 8, 1, 1), **weights)


@pytest.mark.parametrize(("budget", "rounds_the_stream"), [(0.5, True), (0.025, False)])
def test_a_residual_stream_stays_in_floats_when_that_lets_more_layers_be_int8(budget, rounds_the_stream):
    images = list(np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8))
    settings = {"model": residual_network(), "input": {"mean": 0.5, "std": 0.25}, "data": {"images": images}}
    result = mpsearch.run(**settings, max_miou_loss=budget, target="onnxruntime", output="run", progress=False)
    assert ("int8 Add" in yaml.safe_load((result.folder / "plan.yaml").read_text())["options"]) == rounds_the_stream
    assert result.best.within_budget and result.best.plan.counts()["int8"] >= BLOCKS
