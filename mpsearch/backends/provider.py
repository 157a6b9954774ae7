"""What is known of a runtime before it is imported, which happens only in the process that uses it."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mpsearch.backends.interface import Runtime
from mpsearch.config.experiment import Target
from mpsearch.config.registry import RUNTIMES

REFERENCE = "onnxruntime"  # it is always installed, and its FP32 is the truth


@dataclass(frozen=True)
class Provider:
    title: str
    runtime: str  # its class, as MODULE:NAME, which takes the library, the settings and `gpu`
    libraries: Mapping[str, str]  # the titles of the modules that may provide it, in the order to try them
    how_to_install: Callable[[], str] = str
    on_gpu: bool = False
    cross_builder: str | None = None  # the library that can build for a GPU that is not here
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # other settings for `doctor` to test
    saturates: Callable[[], bool] = bool  # whether 8-bit weights without the bound on pairs are computed wrongly here

    def open(self, library: str, settings: Target, gpu: str | None = None) -> Runtime:
        from polygraphy.logger import G_LOGGER

        G_LOGGER.module_severity, G_LOGGER.colors = G_LOGGER.ERROR, False
        return pkgutil.resolve_name(self.runtime)(library, settings, gpu)


def provider(target: str) -> Provider:
    return pkgutil.resolve_name(RUNTIMES[target])
