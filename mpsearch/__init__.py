"""Finds the fastest mixed-precision form of an ONNX model within an accuracy budget."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from mpsearch.errors import BuildError, InputError, MpsearchError

if TYPE_CHECKING:
    from mpsearch.config.plan import Plan
    from mpsearch.runs.api import build, run
    from mpsearch.runs.comparison import compare
    from mpsearch.runs.deploy import Model, load
    from mpsearch.runs.inspection import inspect
    from mpsearch.runs.result import Point, Result, open_run

__version__ = "0.2.0"
__all__ = [
    "BuildError",
    "InputError",
    "Model",
    "MpsearchError",
    "Plan",
    "Point",
    "Result",
    "build",
    "compare",
    "inspect",
    "load",
    "open_run",
    "run",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Imported on first use, since ONNX and Optuna take a second to load.
_HOMES = {
    "config.plan": ("Plan",),
    "runs.api": ("build", "run"),
    "runs.comparison": ("compare",),
    "runs.deploy": ("Model", "load"),
    "runs.inspection": ("inspect",),
    "runs.result": ("Point", "Result", "open_run"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
