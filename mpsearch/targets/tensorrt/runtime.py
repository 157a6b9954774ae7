"""Builds engines through Polygraphy. Types come from the graph, which works on 10, 11 and RTX alike."""

import importlib
import re
from typing import Any

from polygraphy import config as polygraphy_config
from polygraphy.exception import PolygraphyException

from mpsearch.errors import BuildError, InputError
from mpsearch.experiment import Target
from mpsearch.files import CACHE, digest
from mpsearch.targets.base import Blueprint, RuntimeInfo
from mpsearch.targets.tensorrt import device, layer_api
from mpsearch.targets.tensorrt.engine import TensorRTEngine, UnrunnableEngine

OLDEST = {"tensorrt": (10, 0), "tensorrt_rtx": (1, 6)}


def check_version(library: str, version: str, settings: Target) -> None:
    name = "TensorRT-RTX" if library == "tensorrt_rtx" else "TensorRT"
    numbers = tuple(int(part) for part in re.findall(r"\d+", version)[:2])
    if numbers < OLDEST[library]:
        raise InputError(
            f"{name} {version} is too old: mpsearch needs {'.'.join(map(str, OLDEST[library]))} or later, for strongly "
            "typed networks. Upgrade it, or set target: onnxruntime."
        )
    if settings.precision_api == "layer" and (library, numbers[0]) != ("tensorrt", 10):
        raise InputError(
            f"The layer-level precision API is gone from {name} {version}; only TensorRT 10 has it. Remove "
            "target.precision_api to use the default, `graph`, which writes the precisions into the ONNX graph."
        )


class TensorRT:
    def __init__(self, library: str, settings: Target, gpu: str | None) -> None:
        self._rtx, self._settings, self._gpu = library == "tensorrt_rtx", settings, gpu
        # Polygraphy reads this as its modules are imported, and the one with its data types has been already.
        polygraphy_config.USE_TENSORRT_RTX = self._rtx
        importlib.reload(importlib.import_module("polygraphy.datatype.tensorrt"))
        self.trt = importlib.import_module(library)
        self.backend = importlib.import_module("polygraphy.backend.trt")
        check_version(library, self.trt.__version__, settings)
        if gpu:
            names = [name.lower() for name in self.trt.ComputeCapability.__members__ if name.startswith("SM")]
            if gpu not in names:
                raise InputError(
                    f"TensorRT-RTX {self.trt.__version__} builds for {', '.join(names)}, and not for '{gpu}'."
                )
        name = "TensorRT-RTX" if self._rtx else "TensorRT"
        self.info = RuntimeInfo("tensorrt", name, self.trt.__version__, gpu or device.describe(), can_run=not gpu)
        for plugin in settings.plugins:
            try:
                self.backend.load_plugins([str(plugin)])
            except OSError as error:
                raise InputError(f"target.plugins: {plugin} could not be loaded: {error}") from None
        self._cache = CACHE / f"timing-{digest(str(self.info))[:16]}.cache"

    def _config(self, blueprint: Blueprint, parsed: tuple[Any, ...]) -> Any:
        profile = self.backend.Profile()
        for name, shape in blueprint.shapes.items():
            profile.add(name, shape.min, shape.opt, shape.max)
        options: dict[str, Any] = {
            "profiles": [profile],
            "builder_optimization_level": self._settings.optimization_level,
        }
        if self._settings.workspace_mb:
            options["memory_pool_limits"] = {self.trt.MemoryPoolType.WORKSPACE: self._settings.workspace_mb * 2**20}
        if self._rtx:
            from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

            capability = [divmod(int(self._gpu[2:]), 10)] if self._gpu else None
            config = CreateConfigRTX(use_gpu=not self._gpu, compute_capabilities=capability, **options)(*parsed[:2])
            # As Polygraphy does on TensorRT, though RTX 1.6 uses TF32 anyway.
            config.clear_flag(self.trt.BuilderFlag.TF32)
            return config
        if blueprint.layer_settings:
            options |= layer_api.builder_options(blueprint.layer_settings)
        return self.backend.CreateConfig(
            load_timing_cache=str(self._cache) if self._cache.is_file() else None, **options
        )

    def _parse(self, blueprint: Blueprint) -> tuple[Any, ...]:
        typed = not blueprint.layer_settings
        try:
            return self.backend.network_from_onnx_bytes(blueprint.model, strongly_typed=typed)
        except PolygraphyException:  # it only logs the parser's errors, so they are asked for again
            _builder, network = self.backend.create_network(strongly_typed=typed)
            parser = self.trt.OnnxParser(network, self.backend.get_trt_logger())
            if parser.parse(blueprint.model):
                raise
            error = parser.get_error(0)
            raise BuildError(
                f"Layer '{error.node_name()}' is a {error.node_operator()}, which {self.info.library} cannot build "
                f"({' '.join(error.desc().split())[:300]}). Export the model without it, or set target: onnxruntime."
            ) from None

    def build(self, blueprint: Blueprint) -> TensorRTEngine | UnrunnableEngine:
        parsed = self._parse(blueprint)
        if blueprint.layer_settings:
            layer_api.apply(self.trt, self.backend, parsed, blueprint.layer_settings)
        if not self._gpu:
            CACHE.mkdir(exist_ok=True)
        # RTX times no tactics while building. It compiles kernels when an engine is loaded, and caches those instead.
        cache = None if self._rtx else str(self._cache)
        content = bytes(
            self.backend.engine_bytes_from_network(parsed, self._config(blueprint, parsed), save_timing_cache=cache)
        )
        return UnrunnableEngine(content) if self._gpu else self.load(content, cached=True)

    def load(self, content: bytes, *, cached: bool = False) -> TensorRTEngine:
        return TensorRTEngine(self.trt, self.backend, content, self._cache if self._rtx and cached else None)
