"""A finished run, read from its folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from mpsearch.config.plan import PRECISIONS, Plan, Precision
from mpsearch.errors import InputError
from mpsearch.files import PLAN, STUDY, TRIALS
from mpsearch.progress import Progress
from mpsearch.report.summary import Summary, read_stored
from mpsearch.runs.trialsfile import of_search, read_plans

if TYPE_CHECKING:
    import optuna
    import pandas
    import plotly.graph_objects

    from mpsearch.config.experiment import Experiment


@dataclass(frozen=True)
class Point:
    """A measured plan. `trial` is None for a plain or hand-made one, and figures are None if it was not run."""

    trial: int | None
    latency_ms: float | None
    loss: float | None
    within_budget: bool | None
    plan: Plan


class Result:
    def __init__(self, folder: Path, experiment: Experiment | None = None) -> None:
        self.folder = folder
        self.summary = read_stored(folder)
        self._typed = Summary.parse(self.summary, folder)
        self._experiment = experiment  # keeps what was given as objects, which the folder cannot

    @property
    def best(self) -> Point:
        best = self._typed.best
        plan = Plan({layer.name: layer.asked for layer in self._typed.layers})
        return Point(best.trial, best.latency_ms, best.miou_loss, self._typed.within_budget, plan)

    @property
    def front(self) -> list[Point]:
        """The trials that no other beats in both latency and loss, fastest first."""
        rows = sorted((trial for trial in self._typed.trials if trial.on_front), key=lambda row: row.latency_ms or 0)
        plans = read_plans(self.folder) if rows else {}
        return [Point(row.number, row.latency_ms, row.miou_loss, row.within_budget, plans[row.number]) for row in rows]

    @property
    def trials(self) -> pandas.DataFrame:
        import pandas

        return pandas.read_csv(of_search(self.folder, TRIALS), index_col="number")

    @property
    def sensitivities(self) -> pandas.DataFrame:
        """A row for each layer, the most sensitive first: its share of all INT8 noise, precision and time."""
        import pandas

        return pandas.DataFrame(self.summary["layers"]).set_index("name").sort_values("sensitivity", ascending=False)

    @property
    def study(self) -> optuna.Study:
        from mpsearch.search.study import Study, quiet_optuna

        with quiet_optuna():
            return Study(of_search(self.folder, STUDY)).optuna

    def plot(self) -> plotly.graph_objects.Figure:
        """The measured front, as in the report."""
        from mpsearch.report.chart import front_chart

        return front_chart(self._typed)

    def export(self, point: Point | int, output: str | os.PathLike[str], *, progress: bool = True) -> Result:
        """Builds, checks and writes another point, or the trial with that number, into a folder of its own."""
        plan, trial = (point.plan, point.trial) if isinstance(point, Point) else ({}, point)
        return self._build(plan, Path(output).resolve(), progress, trial)

    def evaluate(self, plan: Mapping[str, str], *, progress: bool = False) -> Point:
        """Measures the best plan with these changes, by name or glob. `{"*": "int8"}` replaces all of it."""
        with tempfile.TemporaryDirectory() as scratch:
            return self._build(plan, Path(scratch), progress).best

    def _build(self, changes: Mapping[str, str], output: Path, progress: bool, trial: int | None = None) -> Result:
        from mpsearch.runs.rebuild import rebuild

        lowered = {name: str(precision).lower() for name, precision in changes.items()}
        if wrong := set(lowered.values()) - set(PRECISIONS):
            raise InputError(f"'{min(wrong)}' is not a precision. Use one of {', '.join(PRECISIONS)}.")
        given: dict[str, Any] = {}
        if own := self._experiment:
            given = {"model": own.model, "metric": own.metric, "images": own.data.images, "masks": own.data.masks}
            given["preprocess"] = own.preprocess
        layers = cast(Mapping[str, Precision], lowered)
        rebuild(self.folder / PLAN, output, changes=layers, trial=trial, given=given, progress=Progress(shown=progress))
        return Result(output, self._experiment)

    def __repr__(self) -> str:
        from mpsearch.report.text import headline

        return f"<Result in {self.folder}: {headline(self._typed)}>"

    def _repr_html_(self) -> str:
        from mpsearch.report.html import render_card

        return render_card(self._typed)


def open_run(folder: str | os.PathLike[str]) -> Result:
    """Reopens a finished run or build."""
    return Result(Path(folder).resolve())
