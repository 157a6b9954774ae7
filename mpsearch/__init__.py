"""Finds the fastest mixed-precision form of an ONNX model within an accuracy budget."""

import importlib
from typing import TYPE_CHECKING, Any

from mpsearch.errors import BuildError, InputError, MpsearchError

if TYPE_CHECKING:
    from mpsearch.api import build, run
    from mpsearch.deploy import Model, load
    from mpsearch.inspection import inspect
    from mpsearch.plan import Plan
    from mpsearch.result import Point, Result, open_run

__version__ = "0.1.0"
__all__ = [
    "BuildError",
    "InputError",
    "Model",
    "MpsearchError",
    "Plan",
    "Point",
    "Result",
    "build",
    "inspect",
    "load",
    "open_run",
    "run",
]

# Imported on first use, since ONNX and Optuna take a second to load.
_HOMES = {
    "api": ("build", "run"),
    "deploy": ("Model", "load"),
    "inspection": ("inspect",),
    "plan": ("Plan",),
    "result": ("Point", "Result", "open_run"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
