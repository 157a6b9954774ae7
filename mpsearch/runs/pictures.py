"""Pictures for a loaded model that takes pixels."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from mpsearch.config.experiment import Input, ShapeRange
from mpsearch.errors import InputError
from mpsearch.report.summary import Summary

if TYPE_CHECKING:
    from mpsearch.graph.inputs import ModelInput


class Pictures:
    def __init__(self, summary: Summary) -> None:
        self._summary = summary

    @cached_property
    def _entry(self) -> "ModelInput":
        from mpsearch.graph.inputs import ModelInput  # it imports onnx, which arrays do not need

        ((name, port),) = self._summary.inputs.items()
        settings = Input.model_validate(yaml.safe_load(self._summary.experiment)["input"][0])
        shape = ShapeRange.model_validate(port.model_dump(exclude={"dtype"}))
        source = ModelInput(name, np.dtype(np.float32), settings.shape or shape, settings)
        return ModelInput(name, np.dtype(np.uint8), shape, settings, source)

    def batch(self, given: Any) -> np.ndarray:
        """An array is pixels as the model takes them. A file or a Pillow image is read as the experiment's were."""
        if isinstance(given, list | tuple):
            rows = [self.batch(item) for item in given]
            if len({row.shape[1:] for row in rows}) != 1:
                raise InputError("A list of pictures needs at least one, and its arrays need one size.")
            return np.concatenate(rows)
        if isinstance(given, str | os.PathLike) or hasattr(given, "getbands"):
            return self._read(Path(given) if isinstance(given, str | os.PathLike) else given)
        return np.asarray(given) if np.ndim(given) > 3 else np.atleast_3d(given)[None]

    def _read(self, picture: Any) -> np.ndarray:
        from mpsearch.data import images, items

        name = str(picture) if isinstance(picture, Path) else "The picture"
        (pixels,), *others = images.decode(next(items.snapshots([picture])), [self._entry], name).samples
        if others:
            raise InputError(f"{name} is larger than one tile. Cut it into tiles of the model's size.")
        return images.normalize(pixels, self._entry)
