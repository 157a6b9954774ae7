"""Small models and shortcuts that several test files share."""

import importlib.util
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from PIL import Image

from mpsearch.backends.onnxruntime.backend import CpuBackend
from mpsearch.backends.tensorrt.backend import QdqBackend
from mpsearch.backends.tensorrt.layer_api import LayerApiBackend
from mpsearch.config.experiment import Calibration, Input
from mpsearch.data.samples import spool
from mpsearch.demo.scenes import MEAN, STD
from mpsearch.evaluate.probe import KINDS
from mpsearch.graph.inputs import resolve_inputs
from mpsearch.graph.prepare import prepare, run_fp32
from mpsearch.graph.rewrite import rewrite
from mpsearch.quantize.calibrate import calibrate
from mpsearch.quantize.capabilities import Capabilities, QuantizerConfig, Scheme
from mpsearch.quantize.context import QuantizationContext
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.scales import Scales
from tests import forked

ROOT = Path(__file__).parent.parent
MPSEARCH = [sys.executable, "-c", f"import sys; sys.path[0] = {str(ROOT)!r}; from tests.scripted import main; main()"]
CAMVID = {"shape": [1, 3, 352, 480], "mean": list(MEAN), "std": list(STD)}


def able(backend, fp16, configs):
    return Capabilities(backend, fp16, configs, backend.default_options)


CPU = able(CpuBackend(), False, {("int8", k): QuantizerConfig() for k in KINDS if k != "transposed conv"})
GPU = able(
    QdqBackend(Scheme()),
    True,
    {(p, k): QuantizerConfig("fp16" if "conv" in k else "fp32") for k in KINDS for p in ("int8", "fp8")},
)
OLD_PARSER = Scheme(weakly_typed=True, opset=17, missing=frozenset({"HardSwish", "LayerNormalization"}))
WEAK, BY_LAYERS = (
    able(backend, True, {("int8", k): QuantizerConfig("fp16") for k in KINDS})
    for backend in (QdqBackend(OLD_PARSER), LayerApiBackend(replace(OLD_PARSER, exact_pixels=False)))
)
needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")


def cli(*arguments, **options):
    command = [*MPSEARCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options) if options else forked.run(command)


def start(path, prelude="", **options):
    """A run in the background. `prelude` is Python that its process runs first."""
    *python, code = MPSEARCH
    command = [*python, code.removesuffix("main()") + prelude + "main()", "run", path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def wait_for(process, words):
    assert any(words in line for line in iter(process.stdout.readline, ""))


def parse(signature, body, opset=17, seed=0, **weights):
    """A model from ONNX text. A weight given as a shape is filled with random numbers."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> test {signature} {{ {body} }}')
    random = np.random.default_rng(seed)
    for name, given in weights.items():
        if isinstance(given, tuple):
            given = (random.normal(size=given) / np.sqrt(np.prod(given[1:]) or 1)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(given), name))
    for output in model.graph.output:
        if not output.type.tensor_type.shape.dim:
            output.type.tensor_type.ClearField("shape")
    return model


def execute(model, feed, *, optimize=True):
    """The outputs by ONNX Runtime alone."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(content, options).run(None, feed)


def laid_out(model, capabilities, items=None, inputs=(), settings=None, held=()):
    """The model prepared, rewritten and calibrated, and its first batch."""
    settings, scheme = settings or Calibration(), capabilities.policy.scheme
    resolved = resolve_inputs(model, [Input.model_validate(entry) for entry in inputs])
    if items is None:
        random = np.random.default_rng(1)
        items = [{e.name: random.normal(size=e.shape.opt).astype(e.dtype) for e in resolved} for _ in range(8)]
    with tempfile.TemporaryDirectory() as scratch:
        samples = spool(items, resolved, Path(scratch, "samples"))
        feed = samples.feed(samples.batches(range(len(samples)))[0])
        plain, known = prepare(model, resolved, feed)
        network = rewrite(plain, held, feed, run_fp32(plain, feed))
        table = calibrate(network, samples, range(len(samples)), settings, known, paired=scheme.bounded_pairs)
    scales = Scales(equalize(network, table.gains), table, settings, scheme)
    return QuantizationContext(scales, capabilities, held), feed


def write(context, plan):
    return context.capabilities.policy.write(context, plan)


def spec_of(context, plan):
    return context.capabilities.policy.lower(context, plan)


def everywhere(context, precision):
    return {name: "fp32" if context.obstacle(name, precision) else precision for name in context.network.layers}


def random_plan(context, seed, precisions=("fp32", "fp16", "int8", "int8")):
    random = np.random.default_rng(seed)
    options = {name: [p for p in precisions if not context.obstacle(name, p)] for name in context.network.layers}
    return {name: str(random.choice(possible or ["fp32"])) for name, possible in options.items()}


def demo_tensor(path):
    pixels = (np.asarray(Image.open(path)) / 255 - MEAN) / STD
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def few_images(demo, count=12):
    return [np.asarray(Image.open(path)) for path in sorted((demo.parent / "images").iterdir())[:count]]
