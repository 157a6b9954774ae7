"""Searching and building, for the command line and for Python alike."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mpsearch.config import yamlfile
from mpsearch.config.experiment import Experiment, path_argument
from mpsearch.progress import Progress
from mpsearch.runs.result import Result

StrPath = str | os.PathLike[str]


def run(file: StrPath | None = None, /, *, workers: int = 1, progress: bool = True, **settings: Any) -> Result:
    """Searches and exports. Run again, it resumes.

    `settings` are the keys of an experiment file, and replace those in `file`; sections are merged key by key. They
    may hold objects: an `onnx.ModelProto` as `model`, iterables or a Dataset in `data`, a function or
    a class as `metric`. Relative paths start at the file's folder, or without one at the working directory.
    """
    return run_with(None if file is None else Path(file), settings, (), workers=workers, progress=progress)


def run_with(
    path: Path | None, settings: Mapping[str, Any], assignments: Sequence[str], *, workers: int, progress: bool
) -> Result:
    """`assignments` are the command line's KEY=VALUE."""
    data, lines = yamlfile.read(path) if path else ({}, {})
    for key, value in settings.items():
        data[key] = {**data[key], **value} if isinstance(value, Mapping) and isinstance(data.get(key), dict) else value
    for assignment in assignments:
        yamlfile.assign(data, lines, assignment)
    base = path.parent if path else Path()
    experiment = yamlfile.validate(data, Experiment, base=base, where=str(path or "mpsearch.run"), lines=lines)
    name = path.stem if path else experiment.model.stem if isinstance(experiment.model, Path) else "model"
    output = experiment.output or path_argument(base / "results" / name, "output")

    # After the file is checked, so that a typo is reported at once.
    from mpsearch.data.items import reusable
    from mpsearch.runs.pipeline import search

    given = experiment.data
    own = {"images": reusable(given.images), "masks": reusable(given.masks, indexed=True)}
    own["calibration"] = None if given.calibration is given.images else given.calibration
    experiment = experiment.model_copy(update={"data": given.model_copy(update=own)})
    search(experiment, output, file=path, workers=workers, progress=Progress(shown=progress))
    return Result(output, experiment)


def build(
    plan: StrPath,
    output: StrPath,
    *,
    model: Any = None,
    trial: int | None = None,
    target: str | None = None,
    gpu: str | None = None,
    images: Any = None,
    masks: Any = None,
    progress: bool = True,
) -> Result:
    """Builds a saved or edited plan.yaml into `output`, and checks and times it if it can run here.

    `gpu`, such as "sm89", builds with TensorRT-RTX for a GPU that need not be here. `images` and `masks` replace the
    run's own. `model` is a retrained one, for which the plan is calibrated anew. `trial` builds that trial's plan.
    """
    from mpsearch.data.items import reusable
    from mpsearch.runs.rebuild import rebuild

    images, masks, model, folder = (
        path_argument(value, key) if isinstance(value, str | os.PathLike) else value
        for key, value in (("images", images), ("masks", masks), ("model", model), ("output", output))
    )
    given, shown = {"images": reusable(images), "masks": reusable(masks, indexed=True)}, Progress(shown=progress)
    rebuild(Path(plan), folder, given=given, progress=shown, trial=trial, retrained=model, target=target, gpu=gpu)
    return Result(folder)
