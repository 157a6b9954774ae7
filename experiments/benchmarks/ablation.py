"""What each idea is worth: the all-INT8 plan's loss and latency with one of them taken away. Also the loss of the
all-INT8 TensorRT graph beside ModelOpt's, both run on ONNX Runtime."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import common
import onnx
import referee
from compare import make_peer

from mpsearch import yamlfile
from mpsearch.experiment import Calibration, Experiment
from mpsearch.files import device_lock
from mpsearch.model.network import Network
from mpsearch.model.rewrite import rewrite
from mpsearch.model.source import load_source
from mpsearch.model.weights import Kind
from mpsearch.quantize.calibrate import calibrate
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.rules import CPU_OPTIONS, Form, Rules, default_options
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import Table
from mpsearch.quantize.write import write
from mpsearch.targets.probe import KINDS
from mpsearch.task import load_task

CPU, TENSORRT = (
    Rules(u, False, {("int8", k): Form() for k in KINDS}, default_options(unsigned=u)) for u in (True, False)
)
NO_VNNI = replace(CPU, forms=CPU.forms | {("int8", kind): Form(weight_limit=63) for kind in ("conv", "matmul")})


def all_int8(network: Network, table: Table, rules: Rules, method: str = "error") -> bytes:
    scales = Scales(equalize(network, table.gains), table, Calibration(method=method), unsigned=rules.unsigned)
    return write(Layout(scales, rules), dict.fromkeys(network.layers, "int8")).SerializeToString()


def one_model(name: str, scratch: Path) -> dict[str, Any]:
    experiment = yamlfile.validate(common.camvid(name, masks=False), Experiment, base=Path(), where=name)
    task = load_task(experiment, load_source(experiment.model), scratch)
    network = rewrite(task.plain, (), task.feed, task.fp32)

    def table_of(network: Network, images: int = 64, limits: Mapping[Kind, int] = {}, **settings: bool) -> Table:
        return calibrate(network, task.calibration, range(images), Calibration(**settings), task.known, limits)

    table = table_of(network)
    full = all_int8(network, table, CPU)
    noisier = {
        "everything": full,
        "no equalizing": all_int8(network, table_of(network, equalize=False), CPU),
        "no weight correction": all_int8(network, table_of(network, correct_weights=False), CPU),
        "no exact pixels": (rounded := all_int8(network, table_of(network, exact_pixels=False), CPU)),
        **{f"{method} ranges": all_int8(network, table, CPU, method) for method in ("minmax", "percentile", "entropy")},
        "7-bit weights": all_int8(network, table_of(network, limits=NO_VNNI.weight_limits), NO_VNNI),
        "7-bit weights, not corrected": all_int8(network, table, NO_VNNI),
        "TensorRT graph": all_int8(network, table, TENSORRT),
    }
    for method in ("entropy", "max") if "MODELOPT_PYTHON" in os.environ else ():
        noisier[f"ModelOpt {method}"] = onnx.load(
            make_peer(f"modelopt-{method}", name, os.environ["MODELOPT_PYTHON"])[0]
        ).SerializeToString()
    slower = {"everything": full, "no rewrites": all_int8(task.plain, table_of(task.plain, 4), CPU)}
    slower["no exact pixels"] = rounded
    for option in CPU_OPTIONS:
        if (model := all_int8(network, table, replace(CPU, options=CPU.options ^ {option}))) != full:
            slower[f"{'no' if option in CPU.options else 'with'} {option}"] = model

    paths = referee.files("images")[::3]
    reference = referee.predict(referee.source(name), paths)
    with device_lock("cpu"):
        times = referee.latencies(slower, rounds=15)
    return {
        "label_free_loss": {
            key: 1 - referee.agreement(reference, referee.predict(model, paths)) for key, model in noisier.items()
        },
        "ms": times,
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        results = {name: one_model(name, Path(scratch, name)) for name in referee.MODELS}
    common.publish("ablation", results)
