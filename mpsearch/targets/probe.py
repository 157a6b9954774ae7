"""Finds out which precisions work on a runtime, by building tiny graphs and checking their numbers."""

import json
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch import __version__
from mpsearch.data.samples import spool
from mpsearch.errors import BuildError
from mpsearch.experiment import Calibration
from mpsearch.files import CACHE, digest, write_whole
from mpsearch.model import weights
from mpsearch.model.inputs import resolve_inputs
from mpsearch.model.network import Feed, Network, annotate
from mpsearch.model.prepare import OPSET, relative_error, run_fp32
from mpsearch.model.prequantized import KnownScales
from mpsearch.model.weights import Kind
from mpsearch.plan import EIGHT_BIT, Precision
from mpsearch.quantize.calibrate import calibrate
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.rules import Form, Rules, default_options
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import Table
from mpsearch.targets import jobs
from mpsearch.targets.attribution import attribute
from mpsearch.targets.base import Blueprint
from mpsearch.targets.bench import Bench
from mpsearch.targets.blueprint import make_blueprint

KINDS: tuple[Kind, ...] = get_args(Kind)
WORKS = "works"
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


@dataclass(frozen=True)
class Finding:
    precision: Precision
    kind: Kind
    form: Form
    verdict: str


def _forms(bench: Bench, precision: Precision, kind: Kind) -> list[Form]:
    """The best first."""
    if precision not in EIGHT_BIT:
        return [Form()]
    if bench.features.dialect.precisions != "graph":  # the builder then picks the float type around an INT8 layer
        return [Form("fp16"), Form("fp32")] if precision == "int8" else []
    if bench.info.target == "onnxruntime":
        return [Form()] if precision == "int8" else []
    if precision == "fp8" and kind in ("grouped conv", "transposed conv"):
        return []
    return [Form("fp16"), Form("fp32")] + [Form("fp16", per_channel=False)] * (kind == "conv")


@cache
def _tiny(kind: Kind) -> tuple[Network, Table, Feed, np.ndarray]:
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


def _blueprint(bench: Bench, precision: Precision, kind: Kind, form: Form) -> tuple[Layout, Blueprint]:
    network, table, *_ = _tiny(kind)
    unsigned = bench.info.target == "onnxruntime"
    rules = Rules(
        unsigned, True, {(precision, kind): form} if precision in EIGHT_BIT else {}, dialect=bench.features.dialect
    )
    layout = Layout(Scales(network, table, SETTINGS, unsigned=unsigned), rules)
    return layout, make_blueprint(layout, dict.fromkeys(network.layers, precision))


def try_form(bench: Bench, precision: Precision, kind: Kind, form: Form) -> str:
    (layout, blueprint), (*_, feed, expected) = _blueprint(bench, precision, kind, form), _tiny(kind)
    try:
        with bench.build(blueprint, f"a test of {precision.upper()} {kind} layers") as engine:
            error = relative_error(engine.do(jobs.run, feed)["y"], expected)
            built = set(
                attribute(engine.do(jobs.kernels, feed if layout.rules.unsigned else None), layout).built.values()
            )
    except BuildError as failure:
        return f"fails: {failure}"
    if not error <= TOLERANCE[precision]:
        return f"wrong: {'not finite' if np.isinf(error) else f'off by {error:.1%}'}"
    if precision == "fp16" and layout.rules.dialect.precisions == "flags":
        return WORKS  # the builder is free to pick FP32, and may for a graph this small
    return f"falls back to {built.pop().upper()}" if built and precision not in built else WORKS


def survey(bench: Bench) -> Iterator[Finding]:
    """Every form, tried afresh. Later runs take up what this finds."""
    _cache_file(bench).unlink(missing_ok=True)
    pairs: list[tuple[Precision, Kind]] = [("fp32", "conv"), ("fp16", "conv")]
    for precision, kind in pairs + [(precision, kind) for precision in EIGHT_BIT for kind in KINDS]:
        for form in _forms(bench, precision, kind):
            yield Finding(precision, kind, form, try_form(bench, precision, kind, form))


def _cache_file(bench: Bench) -> Path:
    return CACHE / f"probe-{digest(str(bench.info))[:16]}.json"


def _key(bench: Bench, precision: Precision, kind: Kind, form: Form) -> str:
    """A verdict is on one very graph, so a change in how graphs are written asks again."""
    blueprint = _blueprint(bench, precision, kind, form)[1]
    return f"{precision} {kind}, {form}, {digest(__version__, blueprint.model, blueprint.tf32)[:12]}"


def find_rules(bench: Bench, network: Network, precisions: Collection[Precision]) -> Rules:
    """Probes only the kinds of layer that the network has. GPU builds are slow, so their verdicts are cached."""
    unsigned, path = bench.info.target == "onnxruntime", _cache_file(bench)
    verdicts = json.loads(path.read_bytes()) if path.is_file() else {}

    def works(precision: Precision, kind: Kind, form: Form) -> bool:
        if not bench.info.can_run:  # nothing can be checked, so take the forms that have been seen to be right
            return form.float_type == ("fp16" if precision in EIGHT_BIT and "conv" in kind else "fp32")
        if (key := _key(bench, precision, kind, form)) not in verdicts:
            verdicts[key] = try_form(bench, precision, kind, form)
            if not unsigned:
                write_whole(path, json.dumps(verdicts, indent=1))
        return verdicts[key] == WORKS

    present = {weights.kind(node) for node in network.layers.values()}
    forms = {
        (precision, kind): form
        for precision in EIGHT_BIT
        for kind in KINDS
        if precision in precisions and kind in present
        if (form := next((form for form in _forms(bench, precision, kind) if works(precision, kind, form)), None))
    }
    fp16 = works("fp16", "conv", Form())
    return Rules(
        unsigned,
        fp16,
        forms,
        default_options(unsigned=unsigned),
        bench.features.dialect,
        frozenset(EIGHT_BIT) - set(precisions),
    )
