"""Tables for the command line. Users' names are printed as text, never as markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from mpsearch.config.plan import describe
from mpsearch.evaluate.budget import shown
from mpsearch.files import PLAN, REPORT
from mpsearch.report import text
from mpsearch.report.summary import read_summary

if TYPE_CHECKING:
    from mpsearch.backends.interface import Kernel
    from mpsearch.evaluate.probe import Finding


COMPARED = {
    "model": "Model",
    "runtime": "Runtime",
    "latency_ms": "Latency (ms)",
    "fp32_latency_ms": "FP32's latency (ms)",
    "metric": "Metric",
    "score": "Score",
    "fp32_score": "FP32's score",
    "loss": "Loss",
    "held_out_loss": "Loss on held-out images",
    "within_budget": "Within the budget",
    "layers": "Layers",
}


def _show(rows: Iterable[Sequence[str]]) -> None:
    heading, *body = rows
    table = Table(box=box.SIMPLE_HEAD)
    for title in heading:
        table.add_column(title, overflow="fold")
    for row in body:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 400  # piped into grep or a log, a row stays on one line
    console.print(table)


def show_result(folder: Path) -> None:
    summary = read_summary(folder)
    _show(text.table(summary))
    lines = f"{folder / summary.deployed}: {text.headline(summary)}", text.trip(summary), text.accuracy(summary)
    print(*filter(None, lines), sep="\n")
    steps = text.next_steps(summary, str(folder / PLAN))
    advice = [f"{said}\n    {command}" if command else said for said, command in steps]
    print(*summary.findings, *advice, f"Report: {folder / REPORT}", sep="\n")


def show_comparison(comparison: Mapping[str, Any]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, dict):
            return describe(value)
        return shown(value) if isinstance(value, float | None) else str(value)

    first, second = comparison["runs"]
    heading = [first["folder"], second["folder"]]
    _show([["", *heading], *([title, cell(first[key]), cell(second[key])] for key, title in COMPARED.items())])
    classes = [
        [row["output"], row["name"] or str(row["class"]), *map(cell, row["iou"])] for row in comparison["classes"]
    ]
    layers = [[row["name"], *(cell(p).upper() for p in row["precision"])] for row in comparison["changed_layers"]]
    if classes:
        _show([["Output", "IoU of class", *heading], *classes])
    if layers:
        _show([["Changed layer", *heading], *layers])
    print(*comparison["notes"] if layers else ["No layer's precision differs.", *comparison["notes"]], sep="\n")


def show_kernels(kernels: Sequence[Kernel], *, times: bool) -> None:
    total = sum(kernel.ms or 0 for kernel in kernels) or 1
    rows = [["Layer", "Type", "Inputs", "Weights", "Outputs", "Fused with", "Time"]]
    for kernel in kernels:
        first, *fused = (kernel.name,) if kernel.conversion or not kernel.sources else kernel.sources
        types = [
            ", ".join(dict.fromkeys(filter(None, names))) for names in (kernel.inputs, kernel.weights, kernel.outputs)
        ]
        kind = f"{kernel.op} (conversion)" if kernel.conversion else kernel.op
        rows.append([first, kind, *types, ", ".join(fused), f"{(kernel.ms or 0) / total:.1%}"])
    _show(row if times else row[:-1] for row in rows)
    if not any(kernel.op for kernel in kernels):
        print(
            "This engine was built without detail, so it tells only its layers' names. Build it with trtexec's "
            "--profilingVerbosity=detailed, or with ProfilingVerbosity.DETAILED, to see their precisions."
        )
        return
    counts = Counter(kernel.precision or "unknown" for kernel in kernels if kernel.multiplies and not kernel.conversion)
    conversions = [kernel for kernel in kernels if kernel.conversion]
    share = f", {sum(kernel.ms or 0 for kernel in conversions) / total:.1%} of {total:.4g} ms" if times else ""
    print(
        f"Convolutions and matrix products: {describe(dict(counts.most_common())) or 'none'}. Conversions: "
        f"{len(conversions)}{share}."
    )


def show_findings(title: str, findings: Sequence[Finding]) -> None:
    print(title)
    if findings:
        rows = [
            [f.precision.upper(), f.kind, str(f.config) if f.precision.endswith("8") else "", str(f)[:160]]
            for f in findings
        ]
        _show([["Precision", "Layer", "Form", "Result"], *rows])
