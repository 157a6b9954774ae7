"""Builds engines through Polygraphy, in whichever way this TensorRT takes precisions."""

import importlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from polygraphy import config as polygraphy_config
from polygraphy.exception import PolygraphyException

from mpsearch.backends import cuda
from mpsearch.backends.interface import BuildSpec, LayerSettings, RuntimeInfo
from mpsearch.backends.tensorrt import builder, engine_cache
from mpsearch.backends.tensorrt.builder import Build
from mpsearch.backends.tensorrt.engine import TensorRTEngine, UnrunnableEngine
from mpsearch.backends.tensorrt.provider import PROVIDER
from mpsearch.config.experiment import Target
from mpsearch.errors import BuildError, InputError
from mpsearch.files import CACHE, ENGINE, RANGES, SCRIPT, TIMINGS, digest
from mpsearch.quantize import calibration_cache

if TYPE_CHECKING:
    from mpsearch.backends.backend import Backend

WEAK_OPSET = 17  # the last that the parsers without strong typing read
OFTEN_MISSING = ("LayerNormalization", "HardSwish", "Mish", "Gelu")


def check_features(trt: Any, name: str, settings: Target) -> None:
    if not hasattr(trt.IExecutionContext, "execute_async_v3"):
        raise InputError(f"{name} is too old: mpsearch needs 8.5 or later. Upgrade it, or set target: onnxruntime.")
    if settings.precision_api == "layer" and not hasattr(trt.ILayer, "precision"):
        raise InputError(
            f"The layer-level precision API is gone from {name}; TensorRT 8 and 10 have it. Remove "
            "target.precision_api to use the default, `graph`, which writes the precisions into the ONNX graph."
        )
    if settings.optimization_level is not None and not hasattr(trt.IBuilderConfig, "builder_optimization_level"):
        raise InputError(f"{name} has no optimization levels. Remove target.optimization_level.")


class TensorRT:
    def __init__(self, library: str, settings: Target, gpu: str | None) -> None:
        self._rtx, self._settings, self._gpu = library == "tensorrt_rtx", settings, gpu
        # Polygraphy reads this as its modules are imported, and the one with its data types has been already.
        polygraphy_config.USE_TENSORRT_RTX = self._rtx
        importlib.reload(importlib.import_module("polygraphy.datatype.tensorrt"))
        self.trt = trt = importlib.import_module(library)
        name = PROVIDER.libraries[library]
        check_features(trt, f"{name} {trt.__version__}", settings)
        self.polygraphy = importlib.import_module("polygraphy.backend.trt")
        if gpu:
            names = [name.lower() for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
            if gpu not in names:
                raise InputError(f"TensorRT-RTX {trt.__version__} builds for {', '.join(names)}, and not for '{gpu}'.")
        self.info = RuntimeInfo("tensorrt", name, trt.__version__, gpu or cuda.describe(), can_run=not gpu)
        for plugin in settings.plugins:
            try:
                self.polygraphy.load_plugins([str(plugin)])
            except OSError as error:
                raise InputError(f"target.plugins: {plugin} could not be loaded: {error}") from None
        self._cache = CACHE / f"timing-{digest(str(self.info))[:16]}.cache"
        self._strong = hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        # What to try, in turn. Attention needs cuBLAS, and once it has, later builds start there.
        choice = hasattr(getattr(trt, "PreviewFeature", None), builder.NO_LIBRARIES) and not self._strong
        self._libraries: list[tuple[str, ...] | None] = [(), builder.LIBRARIES[:2]] if choice else [None]

    @cached_property
    def _idle(self) -> tuple[Any, Any]:
        """A builder and its empty network. TensorRT loads its kernels anew for a builder unless another is alive."""
        return self.polygraphy.create_network(strongly_typed=self._strong)

    @property
    def backend(self) -> "Backend":
        # These import onnx, which loading an engine does not need.
        from mpsearch.backends.tensorrt.backend import QdqBackend
        from mpsearch.backends.tensorrt.layer_api import LayerApiBackend
        from mpsearch.quantize.capabilities import Scheme

        by_layers = self._settings.precision_api == "layer"
        scheme = Scheme(exact_pixels=not by_layers, weakly_typed=by_layers or not self._strong)
        _builder, network = self._idle
        if not self._strong:
            parser = self.trt.OnnxParser(network, self.polygraphy.get_trt_logger())
            missing = frozenset(op for op in OFTEN_MISSING if not parser.supports_operator(op))
            scheme = replace(scheme, opset=WEAK_OPSET, missing=missing)
        # RTX times no kernels while building. It compiles them when an engine is loaded, and caches those instead.
        return (LayerApiBackend if by_layers else QdqBackend)(scheme, slow_builds=not self._rtx)

    def _parse(self, spec: BuildSpec) -> tuple[Any, ...]:
        typed = self._strong and not (spec.layer_settings and hasattr(self.trt.ILayer, "precision"))
        try:
            return self.polygraphy.network_from_onnx_bytes(spec.model, strongly_typed=typed)
        except PolygraphyException:  # it only logs the parser's errors, so they are asked for again
            _builder, network = self.polygraphy.create_network(strongly_typed=typed)
            parser = self.trt.OnnxParser(network, self.polygraphy.get_trt_logger())
            if parser.parse(spec.model):
                raise
            import onnx  # which loading an engine does not need

            error, nodes = parser.get_error(0), onnx.load_from_string(spec.model).graph.node
            reason = " ".join(error.desc().split())[:300]
            if not 0 <= error.node() < len(nodes):
                raise BuildError(f"{self.info.library} cannot read the model: {reason}") from None
            raise BuildError(
                f"Layer '{nodes[error.node()].name}' is a {nodes[error.node()].op_type}, which {self.info.library} "
                f"cannot build ({reason}). Export the model without it, or set target: onnxruntime."
            ) from None

    def _compile(self, build: Build, parsed: tuple[Any, ...]) -> bytes:
        cache = None if self._rtx else str(self._cache)
        if self._rtx:
            from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

            capability = [divmod(int(self._gpu[2:]), 10)] if self._gpu else None
            create = CreateConfigRTX(use_gpu=not self._gpu, compute_capabilities=capability, profiles=[])
        else:
            CACHE.mkdir(exist_ok=True)
            create = self.polygraphy.CreateConfig(
                load_timing_cache=cache if self._cache.is_file() else None, profiles=[]
            )
        config = create(*parsed[:2])
        build.configure(self.trt, parsed[0], parsed[1], config)
        return bytes(self.polygraphy.engine_bytes_from_network(parsed, config, save_timing_cache=cache))

    def _engine(self, spec: BuildSpec) -> tuple[Build, bytes]:
        from mpsearch.graph.editor import MARK  # it imports onnx, which loading an engine does not need

        parsed, choices = self._parse(spec), self._libraries
        types = {layer.type.name for layer in parsed[1] if MARK not in layer.name}  # an option may simply fail
        if choices != [None] and "PLUGIN_V2" in types:
            choices = [builder.LIBRARIES]  # plugins are handed these libraries, and may need them
        elif choices != [None] and "MATRIX_MULTIPLY" not in types:
            choices = [()]
        builds = [Build(spec, self._settings, libraries) for libraries in choices]
        if self._rtx:
            return builds[0], self._compile(builds[0], parsed)
        for build in builds:
            if content := engine_cache.read(build, self.info):
                return build, content
        for build in builds[:-1]:
            with suppress(PolygraphyException):
                return build, self._cached(build, parsed)
        content = self._cached(builds[-1], parsed)
        if len(builds) > 1:
            self._libraries.reverse()
        return builds[-1], content

    def _cached(self, build: Build, parsed: tuple[Any, ...]) -> bytes:
        content = self._compile(build, parsed)
        engine_cache.write(build, self.info, content)
        return content

    def _files(self, content: bytes, script: str | None, settings: LayerSettings | None) -> dict[str, bytes | str]:
        files: dict[str, bytes | str] = {ENGINE: content}
        if script and settings:
            files[SCRIPT] = script
            if self._cache.is_file():
                files[TIMINGS] = self._cache.read_bytes()
            if settings.ranges:
                files[RANGES] = calibration_cache.write(settings.ranges, self.info.version)
        return files

    def build(self, spec: BuildSpec) -> TensorRTEngine | UnrunnableEngine:
        build, content = self._engine(spec)
        settings = spec.layer_settings
        files = partial(self._files, content, build.trtexec() if settings else None, settings)
        if self._gpu:
            return UnrunnableEngine(files)
        return TensorRTEngine(self.trt, self.polygraphy, content, files, self._cache if self._rtx else None)

    def load(self, content: bytes) -> TensorRTEngine:
        return TensorRTEngine(self.trt, self.polygraphy, content, dict, None)
