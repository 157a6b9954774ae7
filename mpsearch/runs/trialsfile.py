"""trials.csv. No cell starts with the user's text, so that no spreadsheet takes one for a formula."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from mpsearch.config.plan import Plan, Precision
from mpsearch.errors import InputError
from mpsearch.files import TRIALS, as_bytes
from mpsearch.report.summary import TrialRow

LAYER = "layer "
COLUMNS = (
    *("number", "purpose", "latency_ms", "miou_loss", "label_free_loss", "loss_with_masks", "worst_class_loss"),
    *("images", "within_budget", "on_front", "stopped_early", "fell_back", "seconds"),
)


def trials_csv(rows: Sequence[TrialRow], plans: Sequence[Plan]) -> bytes:
    text, layers = io.StringIO(), list(plans[0]) if plans else []
    writer = csv.writer(text)
    writer.writerow([*COLUMNS, "error", *(LAYER + name for name in layers)])
    for row, plan in zip(rows, plans, strict=True):
        error = row.error and f"failed: {row.error}"
        writer.writerow([*(getattr(row, column) for column in COLUMNS), error, *map(plan.get, layers)])
    return as_bytes(text.getvalue())


def of_search(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise InputError(f"{folder} has no {name}: it holds a build, or a search without trials.")
    return folder / name


def read_plans(folder: Path) -> dict[int, Plan]:
    """By trial."""
    with of_search(folder, TRIALS).open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = list(csv.DictReader(file))
    if not all(str(row.get("number")).isdecimal() for row in rows):
        raise InputError(f"{folder / TRIALS} has been changed. Run the experiment again, which writes it anew.")
    return {
        int(row["number"]): Plan(
            {k.removeprefix(LAYER): cast(Precision, v) for k, v in row.items() if k.startswith(LAYER)}
        )
        for row in rows
    }


def read_plan(folder: Path, trial: int) -> Plan:
    if trial not in (plans := read_plans(folder)):
        raise InputError(f"This run has no trial {trial}. Its trials are {sorted(plans)}.")
    return plans[trial]
