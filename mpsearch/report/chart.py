"""The chart of the measured front."""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from mpsearch.config.plan import describe
from mpsearch.report.summary import Measured, Summary, TrialRow
from mpsearch.search.states import Goal

BLUE, GREY, ORANGE, GREEN, RED = "#2563eb", "#9ca3af", "#d97706", "#15803d", "#b91c1c"


def front_chart(summary: Summary) -> go.Figure:
    trials = [trial for trial in summary.trials if trial.latency_ms]
    figure = go.Figure()

    def add(name: str, points: Sequence[Measured], labels: list[str] | None = None, **style: Any) -> None:
        titles = [f"trial {point.number}" if isinstance(point, TrialRow) else summary.best.name for point in points]
        hover = [f"{title}: {describe(point.layers)}" for title, point in zip(titles, points, strict=True)]
        figure.add_scatter(
            x=[point.miou_loss for point in points],
            y=[point.latency_ms for point in points],
            name=name,
            text=labels,
            textposition="top right",
            hovertext=hover,
            hovertemplate="%{hovertext}<br>%{y:.4g} ms, loss %{x:.4f}<extra></extra>",
            cliponaxis=False,
            **{"mode": "markers+text", **style},
        )

    front = sorted((trial for trial in trials if trial.on_front), key=lambda trial: trial.miou_loss or 0)
    add("front", front, mode="lines+markers", line={"color": BLUE, "shape": "hv", "width": 1.5})
    add("other trials", [t for t in trials if not (t.on_front or t.stopped_early)], marker={"color": GREY})
    add("stopped early", [t for t in trials if t.stopped_early], marker={"color": GREY, "symbol": "x"})
    uniform = [trial for trial in trials if trial.why.goal is Goal.UNIFORM]
    diamond = {"color": ORANGE, "symbol": "diamond", "size": 11}
    add("uniform plans", uniform, [trial.purpose for trial in uniform], marker=diamond)
    if summary.best.miou_loss is not None:
        add("winner (all images)", [summary.best], marker={"color": GREEN, "symbol": "star", "size": 16})
    dashed = {"color": RED, "dash": "dash", "width": 1.5}
    if summary.budget and summary.budget.latency_ms:
        figure.add_hline(summary.budget.latency_ms, line=dashed, opacity=1, annotation_text="latency limit")
    if summary.budget and summary.budget.loss is not None:
        figure.add_vline(summary.budget.loss, line=dashed, opacity=1, annotation_text="budget")
    return figure.update_layout(
        template="simple_white",
        height=400,
        margin={"l": 60, "r": 70, "t": 30, "b": 50},
        legend={"orientation": "h", "y": 1.12},
        xaxis={"title": summary.loss},
        yaxis={"title": "latency (ms)", "rangemode": "tozero"},
    )
