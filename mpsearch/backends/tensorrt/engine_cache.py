"""Engines that took long to build, kept on disk by what they were built from."""

from dataclasses import asdict, replace
from pathlib import Path

from mpsearch import cache
from mpsearch.backends.interface import RuntimeInfo
from mpsearch.backends.tensorrt.builder import Build
from mpsearch.files import CACHE, digest

FOLDER = CACHE / "engines"
MAX_BYTES = 2**31


def path_of(build: Build, runtime: RuntimeInfo) -> Path:
    described = asdict(replace(build.spec, model=b"", profiled=True))
    settings = build.target.build_settings
    plugins = [plugin.read_bytes() for plugin in build.target.plugins]
    return FOLDER / digest(build.spec.model, described, settings, build.libraries, str(runtime), *plugins)[: cache.NAME]


def read(build: Build, runtime: RuntimeInfo) -> bytes | None:
    return cache.read(path_of(build, runtime))


def write(build: Build, runtime: RuntimeInfo, engine: bytes) -> None:
    cache.write(path_of(build, runtime), engine, MAX_BYTES)
