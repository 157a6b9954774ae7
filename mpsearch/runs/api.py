"""Searching and building, for the command line and for Python alike."""

import os
from collections.abc import Mapping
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
    may hold objects: an `onnx.ModelProto` as `model`, iterables of arrays or PIL images in `data`, a function as
    `metric`. Relative paths start at the file's folder, or without one at the working directory.
    """
    path = None if file is None else Path(file)
    data, lines = yamlfile.read(path) if path else ({}, {})
    for key, value in settings.items():
        data[key] = {**data[key], **value} if isinstance(value, Mapping) and isinstance(data.get(key), dict) else value
    base = path.parent if path else Path()
    experiment = yamlfile.validate(data, Experiment, base=base, where=str(path or "mpsearch.run"), lines=lines)
    name = path.stem if path else experiment.model.stem if isinstance(experiment.model, Path) else "model"
    output = experiment.output or path_argument(base / "results" / name, "output")

    from mpsearch.runs.pipeline import search  # after the file is checked, so that a typo is reported at once

    search(experiment, output, file=path, workers=workers, progress=Progress(shown=progress))
    return Result(output, experiment)


def build(
    plan: StrPath,
    output: StrPath,
    *,
    target: str | None = None,
    gpu: str | None = None,
    images: Any = None,
    masks: Any = None,
    progress: bool = True,
) -> Result:
    """Builds a saved or edited plan.yaml into `output`, and checks and times it if it can run here.

    `gpu`, such as "sm89", builds with TensorRT-RTX for a GPU that need not be here. `images` and `masks` replace the
    run's own.
    """
    from mpsearch.runs.rebuild import rebuild

    given = {
        key: path_argument(value, key) if isinstance(value, str | Path) else value
        for key, value in (("images", images), ("masks", masks))
    }
    folder = path_argument(output, "output")
    rebuild(Path(plan), folder, changes={}, target=target, gpu=gpu, given=given, progress=Progress(shown=progress))
    return Result(folder)
