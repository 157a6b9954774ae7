"""What each idea is worth: the all-INT8 plan's loss and latency with one of them taken away. Also the loss of the
all-INT8 TensorRT graph beside ModelOpt's, both run on ONNX Runtime."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import common
import onnx
import others
import referee
from compare import make_peer

from mpsearch.backends.backend import Backend
from mpsearch.backends.onnxruntime.backend import CpuBackend
from mpsearch.backends.tensorrt.backend import QdqBackend
from mpsearch.config import yamlfile
from mpsearch.config.experiment import Calibration, Experiment
from mpsearch.data.split import Split
from mpsearch.evaluate.probe import KINDS
from mpsearch.evaluate.task import Task, load_task
from mpsearch.files import device_lock
from mpsearch.graph.network import Network
from mpsearch.graph.rewrite import rewrite
from mpsearch.graph.source import load_source
from mpsearch.quantize.calibrate import calibrate
from mpsearch.quantize.capabilities import UNFOLD_SKIPS, Capabilities, QuantizerConfig, Scheme
from mpsearch.quantize.context import QuantizationContext
from mpsearch.quantize.equalize import equalize
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import CalibrationTable

T = TypeVar("T")
CPU, TENSORRT = (
    Capabilities(backend, False, {("int8", k): QuantizerConfig() for k in KINDS}, backend.default_options)
    for backend in (CpuBackend(), QdqBackend(Scheme()))
)


def all_int8(network: Network, table: CalibrationTable, capabilities: Capabilities, method: str = "error") -> bytes:
    backend = capabilities.policy
    scales = Scales(equalize(network, table.gains), table, Calibration(method=method), backend.scheme)
    return backend.lower(QuantizationContext(scales, capabilities), dict.fromkeys(network.layers, "int8")).model


def task_of(settings: dict[str, Any], scratch: Path) -> Task:
    experiment = yamlfile.validate(settings, Experiment, base=Path(), where=scratch.name)
    return load_task(experiment, load_source(experiment.model), scratch)


def table_of(task: Task, network: Network, *, paired: bool = True, **settings: bool) -> CalibrationTable:
    samples, indices = task.calibration_set(Split(list(range(len(task.samples))), []))
    return calibrate(network, samples, indices, Calibration(**settings), task.known, paired=paired)


def turned_over(make: Callable[[frozenset[str]], T], backend: Backend) -> tuple[T, dict[str, T]]:
    """What `make` gives for the default options, and for each option turned over that changes it."""
    usual = backend.default_options
    default, changed = make(usual), {}
    for option in backend.options:
        if (other := make(usual ^ {option})) != default:
            changed[f"{'no' if option in usual else 'with'} {option}"] = other
    return default, changed


def latencies(task: Task, network: Network, table: CalibrationTable) -> dict[str, float]:
    full, changed = turned_over(lambda chosen: all_int8(network, table, replace(CPU, options=chosen)), CPU.policy)
    unrewritten = all_int8(task.prepared, table_of(task, task.prepared, correct_weights=False), CPU)
    models = {"everything": full, "no rewrites": unrewritten} | changed
    with device_lock("cpu"):
        return referee.latencies(models, rounds=15, feed=task.feed)


def losses(name: str, task: Task, network: Network, table: CalibrationTable) -> dict[str, float]:
    models = {
        "everything": all_int8(network, table, CPU),
        "no equalizing": all_int8(network, table_of(task, network, equalize=False), CPU),
        "no weight correction": all_int8(network, table_of(task, network, correct_weights=False), CPU),
        "no exact pixels": all_int8(network, table_of(task, network, exact_pixels=False), CPU),
        **{f"{method} ranges": all_int8(network, table, CPU, method) for method in ("minmax", "percentile", "entropy")},
        "TensorRT graph": all_int8(network, unpaired := table_of(task, network, paired=False), TENSORRT),
    }
    unfolded = all_int8(network, unpaired, replace(TENSORRT, options=TENSORRT.options | {UNFOLD_SKIPS}))
    if unfolded != models["TensorRT graph"]:
        models["TensorRT graph, skips unfolded"] = unfolded
    for method in ("entropy", "max") if "MODELOPT_PYTHON" in os.environ and name in referee.MODELS else ():
        path, _ = make_peer(f"modelopt-{method}", name, os.environ["MODELOPT_PYTHON"])
        models[f"ModelOpt {method}"] = onnx.load(path).SerializeToString()
    paths = referee.files("images")[::3]
    reference = referee.predict(task.experiment.model, paths)
    return {key: 1 - referee.agreement(reference, referee.predict(model, paths)) for key, model in models.items()}


def main() -> None:
    results = {}
    experiments = {name: common.camvid(name, masks=False) for name in referee.MODELS} | others.experiments()
    for name, settings in experiments.items():
        with tempfile.TemporaryDirectory() as scratch:
            task = task_of(settings, Path(scratch))
            network = rewrite(task.prepared, (), task.feed, task.dataset.fp32)
            table = table_of(task, network)
            results[name] = {"ms": latencies(task, network, table)}
            if name in (*referee.MODELS, "dinov2"):
                results[name]["label_free_loss"] = losses(name, task, network, table)
    common.publish("ablation", results)
