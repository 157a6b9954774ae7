"""Picks the runtime, and opens a bench on each device that is wanted."""

import importlib.util
import os
import sys
from pathlib import Path

from mpsearch.errors import BuildError, InputError, MpsearchError
from mpsearch.experiment import Target
from mpsearch.progress import QUIET, Progress
from mpsearch.quantize.rules import Form
from mpsearch.targets.bench import Bench
from mpsearch.targets.probe import WORKS, try_form
from mpsearch.targets.tensorrt import device

TENSORRT_LIBRARIES = ("tensorrt", "tensorrt_rtx")
JETSON = Path("/etc/nv_tegra_release")
SYSTEM_PACKAGES = Path("/usr/lib")  # where JetPack and NVIDIA's Debian packages put TensorRT's bindings


def installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def how_to_install() -> str:
    version = "python{}.{}".format(*sys.version_info)
    if (SYSTEM_PACKAGES / version / "dist-packages" / "tensorrt").is_dir():
        return "This environment hides the system's TensorRT: make it with `python3 -m venv --system-site-packages`"
    if JETSON.is_file():
        return (
            "On a Jetson, TensorRT comes from JetPack and not from pip: install python3-libnvinfer with apt, and make "
            "the environment with `/usr/bin/python3 -m venv --system-site-packages`"
        )
    return "Install mpsearch with its tensorrt-cu12, tensorrt-cu13 or tensorrt-rtx extra"


def open_tensorrt(library: str, settings: Target, progress: Progress = QUIET) -> Bench:
    """A library that imports may still refuse the GPU, so it has to build and run something first."""
    bench = Bench(library, settings, progress=progress)
    if (verdict := try_form(bench, "fp32", "conv", Form())) != WORKS:
        bench.close()
        raise BuildError(f"a small test model {verdict}")
    return bench


def open_bench(settings: Target, gpu: str | None = None, progress: Progress = QUIET) -> tuple[Bench, str]:
    """The bench, and why it is that one."""
    if gpu:
        if settings.name == "onnxruntime":
            raise InputError("--gpu builds a TensorRT-RTX engine. Use it with --target tensorrt.")
        if not installed("tensorrt_rtx"):
            raise InputError("--gpu needs TensorRT-RTX. Install mpsearch with its tensorrt-rtx extra.")
        return Bench("tensorrt_rtx", settings, gpu=gpu.lower().replace("_", ""), progress=progress), "as asked"
    if settings.precision_api == "layer" and settings.name != "tensorrt":
        raise InputError("target.precision_api: layer is for TensorRT 8 and 10. Set target.name: tensorrt as well.")
    obstacles = []
    libraries = list(filter(installed, TENSORRT_LIBRARIES)) if settings.name != "onnxruntime" else []
    for library in libraries:
        try:
            return open_tensorrt(
                library, settings, progress
            ), "as asked" if settings.name == "tensorrt" else "since it runs here"
        except MpsearchError as error:
            if isinstance(error, InputError) and settings.name == "tensorrt" and len(libraries) == 1:
                raise  # it names its own cure
            obstacles.append(f"{library}: {str(error).rstrip('.')}")
    why = "; ".join(obstacles) or "it is not installed"
    if settings.name == "tensorrt":
        cure = (
            "Set target: onnxruntime to use the CPU" if obstacles else f"{how_to_install()}, or set target: onnxruntime"
        )
        raise InputError(f"The target is tensorrt, which cannot be used here: {why}. {cure}.")
    reason = "as asked" if settings.name == "onnxruntime" else f"since TensorRT cannot run here: {why}"
    if settings.name == "auto" and not libraries and "--system-site-packages" in (cure := how_to_install()):
        reason += f". {cure}"
    return Bench("onnxruntime", settings, progress=progress), reason


def more_benches(first: Bench, workers: int) -> list[Bench]:
    """One for each further local GPU."""
    if workers == 1:
        return []
    if first.info.target != "tensorrt":
        raise InputError("--workers needs a GPU for each, since timings on one CPU disturb each other. Leave it out.")
    found = first.call(device.count, [])
    if workers > found:
        raise InputError(
            f"--workers is {workers}, but this machine shows {found} GPU{'s' * (found > 1)}. Use one each."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found)))).split(",")
    benches = [
        Bench(first.library, first.settings, device=name, progress=first.progress) for name in visible[1:workers]
    ]
    for bench in benches:
        if bench.info != first.info:
            raise InputError(
                f"The GPUs differ ({first.info.device}, {bench.info.device}). "
                "Pick alike ones with CUDA_VISIBLE_DEVICES."
            )
    return benches
