"""Turns a run's measurements into its summary."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from mpsearch import __version__
from mpsearch.data import score
from mpsearch.data.metrics import AGAINST_FP32, FP32_AGAINST_MASKS, MeanIoU, parts
from mpsearch.data.outputs import UNKNOWN_CLASSES
from mpsearch.data.score import Loss
from mpsearch.data.split import Split, blocks
from mpsearch.files import FORMAT_VERSION
from mpsearch.model.inputs import Shape
from mpsearch.plan import Plan, Precision
from mpsearch.report import explain, pictures
from mpsearch.report.summary import Summary
from mpsearch.search.budget import Budget
from mpsearch.search.predict import Structure
from mpsearch.search.trial import Trial, front
from mpsearch.search.verify import Checked, Outcome
from mpsearch.targets.attribution import attribute
from mpsearch.targets.base import RuntimeInfo
from mpsearch.targets.bench import Latency
from mpsearch.task import Task


@dataclass(frozen=True)
class Searched:
    trials: Sequence[Trial] = ()
    structure: Structure | None = None  # if the search got as far as measuring sensitivities
    anchor_ms: float = 0.0
    pins: Mapping[str, Precision] = field(default_factory=dict)
    stopped: str | None = None
    request: str | None = None  # a digest of what was asked, if there is nothing left to do for it


@dataclass(frozen=True)
class Record:
    """What a search or a build found. A build has searched nothing, and one that could not be run has no task."""

    model: str
    model_sha256: str
    runtime: RuntimeInfo
    why_target: str
    outcome: Outcome
    started: float
    task: Task | None = None
    split: Split | None = None
    budget: Budget | None = None
    searched: Searched = field(default_factory=Searched)
    unchecked: str | None = None  # why accuracy was not measured
    notes: Sequence[str] = ()


def _figures(latency: Latency | None, loss: Loss | None, scale: float = 1.0) -> dict[str, Any]:
    return {
        "latency_ms": latency and latency.ms * scale,
        "latency_interval_ms": latency and [latency.low * scale, latency.high * scale],
        "miou_loss": loss and loss.value,
        "loss_interval": loss and [loss.low, loss.high],
        "label_free_loss": loss and loss.label_free,
        "loss_with_masks": loss and loss.with_masks,
        "worst_class_loss": loss and loss.worst_class,
        "any_class_loss": loss and max(loss.any_class, loss.worst_class),
        "class_share_lost": loss and loss.class_share,
        "values_loss": loss and loss.values,
        "loss_by_output": loss and loss.outputs,
        "images": loss and loss.images,
    }


def _accuracy(loss: Loss) -> dict[str, Any]:
    return {key: value for key, value in _figures(None, loss).items() if "latency" not in key}


def _checked(result: Checked) -> dict[str, Any]:
    return {
        "name": result.candidate.name,
        **_figures(result.latency, result.loss),
        "held_out": result.held_out and _accuracy(result.held_out),
        "at_ends": {end: _accuracy(loss) for end, loss in result.at_ends.items()},
        "layers": result.candidate.plan.counts(),
        "error": result.error,
    }


def _trials(record: Record) -> list[dict[str, Any]]:
    """Trials were timed as ratios to FP32, and are restated on the final timing's scale."""
    fp32 = record.outcome.plain["fp32"].latency if record.searched.trials else None
    scale = fp32.ms / record.searched.anchor_ms if fp32 else 1.0
    best = {trial.number for trial in front(record.searched.trials)}
    return [
        {
            "number": trial.number,
            "purpose": trial.purpose,
            **(_figures(m.latency, m.loss, scale) if (m := trial.measurement) else _figures(None, None)),
            "within_budget": bool(record.budget and trial.passes(record.budget)),
            "on_front": trial.number in best,
            "stopped_early": bool(m and m.stopped_early),
            "fell_back": sum(trial.plan[name] != built for name, built in m.profile.built.items()) if m else 0,
            "layers": trial.plan.counts(),
            **trial.times,
            "error": trial.error,
        }
        for trial in record.searched.trials
    ]


def _classes(metric: MeanIoU, tallies: np.ndarray) -> tuple[list[dict[str, Any]], float | None]:
    """A row for each class that occurs, and FP32's own mIoU if there are masks."""
    sums = score.resampled(tallies, blocks(len(tallies)))
    rows, own = [], []
    for number, output in enumerate(metric.outputs):
        masks = output.name in metric.class_tables
        scored, before, after = metric.class_iou(sums, number, masks=masks)
        counts = sums[0, number, FP32_AGAINST_MASKS if masks else AGAINST_FP32]
        if masks:
            own.append(score.miou(counts))
        for label in np.flatnonzero(
            counts[1:].any(0) if metric.classes == UNKNOWN_CLASSES else np.ones(output.classes)
        ):
            row = {
                "output": output.name,
                "class": int(label),
                "pixels": int(counts[1, label]),
                "scored": bool(scored[label]),
            }
            if row["pixels"]:
                losses = before[:, label] - after[:, label]
                row |= {"fp32_iou": before[0, label], "iou": after[0, label], "loss": losses[0]}
                row["loss_interval"] = np.nanquantile(losses[1:], [0.025, 0.975]).tolist()
            rows.append(row)
    return rows, float(np.mean(own)) if own else None


def _shapes_checked(task: Task) -> dict[str, dict[str, Shape]]:
    """Each input's shape at opt, and at those ends of a range that were held to the budget."""
    tasks = {"opt": task, **task.ends}
    return {end: {entry.name: entry.shape.opt for entry in own.samples.inputs} for end, own in tasks.items()}


def describe(record: Record) -> Summary:
    winner, plain, task = record.outcome.winner, record.outcome.plain, record.task
    layout, plan = winner.candidate.layout, winner.candidate.plan
    profile = attribute(winner.kernels, layout, winner.latency.ms if winner.latency else None)
    built = {name: profile.built.get(name, precision) for name, precision in plan.items()}
    metric = task.metric if task and not record.unchecked else None
    classes: list[dict[str, Any]] = []
    miou = None
    for part, tallies in parts(metric, winner.tallies) if metric and winner.tallies is not None else ():
        if isinstance(part, MeanIoU):
            classes, miou = _classes(part, tallies)
    reference = (
        plain.get("fp16")
        if record.runtime.target == "tensorrt" and "fp16" in plain and plain["fp16"].latency
        else plain.get("fp32")
    )
    speedup = None
    if reference and reference.latency and winner.latency:
        theirs, ours = reference.latency, winner.latency
        speedup = {
            "over": reference.candidate.name,
            "ratio": theirs.ms / ours.ms,
            "interval": [theirs.low / ours.high, theirs.high / ours.low],
        }
    within = record.budget and winner.loss and all(record.budget.used(loss, 0) <= 1 for loss in winner.losses)
    reasons = explain.LayerReasons(
        record.searched.structure, record.searched.trials, record.budget, record.searched.pins, plan
    )
    total = sum(kernel.ms or 0 for kernel in winner.kernels) or 1
    return {
        "format_version": FORMAT_VERSION,
        "mpsearch_version": __version__,
        "model": record.model,
        "model_sha256": record.model_sha256,
        "target": record.runtime.target,
        "runtime": asdict(record.runtime) | {"chosen": record.why_target},
        "seconds": time.monotonic() - record.started,
        "inputs": {
            entry.name: entry.shape.model_dump() | {"dtype": entry.dtype.name} for entry in layout.network.inputs
        },
        "shapes_checked": _shapes_checked(task) if task and metric else {},
        "loss": metric and metric.name,
        "budget": record.budget and asdict(record.budget),
        "checked": not record.unchecked,
        "unchecked": record.unchecked,
        "within_budget": within,
        "baseline": (_checked(plain["fp32"]) if plain else _figures(None, None)) | {"miou": miou},
        "fp16": _checked(plain["fp16"]) if "fp16" in plain else None,
        "best": _checked(winner)
        | {
            "trial": winner.candidate.trial,
            "layers": Plan(built).counts(),
            "layers_asked": plan.counts(),
            "speedup": speedup,
            "error_across_shapes": dict(winner.range_errors),
            "conversions_ms": profile.conversions_ms if winner.kernels else None,
        },
        "rejected": [_checked(result) for result in record.outcome.rejected],
        "findings": [
            *record.notes,
            *(
                f"{r.candidate.name.capitalize()} failed in the final check, so run again: {r.error}"
                for r in record.outcome.failed_trials
            ),
            *explain.findings(record.searched.structure, record.searched.trials, record.budget, plan, built),
        ],
        "stopped": record.searched.stopped,
        "request": record.searched.request,
        "options": sorted(layout.rules.options),
        "layers": [
            {
                "name": name,
                "op": layout.network.layers[name].op,
                "asked": precision,
                "built": profile.built.get(name),
                "ms": profile.ms.get(name),
            }
            | reasons.of(name)
            for name, precision in plan.items()
        ],
        "classes": classes,
        "conversions": [
            {"name": k.name, "op": k.op, "from": list(k.inputs), "to": list(k.outputs), "share": (k.ms or 0) / total}
            for k in winner.kernels
            if k.conversion
        ],
        "trials": _trials(record),
        "held_out_images": [task.samples.digests[i] for i in record.split.held_out] if task and record.split else [],
        "worst_images": pictures.worst_images(metric, winner.worst_masks) if isinstance(metric, MeanIoU) else [],
    }
