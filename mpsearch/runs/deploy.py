"""Runs a finished run's best model in this process."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpsearch.backends import cuda
from mpsearch.backends.provider import provider
from mpsearch.config.experiment import Target
from mpsearch.errors import BuildError, InputError
from mpsearch.files import PLAN, checksum
from mpsearch.report.summary import Weights, read_summary
from mpsearch.runs.pictures import Pictures


class Model:
    """Takes what the exported model takes, and gives what it gives. Use it from one thread at a time."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        summary = read_summary(folder)
        source, runtime, path = provider(summary.target), summary.runtime, folder / summary.deployed
        self._inputs, self._on_gpu = summary.inputs, source.on_gpu
        self._usual = {name: (tuple(port.opt), np.dtype(port.dtype)) for name, port in summary.inputs.items()}
        self._pictures = Pictures(summary) if summary.takes_pixels else None
        settings = Target(threads=threads or os.cpu_count() or 1, plugins=tuple(map(Path, summary.plugins)))
        library = next(module for module, title in source.libraries.items() if title == runtime.library)
        built_by = f"{runtime.library} {runtime.version} for {runtime.device}"
        cure = f"Build it here with `mpsearch build {PLAN}`."
        if summary.weights is Weights.FULL_RANGE and "int8" in summary.best.layers and source.saturates():
            raise BuildError(f"{path}, built by {built_by}, would give wrong answers here, without VNNI. {cure}")
        if checksum(path) != summary.checksums.get(path.name, checksum(path)):
            raise InputError(f"{path} is missing, or not the file that was checked. Run the experiment again.")
        try:
            self._engine = source.open(library, settings).load(path.read_bytes())
        except Exception as error:  # each runtime has types of its own
            raise BuildError(f"{path}, built by {built_by}, does not load here: {error} {cure}") from error
        weakref.finalize(self, self._engine.close)

    def __call__(self, *arrays: Any, **named: Any) -> np.ndarray | dict[str, np.ndarray]:
        """Inputs are NumPy arrays, or anything with `__cuda_array_interface__`, which is read where it lies. The
        result is a NumPy array, or a dict of them if the model has several outputs. An export that takes pixels also
        takes a picture, or a list of them."""
        given = dict(zip(self._inputs, arrays, strict=False)) | named
        if given.keys() != self._inputs.keys() or len(arrays) + len(named) != len(given):
            raise InputError(f"The model takes {', '.join(self._inputs)}: give each once, in that order or by name.")
        results = self._engine.run({name: self._checked(name, value) for name, value in given.items()})
        return dict(results) if len(results) > 1 else next(iter(results.values()))

    def buffer(self, name: str | None = None, shape: Sequence[int] | None = None) -> np.ndarray:
        """An array to fill with frames and pass to this model again and again. A GPU reads it without the extra copy
        that other arrays need. It is for the first input at its usual shape, unless these say otherwise."""
        name = next(iter(self._inputs)) if name is None else name
        if name not in self._inputs:
            raise InputError(f"The model takes {', '.join(self._inputs)}, and no '{name}'.")
        wanted = self._inputs[name]
        return self._engine.buffer(shape or wanted.opt, np.dtype(wanted.dtype))

    def _checked(self, name: str, value: Any) -> Any:
        wanted = self._inputs[name]
        if type(value) is np.ndarray and (value.shape, value.dtype) == self._usual[name] and value.flags.c_contiguous:
            return value
        interface: Mapping[str, Any] | None = getattr(value, "__cuda_array_interface__", None)
        if self._pictures and not interface:
            value = self._pictures.batch(value)
        shape = list(interface["shape"] if interface else np.shape(value))
        fits = len(shape) == len(wanted.opt) and all(
            a <= b <= c for a, b, c in zip(wanted.min, shape, wanted.max, strict=True)
        )
        if not fits:
            allowed = wanted.opt if wanted.min == wanted.max else f"{wanted.min} to {wanted.max}"
            raise InputError(f"'{name}' has shape {shape}, but the model was built for {allowed}.")
        dtype = np.dtype(interface["typestr"]) if interface else np.asarray(value).dtype
        if dtype != wanted.dtype and (interface or dtype.kind != np.dtype(wanted.dtype).kind):
            how = "pixels from 0 to 255" if self._pictures else "preprocessed as in the experiment"
            raise InputError(f"'{name}' is {dtype}, but the model takes {wanted.dtype}, {how}.")
        if interface is None:
            return np.ascontiguousarray(value, wanted.dtype)
        view = cuda.view(interface)
        return view if self._on_gpu else view.numpy()


def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """`threads` is for ONNX Runtime, and defaults to one for each core."""
    return Model(Path(folder), threads)
