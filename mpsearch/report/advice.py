"""What to do next: the neighbouring points of the front, what keeps a plan from all-INT8, and more images."""

import math
from collections.abc import Iterator, Sequence

from mpsearch.data.split import HELD_OUT_SHARE, MAX_SEARCH_IMAGES
from mpsearch.evaluate.budget import Budget, shown
from mpsearch.report.explain import LayerReasons
from mpsearch.report.summary import Advice, Measured, Summary, TrialRow
from mpsearch.search.states import Goal, Purpose
from mpsearch.search.trial import Trial, measured

CLEARLY = 0.98  # of a latency: a trial is timed too briefly to tell closer ones apart
FEW = 3


def next_steps(summary: Summary, trials: Sequence[Trial], budget: Budget, reasons: LayerReasons) -> list[Advice]:
    """Trials are set beside the winner's own, which was timed and scored as they were."""
    own = next((row for row in summary.trials if row.number == summary.best.trial), summary.best)
    return [
        *_neighbours(summary, own),
        *_to_all_int8(summary, own, reasons),
        *_more_images(summary, own, trials, budget),
    ]


def _figures(row: Measured) -> tuple[float, float]:
    return row.latency_ms or 0, row.miou_loss or 0


def _cost(row: TrialRow, own: Measured) -> str:
    (ms, loss), (own_ms, own_loss) = _figures(row), _figures(own)
    return f"{ms:.4g} ms ({ms / own_ms - 1:+.0%}) for a loss of {shown(loss)} ({shown(loss - own_loss, '+')})"


def _neighbours(summary: Summary, own: Measured) -> Iterator[Advice]:
    ms, loss = _figures(own)
    whole = (row for row in summary.trials if row.latency_ms and not row.stopped_early and row is not own)
    front = sorted((row for row in whole if row.on_front or row.why.goal is Goal.UNIFORM), key=_figures)
    rejected = {row.name for row in summary.rejected}
    # One within the budget that the last check did not reject was timed again there, and was no faster after all.
    by_latency = bool(summary.budget and summary.budget.latency_ms)
    faster = [row for row in front if by_latency or not row.within_budget or f"trial {row.number}" in rejected]
    faster = [row for row in faster if _figures(row)[0] < CLEARLY * ms]
    # A loss against labels can be lower by luck, so the label-free one has to be too.
    safer = [row for row in front if _figures(row)[1] < loss - 1e-6 and _figures(row)[0] >= CLEARLY * ms]
    safer = [row for row in safer if (row.label_free_loss or 0) <= (own.label_free_loss or 0)]
    for word, rows in (("faster", faster[-1:]), ("safer", safer[:1])):
        for row in rows:
            yield Advice(text=f"The next {word} plan is trial {row.number}: {_cost(row, own)}.", trial=row.number)


def _to_all_int8(summary: Summary, own: Measured, reasons: LayerReasons) -> Iterator[Advice]:
    all_int8 = next((row for row in summary.trials if row.why == Purpose.uniform("int8") and row.latency_ms), None)
    if not (all_int8 and (savings := reasons.savings()) and _figures(all_int8)[0] < CLEARLY * _figures(own)[0]):
        return
    noise = {row.name: row.sensitivity or 0 for row in summary.layers}
    few = sorted(savings, key=savings.__getitem__, reverse=True)[:FEW]
    listed = "; ".join(f"{name} ({savings[name]:.2g} ms to save, {noise[name]:.0%} of all INT8 noise)" for name in few)
    count = f"{len(savings)} layers stand" if len(savings) > 1 else "1 layer stands"
    text = f"{count} between this plan and all-INT8, which takes {_cost(all_int8, own)}. Most of all: {listed}."
    yield Advice(text=text, trial=all_int8.number)


def _more_images(summary: Summary, own: Measured, trials: Sequence[Trial], budget: Budget) -> Iterator[Advice]:
    """A plan whose loss is within the budget fails by its margin alone, which shrinks as the root of the images."""
    rows = {row.number: row for row in summary.trials}
    for trial, found in measured(trials):
        bare, padded = budget.used(found.loss, margin=0), budget.used(found.loss)
        if (
            found.stopped_early
            or not bare < 1 < padded
            or _figures(rows[trial.number])[0] >= CLEARLY * _figures(own)[0]
        ):
            continue
        if (needed := found.loss.images * ((padded - bare) / (1 - bare)) ** 2) <= MAX_SEARCH_IMAGES:
            images = 10 * math.ceil(max(needed / (1 - HELD_OUT_SHARE), (summary.best.images or 0) + 1) / 10)
            yield Advice(
                text=f"More images may allow trial {trial.number}: {_cost(rows[trial.number], own)}. It is within the "
                f"budget, but too close to tell with {summary.best.images} images. About {images} would tell."
            )
            return
