"""A build's settings, given to TensorRT's builder or spelled out for trtexec."""

import shlex
from dataclasses import dataclass
from typing import Any

from mpsearch.backends.interface import BuildSpec, LayerSettings
from mpsearch.config.experiment import Target
from mpsearch.errors import BuildError
from mpsearch.files import MODEL, RANGES, TIMINGS

# TensorRT 8 also times the kernels of these libraries, which is slow and seldom wins. Later ones have dropped them.
LIBRARIES = ("CUBLAS", "CUBLAS_LT", "CUDNN")
NO_LIBRARIES = "DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805"


@dataclass(frozen=True)
class Build:
    spec: BuildSpec
    target: Target
    libraries: tuple[str, ...] | None  # those of LIBRARIES that it may use, or None where there is no such choice

    def configure(self, trt: Any, builder: Any, network: Any, config: Any) -> None:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.add_optimization_profile(self._profile(builder, network))
        if self.target.workspace_mb:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.target.workspace_mb * 2**20)
        if self.target.optimization_level is not None:
            config.builder_optimization_level = self.target.optimization_level
        (config.set_flag if self.spec.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if self.libraries is not None:
            unwanted = sum(
                1 << int(getattr(trt.TacticSource, name)) for name in LIBRARIES if name not in self.libraries
            )
            config.set_tactic_sources(config.get_tactic_sources() & ~unwanted)
            config.set_preview_feature(getattr(trt.PreviewFeature, NO_LIBRARIES), not self.libraries)
        if settings := self.spec.layer_settings:
            for flag in settings.flags:
                config.set_flag(getattr(trt.BuilderFlag, flag.upper()))
            if settings.precisions:
                config.set_flag(getattr(trt.BuilderFlag, f"{settings.constraints.upper()}_PRECISION_CONSTRAINTS"))
            _constrain(trt, network, settings)

    def _profile(self, builder: Any, network: Any) -> Any:
        """Polygraphy's takes names as globs, and a shape tensor's shape as its values."""
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if not tensor.is_shape_tensor:
                if shape := self.spec.shapes.get(tensor.name):
                    profile.set_shape(tensor.name, shape.min, shape.opt, shape.max)
            elif values := self.spec.values.get(tensor.name):
                profile.set_shape_input(tensor.name, values.min, values.opt, values.max)
            else:
                raise BuildError(f"Input '{tensor.name}' holds a shape. Give the range of its values as `values`.")
        return profile

    def trtexec(self) -> str:
        settings, target = self.spec.layer_settings or LayerSettings(), self.target
        words = ["trtexec", f"--onnx={MODEL}", "--saveEngine=trtexec.engine", f"--timingCacheFile={TIMINGS}"]
        words += ["--profilingVerbosity=detailed", *(f"--{flag}" for flag in settings.flags)]
        words += [f"--plugins={plugin}" for plugin in target.plugins]
        if not self.spec.tf32:
            words.append("--noTF32")
        if target.workspace_mb:
            words.append(f"--memPoolSize=workspace:{target.workspace_mb}")
        if target.optimization_level is not None:
            words.append(f"--builderOptimizationLevel={target.optimization_level}")
        if self.libraries is not None:
            signs = (f"{'+' if name in self.libraries else '-'}{name}" for name in LIBRARIES)
            words.append(f"--tacticSources={','.join(signs)}")
            words.append(f"--preview={'-' if self.libraries else '+'}disableExternalTacticSourcesForCore0805")
        if settings.ranges:
            words.append(f"--calib={RANGES}")
        if settings.precisions:
            listed = ",".join(f"'{name}':{precision}" for name, precision in settings.precisions.items())
            words += [f"--precisionConstraints={settings.constraints}", f"--layerPrecisions={listed}"]
        if settings.float_outputs:
            words.append("--layerOutputTypes=" + ",".join(f"'{name}':fp32" for name in settings.float_outputs))
        dynamic = {name: shape for name, shape in self.spec.shapes.items() if shape.min != shape.max}
        ranges = dynamic | dict(self.spec.values)  # trtexec takes a shape tensor's values in its shape's place
        for end in ("min", "opt", "max") if ranges else ():
            sizes = (f"'{name}':{'x'.join(map(str, getattr(shape, end)))}" for name, shape in ranges.items())
            words.append(f"--{end}Shapes={','.join(sizes)}")
        return shlex.join(words) + "\n"


def _constrain(trt: Any, network: Any, settings: LayerSettings) -> None:
    """The layer-level API. The parser names a node's main layer after it."""
    types = {"fp32": trt.float32, "fp16": trt.float16, "int8": trt.int8}
    tensors, float_outputs = list(map(network.get_input, range(network.num_inputs))), set(settings.float_outputs)
    for layer in network:
        if layer.name in settings.precisions:
            layer.precision = types[settings.precisions[layer.name]]
        for index in range(layer.num_outputs):
            tensors.append(layer.get_output(index))
            if layer.name in float_outputs:
                layer.set_output_type(index, trt.float32)
    for tensor in tensors:
        if top := settings.ranges.get(tensor.name):
            tensor.set_dynamic_range(-top, top)
