"""Where TensorRT comes from."""

import sys
from pathlib import Path

from mpsearch.backends.provider import Provider

JETSON = Path("/etc/nv_tegra_release")
SYSTEM_PACKAGES = Path("/usr/lib")  # where JetPack and NVIDIA's Debian packages put TensorRT's bindings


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


PROVIDER = Provider(
    "TensorRT",
    f"{__package__}.runtime:TensorRT",
    {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"},
    how_to_install,
    on_gpu=True,
    cross_builder="tensorrt_rtx",
    variants={"through the layer-level API": {"precision_api": "layer"}},
)
