"""The short answer, in words and as a table. The terminal, the notebook and the report all show these."""

import shlex
from collections.abc import Mapping, Sequence

from mpsearch.config.plan import EIGHT_BIT, describe
from mpsearch.errors import first_few
from mpsearch.evaluate.budget import shown
from mpsearch.files import PLAN
from mpsearch.report.summary import Accuracy, Measured, Summary
from mpsearch.search.states import Purpose


def headline(summary: Summary) -> str:
    best = summary.best
    parts = [f"{describe(best.layers)} layers"]
    if best.latency_interval_ms:
        low, high = best.latency_interval_ms
        parts.append(f"{best.latency_ms:.4g} ms ({low:.4g} to {high:.4g})")
    if speedup := best.speedup:
        low, high = speedup.interval
        same = best.name == speedup.over
        parts.append(
            f"the {speedup.over} build itself"
            if same
            else f"{speedup.ratio:.2f}x the speed of {speedup.over} ({low:.2f} to {high:.2f})"
        )
    return ", ".join(parts) + "."


def trip(summary: Summary) -> str:
    """Empty where there are no copies to wait for."""
    best = summary.best
    if best.host_to_host_ms is None:
        return ""
    text = f"From host memory to host memory it takes {best.host_to_host_ms:.4g} ms, with page-locked buffers."
    if savings := best.export_savings_ms:
        text += f" With `export: {{{', '.join(savings)}}}`, its copies would take {sum(savings.values()):.3g} ms less."
    return text


def accuracy(summary: Summary) -> str:
    best, budget = summary.best, summary.budget
    if budget is None:
        return f"Unchecked: {summary.unchecked}."

    def figure(part: Accuracy, which: str) -> str:
        low, high = part.loss_interval or (0, 0)
        return f"{shown(part.miou_loss)} (95%: {shown(low)} to {shown(high)}) on {part.images} {which}"

    figures = [figure(best.held_out, "held-out images")] if best.held_out else []
    checked = [part for part in (best, best.held_out, *best.at_ends.values()) if part]
    text = f"The {summary.loss} is "
    text += " and ".join([*figures, figure(best, "images in all")])
    for end, part in best.at_ends.items():
        text += f", {shown(part.miou_loss)} at {_sizes(summary.shapes_checked[end])}"
    if best.score is not None and summary.baseline.score is not None:
        text = f"{summary.score_name} goes from FP32's {summary.baseline.score:.4f} to {best.score:.4f}. {text}"
    slow = not budget.fast_enough(best.latency_ms or 0)
    if budget.loss is None:
        text += "." if summary.within_budget or slow else ", and the result is OVER one of the budget's limits."
    elif any((part.miou_loss or 0) > budget.loss for part in checked):
        text += f", OVER the budget of {budget.loss:g}."
    elif summary.within_budget or slow:
        text += f", within the budget of {budget.loss:g}."
    else:
        text += f", of the {budget.loss:g} allowed, but the result is OVER the budget in another of its limits."
    if budget.latency_ms and (ms := best.latency_ms):
        over = ms - budget.latency_ms
        miss = f"OVER the {budget.latency_ms:g} ms allowed by {over:.3g} ms ({over / budget.latency_ms:.0%})"
        text += f" It takes {ms:.4g} ms, " + (f"{miss}." if slow else f"within the {budget.latency_ms:g} ms allowed.")
    text += _coverage(summary)
    if budget.class_loss is not None:
        worst = max(part.any_class_loss or part.worst_class_loss or 0 for part in checked)
        text += f" The worst class loses {worst:.4f} of the {budget.class_loss:g} allowed."
    if budget.class_share is not None:
        kept = 1 - max(part.class_share_lost or 0 for part in checked)
        lost = {
            row.title: (row.loss or 0) / row.fp32_iou
            for row in summary.classes
            if row.name and row.scored and row.fp32_iou
        }
        which = f" ({max(lost, key=lost.__getitem__)})" if lost and max(lost.values()) > 0 else ""
        text += f" The weakest class{which} keeps {kept:.2f} of its FP32 IoU"
        text += f", and needs {1 - budget.class_share:.2f}."
    if budget.values is not None:
        worst = max(part.values_loss or 0 for part in checked)
        text += f" The outputs that are values are off by {worst:.4f} of the {budget.values:g} allowed."
    if best.loss_with_masks is not None and best.label_free_loss is not None:
        text += f" Label-free loss: {best.label_free_loss:.4f}."
    if left_out := [row.title for row in summary.classes if not row.scored]:
        text += f" Classes left out of the mean for having next to no pixels: {first_few(left_out, 24)}."
    return text


def next_steps(summary: Summary, plan: str = PLAN) -> list[tuple[str, str | None]]:
    """Each with its command, if it has one."""
    command = f"mpsearch build {shlex.quote(plan)} --trial "
    return [
        (row.text, None if row.trial is None else f"{command}{row.trial} --output trial-{row.trial}")
        for row in summary.advice
    ]


def _sizes(shapes: Mapping[str, Sequence[int]]) -> str:
    return " and ".join("x".join(map(str, shape)) for shape in shapes.values())


def _coverage(summary: Summary) -> str:
    """The part of a shape range that the verdict holds for."""
    checked = summary.shapes_checked
    ends = ("min", "max")
    asked = [_sizes({name: getattr(entry, end) for name, entry in summary.inputs.items()}) for end in ends]
    if not checked or asked[0] == asked[1]:
        return ""
    covered = [_sizes(checked.get(end, checked["opt"])) for end in ends]
    text = f" This covers inputs from {covered[0]} to {covered[1]}"
    if left_out := [size for size in asked if size not in covered]:
        text += f", since FP32 itself makes no sense at {' or '.join(left_out)}"
    return text + "."


def table(summary: Summary) -> list[list[str]]:
    """A heading, then FP32, FP16, the uniform 8-bit plans and the best."""
    trials = {trial.why: trial for trial in summary.trials}
    rows: dict[str, Measured | None] = {"FP32": summary.baseline, "FP16": summary.fp16}
    for precision in EIGHT_BIT if trials else ():
        if (purpose := Purpose.uniform(precision)) in trials or precision == "int8":
            rows[str(purpose)] = trials.get(purpose)
    rows["best" if trials else "this plan"] = summary.best
    lines, fp32 = (
        [["Plan", "Latency", "Speed-up over FP32", summary.loss or "Loss", "Layers"]],
        summary.baseline.latency_ms,
    )
    for name, row in rows.items():
        if row and row.layers:
            ms, loss = row.latency_ms, row.miou_loss
            cell = "failed" if row.error else "unchecked" if loss is None else shown(loss)
            if row.images and row.images != summary.best.images:
                cell += f" on {row.images} images"
            ratio = f"{fp32 / ms:.2f}x" if ms and fp32 else "-"
            lines.append([name, f"{ms:.4g} ms" if ms else "-", ratio, cell, describe(row.layers)])
        elif fp32 is not None:
            lines.append([name, "-", "-", "-", "not available here"])
    return lines
