"""Turns a run's measurements into its summary."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mpsearch.config.plan import Plan, Precision
from mpsearch.data.split import Split
from mpsearch.evaluate.attribution import attribute
from mpsearch.evaluate.bootstrap import resamples
from mpsearch.evaluate.budget import Budget, Loss
from mpsearch.evaluate.task import Task
from mpsearch.evaluate.worker import DeviceWorker, Latency
from mpsearch.report import advice, explain, pictures
from mpsearch.report.summary import Summary, Weights
from mpsearch.search.predict import CostGraph
from mpsearch.search.states import Stop
from mpsearch.search.trial import Trial, front
from mpsearch.search.verify import Checked, Outcome


@dataclass(frozen=True)
class Searched:
    trials: Sequence[Trial] = ()
    cost_graph: CostGraph | None = None  # if the search got as far as measuring sensitivities
    baseline_ms: float = 0.0
    pins: Mapping[str, Precision] = field(default_factory=dict)
    stopped: Stop | None = None
    options: Sequence[str] | None = None
    request: str | None = None  # a digest of what was asked, if there is nothing left to do for it


@dataclass(frozen=True)
class Evidence:
    """What a search or a build found. A build has searched nothing, and one that could not be run has no task."""

    model: str
    model_sha256: str
    outcome: Outcome
    task: Task | None
    split: Split
    budget: Budget | None
    searched: Searched = field(default_factory=Searched)
    unchecked: str | None = None  # why accuracy was not measured
    notes: Sequence[str] = ()


def _figures(latency: Latency | None, loss: Loss | None, scale: float = 1.0) -> dict[str, Any]:
    return {
        "latency_ms": latency and latency.ms * scale,
        "latency_interval_ms": latency and [latency.low * scale, latency.high * scale],
        "miou_loss": loss and loss.value,
        "score": loss and loss.score,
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


def _checked(result: Checked) -> dict[str, Any]:
    return {
        "name": result.candidate.name,
        **_figures(result.latency, result.loss),
        "held_out": result.held_out and _figures(None, result.held_out),
        "at_ends": {end: _figures(None, loss) for end, loss in result.at_ends.items()},
        "layers": result.candidate.plan.counts(),
        "error": result.error,
    }


def _trials(evidence: Evidence) -> list[dict[str, Any]]:
    """Trials were timed as ratios to FP32, and are restated on the final timing's scale."""
    fp32 = evidence.outcome.plain["fp32"].latency if evidence.searched.trials else None
    scale = fp32.ms / evidence.searched.baseline_ms if fp32 else 1.0
    best = {trial.number for trial in front(evidence.searched.trials)}
    return [
        {
            "number": trial.number,
            "purpose": str(trial.purpose),
            **(_figures(m.latency, m.loss, scale) if (m := trial.measurement) else {}),
            "within_budget": bool(evidence.budget and trial.meets(evidence.budget)),
            "on_front": trial.number in best,
            "stopped_early": bool(m and m.stopped_early),
            "fell_back": sum(trial.plan[name] != built for name, built in m.profile.built.items()) if m else 0,
            "layers": trial.plan.counts(),
            **trial.times,
            "error": trial.error,
        }
        for trial in evidence.searched.trials
    ]


def _speedup(outcome: Outcome, baseline: Precision) -> dict[str, Any] | None:
    timed = (plain for precision in (baseline, "fp32") if (plain := outcome.plain.get(precision)) and plain.latency)
    if not ((plain := next(timed, None)) and (theirs := plain.latency) and (ours := outcome.winner.latency)):
        return None
    interval = theirs.low / ours.high, theirs.high / ours.low
    return {"over": plain.candidate.name, "ratio": theirs.ms / ours.ms, "interval": interval}


def _scored(task: Task, split: Split, outcome: Outcome) -> dict[str, Any]:
    metric, sizes = task.metric, {"opt": task, **task.ends}
    drawn = resamples(metric, range(len(task.samples)))
    return {
        "shapes_checked": {end: {e.name: e.shape.opt for e in own.samples.inputs} for end, own in sizes.items()},
        "loss": metric.name,
        "score_name": metric.score_name,
        "data_digest": task.data_digest,
        "classes": metric.class_rows(outcome.reference, outcome.winner.records, drawn),
        "held_out_images": [task.samples.digests[index] for index in split.held_out],
        "worst_images": pictures.worst_images(task.samples, outcome.winner.changes),
    }


def describe(evidence: Evidence, worker: DeviceWorker, why_target: str, started: float) -> Summary:
    outcome, searched, budget = evidence.outcome, evidence.searched, evidence.budget
    winner, plain = outcome.winner, outcome.plain
    context, plan = winner.candidate.context, winner.candidate.plan
    profile = attribute(winner.kernels, context, winner.latency.ms if winner.latency else None)
    built = {name: profile.built.get(name, precision) for name, precision in plan.items()}
    reasons = explain.LayerReasons(searched.cost_graph, searched.trials, budget, searched.pins, plan)
    total = sum(kernel.ms or 0 for kernel in winner.kernels) or 1
    fp32_score = winner.loss and winner.loss.fp32_score
    miou = fp32_score if evidence.task and evidence.task.metric.score_name == "mIoU" else None
    fields = {
        "model": evidence.model,
        "model_sha256": evidence.model_sha256,
        "target": worker.info.target,
        "runtime": asdict(worker.info) | {"chosen": why_target},
        "seconds": time.monotonic() - started,
        "inputs": {e.name: e.shape.model_dump() | {"dtype": e.dtype.name} for e in context.network.inputs},
        "takes_pixels": context.network.inputs[0].source is not None,
        "budget": budget,
        "checked": not evidence.unchecked,
        "unchecked": evidence.unchecked,
        "within_budget": budget and winner.meets(budget),
        "baseline": _checked(plain["fp32"]) | {"score": fp32_score, "miou": miou} if winner.loss else {},
        "fp16": _checked(plain["fp16"]) if "fp16" in plain else None,
        "best": {
            **_checked(winner),
            "trial": winner.candidate.trial,
            "layers": Plan(built).counts(),
            "layers_asked": plan.counts(),
            "speedup": _speedup(outcome, worker.backend.baseline),
            "error_across_shapes": winner.range_errors,
            "conversions_ms": profile.conversions_ms if winner.kernels else None,
            "host_to_host_ms": winner.trip and winner.trip.ms,
            "export_savings_ms": winner.trip.savings_ms if winner.trip else {},
        },
        "rejected": [_checked(result) for result in outcome.rejected],
        "findings": [
            *evidence.notes,
            *(
                f"{result.candidate.name.capitalize()} failed in the final check, so run again: {result.error}"
                for result in outcome.failed_trials
            ),
            *explain.findings(searched.cost_graph, searched.trials, budget, plan, built),
        ],
        "stopped": searched.stopped,
        "request": searched.request,
        "options": sorted(context.capabilities.options),
        "trial_options": searched.options,
        "weights": Weights.BOUNDED if context.scheme.bounded_pairs else Weights.FULL_RANGE,
        "layers": [
            {"name": name, "op": context.network.layers[name].op, "asked": precision}
            | {"built": profile.built.get(name), "ms": profile.ms.get(name), **reasons.of(name)}
            for name, precision in plan.items()
        ],
        "conversions": [
            {"name": k.name, "op": k.op, "from": k.inputs, "to": k.outputs, "share": (k.ms or 0) / total}
            for k in winner.kernels
            if k.conversion
        ],
        "trials": _trials(evidence),
    }
    summary = Summary.model_validate(
        fields | (_scored(evidence.task, evidence.split, outcome) if evidence.task else {})
    )
    if searched.trials and budget:
        summary.advice = advice.next_steps(summary, searched.trials, budget, reasons)
    return summary
