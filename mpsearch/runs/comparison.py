"""Two runs or builds side by side."""

import os
from pathlib import Path
from typing import Any

from mpsearch.report.summary import Summary, read_summary


def _side(folder: Path, summary: Summary) -> dict[str, Any]:
    best = summary.best
    return {
        "folder": str(folder),
        "model": summary.model,
        "runtime": "{library} {version} on {device}".format(**summary.runtime.model_dump()),
        "latency_ms": best.latency_ms,
        "fp32_latency_ms": summary.baseline.latency_ms,
        "metric": summary.loss,
        "fp32_score": summary.baseline.miou if summary.baseline.score is None else summary.baseline.score,
        "score": best.score,
        "loss": best.miou_loss,
        "held_out_loss": best.held_out and best.held_out.miou_loss,
        "within_budget": summary.within_budget,
        "layers": best.layers,
    }


def _changed_layers(first: Summary, second: Summary) -> list[dict[str, Any]]:
    """By name, or by position where the same layers have been renumbered. One that a side lacks has None there."""
    ours, theirs = ({row.name: row.built or row.asked for row in side.layers} for side in (first, second))
    if ours.keys() != theirs.keys() and [row.op for row in first.layers] == [row.op for row in second.layers]:
        ours = dict(zip(theirs, ours.values(), strict=True))
    pairs = {name: [ours.get(name), theirs.get(name)] for name in ours | theirs}
    return [{"name": name, "precision": pair} for name, pair in pairs.items() if pair[0] != pair[1]]


def _classes(first: Summary, second: Summary) -> list[dict[str, Any]]:
    rows: dict[tuple[int, int], dict[str, Any]] = {}
    for side, summary in enumerate((first, second)):
        outputs = list(dict.fromkeys(row.output for row in summary.classes))
        for row in summary.classes:
            own = rows.setdefault((outputs.index(row.output), row.label), {"name": None, "iou": [None, None]})
            own |= {"output": row.output, "class": row.label, "name": row.name or own["name"]}
            own["iou"][side] = row.iou
    return list(rows.values())


def _notes(first: Summary, second: Summary) -> list[str]:
    same_data = first.data_digest == second.data_digest
    if None in (first.data_digest, second.data_digest):  # version 0.1 kept only what it held out
        same_data = (first.held_out_images, first.best.images) == (second.held_out_images, second.best.images)
    shapes = [[entry.opt for entry in side.inputs.values()] for side in (first, second)]
    checked = first.checked and second.checked
    facts = {
        "The devices differ, so the latencies do not compare.": first.runtime.device != second.runtime.device,
        "The runtimes differ.": len({(side.runtime.library, side.runtime.version) for side in (first, second)}) > 1,
        "The input shapes differ, so the latencies do not compare.": shapes[0] != shapes[1],
        "The metrics differ, so the scores do not compare.": checked and first.loss != second.loss,
        "The data differ (images, labels, preprocessing or the metric's code), so the scores do not compare.": checked
        and not same_data,
        "Accuracy was not checked for both.": not checked,
        "The models' weights or layers differ.": first.model_sha256 != second.model_sha256,
    }
    return [note for note, holds in facts.items() if holds]


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> dict[str, Any]:
    """`runs` has each one's figures, and `classes` and `changed_layers` a pair of values in each row. `notes` says
    what else differs."""
    folders = Path(first), Path(second)
    ours, theirs = map(read_summary, folders)
    return {
        "runs": list(map(_side, folders, (ours, theirs))),
        "classes": _classes(ours, theirs),
        "changed_layers": _changed_layers(ours, theirs),
        "notes": _notes(ours, theirs),
    }
