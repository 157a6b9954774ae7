"""Paddle inference exports: converting them, and finding their preprocessing."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeGuard

from mpsearch.config.experiment import Input
from mpsearch.errors import InputError
from mpsearch.files import CACHE, digest, write_whole
from mpsearch.graph.transforms import FILES, Size, read_transforms

# paddle2onnx 2 reads Paddle 3's .json programs, but fails on some .pdmodel files that 1.3 converts.
CONVERTERS = {
    ".pdmodel": ("paddle2onnx==1.3.1", "paddlepaddle==2.6.2", "setuptools", "packaging"),
    ".json": ("paddle2onnx==2.1.0", "paddlepaddle>=3", "setuptools", "packaging"),
}
SUFFIXES = (".pdmodel", ".pdiparams", ".json")


def is_export(model: object) -> TypeGuard[Path]:
    return isinstance(model, Path) and (model.is_dir() or model.suffix in SUFFIXES)


def _files(given: Path) -> tuple[Path, Path]:
    candidates = sorted(given.iterdir()) if given.is_dir() else [given.with_suffix(suffix) for suffix in CONVERTERS]
    programs = [path for path in candidates if path.suffix in CONVERTERS and path.is_file()]
    whole = [path for path in programs if path.with_suffix(".pdiparams").is_file()]
    if len({path.stem for path in whole}) > 1:
        raise InputError(f"{given} holds several Paddle models. Name one of {', '.join(path.name for path in whole)}.")
    if whole:
        return whole[-1], whole[-1].with_suffix(".pdiparams")
    if programs:
        raise InputError(
            f"The Paddle model {programs[-1]} has no weights: {programs[-1].stem}.pdiparams is missing beside it. "
            "Copy that file from the export, or export the model again."
        )
    raise InputError(f"{given} holds no Paddle model (.pdmodel or .json with .pdiparams). Name an ONNX file or export.")


def _command(program: Path) -> list[str]:
    """paddle2onnx pins an old onnx, so it never runs inside our environment."""
    if importlib.util.find_spec("uv"):
        converter, *others = CONVERTERS[program.suffix]
        extras = [f"--with={package}" for package in others]
        tool = [sys.executable, "-m", "uv", "tool", "run", "--python=>=3.9,<3.13"]
        return [*tool, "--from", converter, *extras, "paddle2onnx"]
    if found := shutil.which("paddle2onnx"):
        return [found]
    raise InputError("Paddle models need a converter. Install mpsearch with its `paddle` extra.")


def convert(given: Path) -> Path:
    program, weights = _files(given)
    converted = CACHE / f"paddle-{digest(program.read_bytes(), weights.read_bytes())[:24]}.onnx"
    if converted.is_file():
        return converted
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "model.onnx")
        arguments = [f"--model_dir={program.parent}", f"--model_filename={program.name}"]
        arguments += [f"--params_filename={weights.name}", f"--save_file={output}", "--opset_version=14"]
        done = subprocess.run([*_command(program), *arguments], capture_output=True, text=True, errors="replace")
        if done.returncode or not output.is_file() or not output.stat().st_size:
            said = " ".join((done.stdout + done.stderr).split())[-500:]
            raise InputError(
                f"paddle2onnx could not convert {program}. Convert it yourself and name the ONNX file: {said}"
            )
        write_whole(converted, output.read_bytes())
    return converted


def preprocessing(
    model: object,
    given: Sequence[Input] = (),
    sizes: Sequence[Size] = (),
    dims: Sequence[int | None] | None = None,
) -> Input | None:
    """What the files beside a Paddle export ask for, for pictures of these sizes and an input that declares `dims`."""
    if not is_export(model):
        return None
    folder = model if model.is_dir() else model.parent
    path = next((folder / name for name in FILES if (folder / name).is_file()), None)
    if path is None:
        return None
    own = given[0] if given else Input()
    shape = own.shape.opt if own.shape else dims or ()
    wanted = (shape[3], shape[2]) if len(shape) == 4 and shape[2] and shape[3] else None
    return read_transforms(path, sizes, wanted, replaced=wanted is not None and "resize" in own.model_fields_set)
