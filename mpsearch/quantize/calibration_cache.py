"""TensorRT's calibration cache."""

import struct
from collections.abc import Mapping
from pathlib import Path

from mpsearch.errors import InputError

MAX_BYTES = 2**26


def write(ranges: Mapping[str, float], version: str) -> str:
    """A header, then each tensor's scale as the hex digits of a big-endian float32."""
    major, minor, patch = (int(part) for part in version.split(".")[:3])
    lines = [f"TRT-{major * (10000 if major >= 10 else 1000) + minor * 100 + patch}-EntropyCalibration2"]
    lines += [f"{name}: {struct.pack('>f', top / 127).hex()}" for name, top in ranges.items()]
    return "\n".join(lines) + "\n"


def read(path: Path) -> dict[str, tuple[float, float]]:
    """The range that each tensor's 256 levels cover."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InputError(f"calibration.tensorrt_cache: {path} is not a file of at most {MAX_BYTES >> 20} MiB.")
    lines = [(n, line) for n, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1) if line.strip()]
    if not lines or not lines[0][1].strip().startswith("TRT-"):
        raise InputError(f"{path} is not a TensorRT calibration cache: its first line should start with TRT-.")
    ranges = {}
    for number, line in lines[1:]:
        name, _, digits = line.rpartition(":")
        try:
            (scale,) = struct.unpack(">f", bytes.fromhex(digits.strip().zfill(8)))
        except (ValueError, struct.error):
            raise InputError(f"{path}:{number}: expected `tensor name: 8 hex digits`.") from None
        if 0 < scale < float("inf"):
            ranges[name.strip()] = (-128 * scale, 127 * scale)
    return ranges
