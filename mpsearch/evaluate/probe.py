"""Finds out which precisions work on a runtime, by building tiny graphs and checking their numbers."""

import itertools
import json
import logging
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch import __version__
from mpsearch.backends.interface import BuildSpec
from mpsearch.config.experiment import Calibration
from mpsearch.config.plan import EIGHT_BIT, Precision
from mpsearch.data.samples import spool
from mpsearch.errors import BuildError
from mpsearch.evaluate import jobs
from mpsearch.evaluate.attribution import attribute
from mpsearch.evaluate.worker import DeviceWorker
from mpsearch.files import CACHE, digest, write_whole
from mpsearch.graph import weights
from mpsearch.graph.inputs import resolve_inputs
from mpsearch.graph.network import Feed, Network, annotate
from mpsearch.graph.prepare import OPSET, relative_error, run_fp32
from mpsearch.graph.prequantized import KnownScales
from mpsearch.graph.weights import Kind
from mpsearch.quantize.calibrate import calibrate
from mpsearch.quantize.capabilities import Capabilities, QuantizerConfig
from mpsearch.quantize.context import QuantizationContext
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import CalibrationTable

logger = logging.getLogger(__name__)
KINDS: tuple[Kind, ...] = get_args(Kind)
TOLERANCE = {"fp32": 3e-3, "fp16": 0.01, "int8": 0.05, "fp8": 0.15}  # a GPU may multiply FP32 as TF32
SETTINGS = Calibration(method="minmax", equalize=False, correct_weights=False)
# Input shape, weight shape and nodes.
GRAPHS: dict[Kind, tuple[str, tuple[int, ...], str]] = {
    "conv": ("4,64,32,32", (64, 64, 3, 3), "a = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(a) y = Conv(r, v, b)"),
    "grouped conv": (
        "4,64,32,32",
        (64, 1, 3, 3),
        "a = Conv<group=64>(x, w, b) r = Relu(a) y = Conv<group=64>(r, v, b)",
    ),
    "transposed conv": ("4,64,16,16", (64, 64, 2, 2), "y = ConvTranspose<strides=[2,2]>(x, w, b)"),
    "matmul": ("4,512,64", (64, 64), "m = MatMul(x, w) a = Add(m, b) r = Relu(a) y = MatMul(r, v)"),
    "attention": ("4,2,128,64", (1,), "r = Sqrt(x) t = Transpose<perm=[0,1,3,2]>(r) y = MatMul(x, t)"),
}


class Verdict(str, Enum):
    WORKS = "works"
    FAILS = "fails:"
    WRONG = "wrong:"
    FALLS_BACK = "falls back to"


@dataclass(frozen=True)
class Finding:
    precision: Precision
    kind: Kind
    config: QuantizerConfig
    verdict: Verdict
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.verdict.value} {self.detail}".strip()


@cache
def _tiny(kind: Kind) -> tuple[Network, CalibrationTable, Feed, np.ndarray]:
    shape, kernel, body = GRAPHS[kind]
    header = f'<ir_version: 9, opset_import: ["": {OPSET}]> probe (float[{shape}] x) => (float y)'
    model, random = onnx.parser.parse_model(f"{header} {{ {body} }}"), np.random.default_rng(0)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for node in model.graph.node:
        node.name = f"layer_{node.output[0]}"
    for name in {name for node in model.graph.node for name in node.input} & {"w", "v", "b"}:
        # Full-scale weights bring out saturation, and unequal channels bring out a misread scale.
        sizes = np.moveaxis(
            random.uniform(0.02, 0.1, kernel[:1] + (1,) * (len(kernel) - 1)),
            0,
            int(kind in ("matmul", "transposed conv")),
        )
        values = random.normal(0, 0.1, 64) if name == "b" else random.choice([-1, 1], kernel) * sizes
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    network = annotate(gs.import_onnx(model), resolve_inputs(model, ()))
    feed = {"x": random.random(network.shapes["x"], np.float32)}
    with tempfile.TemporaryDirectory() as scratch:
        samples = spool([feed], network.inputs, Path(scratch, "samples"))
        table = calibrate(network, samples, range(len(samples)), SETTINGS, KnownScales())
    return network, table, feed, run_fp32(network, feed)["y"]


def _spec(
    worker: DeviceWorker, precision: Precision, kind: Kind, config: QuantizerConfig
) -> tuple[QuantizationContext, BuildSpec]:
    network, table, *_ = _tiny(kind)
    capabilities = Capabilities(worker.backend, True, {(precision, kind): config} if precision in EIGHT_BIT else {})
    context = QuantizationContext(Scales(network, table, SETTINGS, worker.backend.scheme), capabilities)
    return context, worker.backend.lower(context, dict.fromkeys(network.layers, precision))


def try_config(worker: DeviceWorker, precision: Precision, kind: Kind, config: QuantizerConfig) -> Finding:
    (context, spec), (*_, feed, expected) = _spec(worker, precision, kind, config), _tiny(kind)
    finding = partial(Finding, precision, kind, config)
    try:
        with worker.build(spec, f"a test of {precision.upper()} {kind} layers") as engine:
            error = relative_error(engine.do(jobs.run, feed)["y"], expected)
            kernels = engine.do(jobs.kernels, None if worker.provider.on_gpu else feed)
    except BuildError as failure:
        return finding(Verdict.FAILS, str(failure))
    if not error <= TOLERANCE[precision]:
        return finding(Verdict.WRONG, "not finite" if np.isinf(error) else f"off by {error:.1%}")
    built = set(attribute(kernels, context).built.values())
    # Without a constraint, a weakly typed builder is free to pick FP32, and may for a graph this small.
    free = precision == "fp16" and spec.layer_settings and not spec.layer_settings.precisions
    if built and precision not in built and not free:
        return finding(Verdict.FALLS_BACK, built.pop().upper())
    return finding(Verdict.WORKS)


def survey(worker: DeviceWorker) -> Iterator[Finding]:
    """Every config, tried afresh. Later runs take up what this finds."""
    _cache_file(worker).unlink(missing_ok=True)
    yield try_config(worker, "fp32", "conv", QuantizerConfig())
    yield try_config(worker, "fp16", "conv", QuantizerConfig())
    for precision, kind in itertools.product(EIGHT_BIT, KINDS):
        for config in worker.backend.configs(precision, kind):
            yield try_config(worker, precision, kind, config)


def _cache_file(worker: DeviceWorker) -> Path:
    return CACHE / f"probe-{digest(str(worker.info))[:16]}.json"


def _key(worker: DeviceWorker, precision: Precision, kind: Kind, config: QuantizerConfig) -> str:
    """A verdict is on one very graph, so a change in how graphs are written asks again."""
    spec = _spec(worker, precision, kind, config)[1]
    return f"{precision} {kind}, {config}, {digest(__version__, spec.model, spec.tf32)[:12]}"


def find_capabilities(worker: DeviceWorker, network: Network, precisions: Collection[Precision]) -> Capabilities:
    """Probes only the kinds of layer that the network has. GPU builds are slow, so their verdicts are cached."""
    backend, path = worker.backend, _cache_file(worker)
    verdicts = json.loads(path.read_bytes()) if path.is_file() else {}

    def works(precision: Precision, kind: Kind, config: QuantizerConfig) -> bool:
        if not worker.info.can_run:
            return backend.trusts(precision, kind, config)
        if (key := _key(worker, precision, kind, config)) not in verdicts:
            finding = try_config(worker, precision, kind, config)
            logger.debug("%s %s, %s: %s", precision, kind, config, finding)
            verdicts[key] = finding.verdict
            if worker.provider.on_gpu:
                write_whole(path, json.dumps(verdicts, indent=1))
        return verdicts[key] == Verdict.WORKS

    present, configs = {weights.kind(node) for node in network.layers.values()}, {}
    for precision, kind in itertools.product(EIGHT_BIT, KINDS):
        tried = backend.configs(precision, kind) if precision in precisions and kind in present else []
        if config := next(filter(partial(works, precision, kind), tried), None):
            configs[precision, kind] = config
    fp16, excluded = works("fp16", "conv", QuantizerConfig()), frozenset(EIGHT_BIT) - set(precisions)
    return Capabilities(backend, fp16, configs, backend.default_options, excluded)
