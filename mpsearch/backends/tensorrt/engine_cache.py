"""Engines that took long to build, kept on disk by what they were built from."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from mpsearch.backends.interface import RuntimeInfo
from mpsearch.backends.tensorrt.builder import Build
from mpsearch.files import CACHE, digest, write_whole

FOLDER = CACHE / "engines"
MAX_BYTES = 2**31
CHECKSUM = 64  # characters before each engine


def path_of(build: Build, runtime: RuntimeInfo) -> Path:
    described = asdict(replace(build.spec, model=b"", profiled=True))
    settings = build.target.build_settings
    plugins = [plugin.read_bytes() for plugin in build.target.plugins]
    return FOLDER / digest(build.spec.model, described, settings, build.libraries, str(runtime), *plugins)[:32]


def read(path: Path) -> bytes | None:
    """None unless it is there and whole."""
    with suppress(FileNotFoundError):
        stored = path.read_bytes()
        if stored[:CHECKSUM] == digest(stored[CHECKSUM:]).encode():
            path.touch()
            return stored[CHECKSUM:]
    return None


def write(path: Path, engine: bytes) -> None:
    """Those used longest ago make room."""
    write_whole(path, digest(engine).encode() + engine)
    with suppress(FileNotFoundError):  # another run is tidying too
        total = 0
        for entry in sorted(FOLDER.glob("[0-9a-f]" * 32), key=lambda entry: -entry.stat().st_mtime_ns):
            total += entry.stat().st_size
            if total > MAX_BYTES and entry != path:
                entry.unlink()
