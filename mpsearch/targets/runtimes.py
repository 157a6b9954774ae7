"""Opens a runtime in this process. Each is imported only when it is asked for."""

from polygraphy.logger import G_LOGGER

from mpsearch.experiment import Target
from mpsearch.targets.base import Runtime


def open_runtime(library: str, settings: Target, gpu: str | None = None) -> Runtime:
    G_LOGGER.module_severity, G_LOGGER.colors = G_LOGGER.ERROR, False
    if library == "onnxruntime":
        from mpsearch.targets.cpu import OnnxRuntime

        return OnnxRuntime(settings)
    from mpsearch.targets.tensorrt.runtime import TensorRT

    return TensorRT(library, settings, gpu)
