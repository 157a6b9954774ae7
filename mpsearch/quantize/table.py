"""The calibration table: all that was learned from the calibration images, in one .npz file."""

import io
import zipfile
from dataclasses import dataclass, field, replace

import numpy as np

from mpsearch.errors import InputError
from mpsearch.files import FORMAT_VERSION, check_format
from mpsearch.quantize import rounding
from mpsearch.quantize.histogram import Histogram
from mpsearch.quantize.pixels import Pixels

Arrays = dict[str, np.ndarray]
# The parts of a stored table. Renaming a field must not rename these.
STORED = (
    *("gains", "extremes", "histograms", "known_ranges", "input_means", "pixel_grids"),
    *("weight_levels", "weight_scales", "weight_noise"),
)
UNSTRETCHED = "~unstretched"  # after a layer's name: its entries for a picture that is rounded like any tensor
UNFOLDED = "~unfolded"  # after a layer's name: its entries for the weights without the skip that is folded into them


@dataclass(frozen=True)
class CalibrationTable:
    """`gains` applies to the model as prepared, and everything else to the model that they equalize."""

    gains: Arrays = field(default_factory=dict)  # by tensor: a factor for each channel
    extremes: Arrays = field(default_factory=dict)  # by tensor: minimum and maximum
    histograms: Arrays = field(default_factory=dict)  # by tensor: bins and their counts
    known_ranges: Arrays = field(default_factory=dict)  # by tensor: what the user's own scales cover
    input_means: Arrays = field(default_factory=dict)  # by layer: one for each input channel
    pixel_grids: Arrays = field(default_factory=dict)  # by layer: the steps and centres of a picture that it reads
    weight_levels: Arrays = field(default_factory=dict)  # by layer: INT8 weights as (groups, outputs, inputs, taps)
    weight_scales: Arrays = field(default_factory=dict)  # by layer: one for each output channel
    weight_noise: Arrays = field(default_factory=dict)  # by layer: the relative error power that they add

    def histogram(self, tensor: str) -> Histogram:
        (bins, counts), (low, high) = self.histograms[tensor], self.extremes[tensor]
        return Histogram(bins, counts, float(low), float(high))

    def pixels(self, layer: str) -> Pixels | None:
        """Such a layer's weight levels and input means are those of the stretched picture."""
        return Pixels(*self.pixel_grids[layer]) if layer in self.pixel_grids else None

    def swapped(self, suffix: str) -> tuple["CalibrationTable", frozenset[str]]:
        """With the entries that end in this in their layers' places, and those layers."""
        layers = frozenset(name for name in self.weight_levels if name + suffix in self.weight_levels)
        swapped = {
            part: {name: entries[name + suffix if name in layers else name] for name in entries}
            for part in ("input_means", "weight_levels", "weight_scales", "weight_noise")
            for entries in [getattr(self, part)]
        }
        return replace(self, **swapped), layers

    def rounding_pixels(self) -> "CalibrationTable":
        """The table for a model that does not restore its pictures."""
        table, layers = self.swapped(UNSTRETCHED)
        return replace(table, pixel_grids={k: v for k, v in self.pixel_grids.items() if k not in layers})

    @property
    def saturates(self) -> bool:
        """Whether its weights were rounded without the bound that an x86 processor without VNNI needs."""
        return any(map(rounding.saturates, self.weight_levels.values()))

    def serialize(self) -> bytes:
        arrays = {"format_version": np.array(FORMAT_VERSION)}
        for key in STORED:
            entries = getattr(self, key)
            arrays[key] = np.array(list(entries), str)
            arrays |= {f"{key}.{number}": values for number, values in enumerate(entries.values())}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def parse(cls, content: bytes, where: object) -> "CalibrationTable":
        try:
            with np.load(io.BytesIO(content)) as arrays:
                check_format(arrays["format_version"], where)
                names = {key: arrays[key].tolist() for key in STORED}
                return cls(**{k: {name: arrays[f"{k}.{n}"] for n, name in enumerate(names[k])} for k in STORED})
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise InputError(
                f"{where} is damaged or not a calibration table. Delete it, and run the search again."
            ) from None
