"""Picks the runtime, and opens a worker on each device that is wanted."""

import importlib.util
import os

from mpsearch.backends import cuda
from mpsearch.backends.provider import REFERENCE, Provider, provider
from mpsearch.config.experiment import Target
from mpsearch.config.registry import RUNTIMES
from mpsearch.errors import BuildError, InputError, MpsearchError
from mpsearch.evaluate.probe import Verdict, try_config
from mpsearch.evaluate.worker import DeviceWorker
from mpsearch.progress import QUIET, Progress
from mpsearch.quantize.capabilities import QuantizerConfig


def installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def open_library(source: Provider, library: str, settings: Target, progress: Progress = QUIET) -> DeviceWorker:
    """A library that imports may still refuse the GPU, so it has to build and run something first."""
    worker = DeviceWorker(source, library, settings, progress=progress)
    if source.on_gpu and (finding := try_config(worker, "fp32", "conv", QuantizerConfig())).verdict != Verdict.WORKS:
        worker.close()
        raise BuildError(f"a small test model {finding}")
    return worker


def engine_target() -> str:
    """The runtime whose engines are files, and so can be built for a GPU that is not here."""
    return next(name for name in RUNTIMES if provider(name).cross_builder)


def _open_cross_builder(settings: Target, gpu: str, progress: Progress) -> DeviceWorker:
    source = provider(engine_target())
    library = str(source.cross_builder)
    if settings.name not in ("auto", engine_target()):
        raise InputError(f"--gpu builds a {source.libraries[library]} engine. Use it with --target {engine_target()}.")
    if not installed(library):
        extra = library.replace("_", "-")
        raise InputError(f"--gpu needs {source.libraries[library]}. Install mpsearch with its {extra} extra.")
    return DeviceWorker(source, library, settings, gpu=gpu.lower().replace("_", ""), progress=progress)


def open_worker(settings: Target, gpu: str | None = None, progress: Progress = QUIET) -> tuple[DeviceWorker, str]:
    """The worker, and why it is that one."""
    if gpu:
        return _open_cross_builder(settings, gpu, progress), "as asked"
    asked = settings.name != "auto"
    reason = "as asked" if asked else "since it runs here"
    for name in [settings.name] if asked else RUNTIMES:
        source, obstacles = provider(name), []
        libraries = list(filter(installed, source.libraries))
        for library in libraries:
            try:
                return open_library(source, library, settings, progress), reason
            except MpsearchError as error:
                if name == REFERENCE or (isinstance(error, InputError) and asked and len(libraries) == 1):
                    raise  # nothing else is left, or it names its own cure
                obstacles.append(f"{library}: {str(error).rstrip('.')}")
        why = "; ".join(obstacles) or "it is not installed"
        reason = f"since {source.title} cannot run here: {why}"
        if not libraries and "--system-site-packages" in source.how_to_install():
            reason += f". {source.how_to_install()}"
    cure = f"{source.how_to_install()}, or set target: {REFERENCE}"
    if obstacles:
        cure = f"Set target: {REFERENCE} to use the CPU"
    raise InputError(f"The target is {settings.name}, which cannot be used here: {why}. {cure}.")


def more_workers(first: DeviceWorker, workers: int) -> list[DeviceWorker]:
    """One for each further local GPU."""
    if workers == 1:
        return []
    if not first.provider.on_gpu:
        raise InputError("--workers needs a GPU for each, since timings on one CPU disturb each other. Leave it out.")
    found = first.call(cuda.count, [])
    if workers > found:
        gpus = f"{found} GPUs" if found > 1 else "1 GPU"
        raise InputError(f"--workers is {workers}, but this machine shows {gpus}. Use one each.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found)))).split(",")
    further = [
        DeviceWorker(first.provider, first.library, first.settings, device=name, progress=first.progress)
        for name in visible[1:workers]
    ]
    for worker in further:
        if worker.info != first.info:
            raise InputError(
                f"The GPUs differ ({first.info.device}, {worker.info.device}). "
                "Pick alike ones with CUDA_VISIBLE_DEVICES."
            )
    return further
