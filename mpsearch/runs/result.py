"""A finished run, read from its folder."""

from __future__ import annotations

import csv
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
        numbers = [trial.number for trial in self._typed.trials if trial.on_front]
        points = self._points()
        return sorted((points[number] for number in numbers), key=lambda point: point.latency_ms or 0)

    @property
    def trials(self) -> pandas.DataFrame:
        import pandas

        return pandas.read_csv(self._of_search(TRIALS), index_col="number")

    @property
    def sensitivities(self) -> pandas.DataFrame:
        """A row for each layer, the most sensitive first: its share of all INT8 noise, precision and time."""
        import pandas

        return pandas.DataFrame(self.summary["layers"]).set_index("name").sort_values("sensitivity", ascending=False)

    @property
    def study(self) -> optuna.Study:
        from mpsearch.search.study import Study, quiet_optuna

        with quiet_optuna():
            return Study(self._of_search(STUDY)).optuna

    def plot(self) -> plotly.graph_objects.Figure:
        """The measured front, as in the report."""
        from mpsearch.report.chart import front_chart

        return front_chart(self._typed)

    def export(self, point: Point | int, output: str | os.PathLike[str], *, progress: bool = True) -> Result:
        """Builds, checks and writes another point, or the trial with that number, into a folder of its own."""
        points = {} if isinstance(point, Point) else self._points()
        if not isinstance(point, Point) and point not in points:
            raise InputError(f"This run has no trial {point}. Its trials are {sorted(points)}.")
        plan = (point if isinstance(point, Point) else points[point]).plan
        return self._build(plan, Path(output).resolve(), progress)

    def evaluate(self, plan: Mapping[str, str], *, progress: bool = False) -> Point:
        """Measures the best plan with these changes, by name or glob. `{"*": "int8"}` replaces all of it."""
        with tempfile.TemporaryDirectory() as scratch:
            return self._build(plan, Path(scratch), progress).best

    def _build(self, changes: Mapping[str, str], output: Path, progress: bool) -> Result:
        from mpsearch.runs.rebuild import rebuild

        lowered = {name: str(precision).lower() for name, precision in changes.items()}
        if wrong := set(lowered.values()) - set(PRECISIONS):
            raise InputError(f"'{min(wrong)}' is not a precision. Use one of {', '.join(PRECISIONS)}.")
        given: dict[str, Any] = {}
        if own := self._experiment:
            given = {"model": own.model, "metric": own.metric, "images": own.data.images, "masks": own.data.masks}
        layers = cast(Mapping[str, Precision], lowered)
        rebuild(self.folder / PLAN, output, changes=layers, given=given, progress=Progress(shown=progress))
        return Result(output, self._experiment)

    def _of_search(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise InputError(f"{self.folder} has no {name}: it holds a build, or a search without trials.")
        return self.folder / name

    def _points(self) -> dict[int, Point]:
        if not self._typed.trials:
            return {}
        with self._of_search(TRIALS).open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        plans = [
            Plan({key[6:]: cast(Precision, value) for key, value in row.items() if key.startswith("layer ")})
            for row in rows
        ]
        return {
            trial.number: Point(trial.number, trial.latency_ms, trial.miou_loss, trial.within_budget, plan)
            for trial, plan in zip(self._typed.trials, plans, strict=True)
        }

    def __repr__(self) -> str:
        from mpsearch.report.text import headline

        return f"<Result in {self.folder}: {headline(self._typed)}>"

    def _repr_html_(self) -> str:
        from mpsearch.report.html import render_card

        return render_card(self._typed)


def open_run(folder: str | os.PathLike[str]) -> Result:
    """Reopens a finished run or build."""
    return Result(Path(folder).resolve())
