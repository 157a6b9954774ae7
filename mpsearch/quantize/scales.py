"""The numbers of 8-bit tensors and weights, from the calibration table and a target's conventions."""

import math
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.config.experiment import Calibration
from mpsearch.config.plan import Precision
from mpsearch.graph import weights
from mpsearch.graph.editor import activations, producer
from mpsearch.graph.network import Network
from mpsearch.quantize import rounding
from mpsearch.quantize.capabilities import QuantizerConfig, Scheme
from mpsearch.quantize.histogram import Range
from mpsearch.quantize.identity import identity
from mpsearch.quantize.table import UNFOLDED, CalibrationTable

FP8_MAX, FP16_MAX = 448, 65504
SMALLEST_FP16 = 2**-14  # that kernels do not flush to zero
# These move values without changing them, so their output keeps the scale of their input.
MOVES = frozenset(
    {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Split", "Slice", "Gather", "DepthToSpace"}
    | {"MaxPool", "ReduceMax"}
)
SATURATES: dict[str, Range] = {"HardSwish": (-3, np.inf), "Sigmoid": (-8, 8), "SiLU": (-8, np.inf)}


def moves_values(node: gs.Node) -> bool:
    nearest = node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"
    return (node.op in MOVES or nearest) and activations(node) == [node.inputs[0]]


@dataclass(frozen=True)
class QuantParams:
    """value = (level - zero) * scale"""

    scale: float
    zero: int
    low: int
    high: int


@dataclass(frozen=True)
class RoundedWeights:
    levels: np.ndarray  # as (groups, outputs, inputs, taps)
    scales: np.ndarray
    bias: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.levels.astype(np.float32) * self.scales.reshape(*self.levels.shape[:2], 1, 1)


class Scales:
    def __init__(self, network: Network, table: CalibrationTable, settings: Calibration, scheme: Scheme) -> None:
        self.network, self.table, self.settings, self.scheme = network, table, settings, scheme
        self.unfolded: frozenset[str] = frozenset()  # the layers whose weights leave their skip to an Add
        self._tensors = network.graph.tensors()
        self._ranges: dict[str, Range] = {}
        self._rounded: dict[tuple[str, Precision, QuantizerConfig], RoundedWeights] = {}

    @cached_property
    def rounding_pixels(self) -> "Scales":
        return Scales(self.network, self.table.rounding_pixels(), self.settings, self.scheme)

    @cached_property
    def unfolding_skips(self) -> "Scales":
        table, layers = self.table.swapped(UNFOLDED)
        scales = Scales(self.network, table, self.settings, self.scheme)
        scales.unfolded = layers
        return scales

    def _known(self, name: str) -> Range | None:
        low, high = self.table.known_ranges.get(name, (0, 0))
        if high <= low or (self.scheme.symmetric and abs(low + high) > (high - low) / 250):
            return None
        return (-high if self.scheme.symmetric else low), high

    def root(self, name: str) -> str:
        """The tensor where these values were computed."""
        while name not in self.table.known_ranges and (node := producer(self._tensors[name])) and moves_values(node):
            if node.inputs[0].name not in self.table.histograms:
                break
            name = node.inputs[0].name
        return name

    @cached_property
    def _joined(self) -> dict[str, str]:
        """The parts of a Concat that take its scale, which makes it a plain copy. They do if they lose little by it."""
        joined: dict[str, str] = {}

        def span(name: str) -> float:
            low, high = self.table.extremes[name]
            return max(-low, high) if self.scheme.symmetric else max(high, 0) - min(low, 0)

        for node in reversed(self.network.graph.nodes):
            whole = node.outputs[0].name
            if node.op == "Concat" and whole in self.table.histograms and not self.table.known_ranges:
                parts = [self.root(tensor.name) for tensor in node.inputs if tensor.name in self.table.histograms]
                owner = joined.get(whole, whole)
                free = [part for part in parts if part not in joined and not self._saturation(part)]
                if len(free) == len(node.inputs) and all(span(part) > span(owner) / 2.5 for part in parts):
                    joined |= dict.fromkeys(parts, owner)
        return joined

    def origins(self, name: str) -> list[str]:
        """The tensors whose rounding is all that rounding this one amounts to."""
        root = self.root(name)
        node = producer(self._tensors[root])
        owner = self._joined.get(root, root)
        parts = [tensor.name for tensor in node.inputs] if node and node.op == "Concat" else []
        if parts and all(
            part in self.table.histograms and self._joined.get(self.root(part)) == owner for part in parts
        ):
            return [origin for part in parts for origin in self.origins(part)]
        return [root]

    def _saturation(self, name: str) -> Range | None:
        tensor, view = self._tensors[name], self.network.view
        readers = {node.op: node for node in tensor.outputs}
        if len(tensor.outputs) == 2 and readers.keys() == {"Sigmoid", "Mul"} and name not in view.exposed:
            is_silu = view.only_reader(readers["Sigmoid"].outputs[0], "Mul") is readers["Mul"]
            return SATURATES["SiLU"] if is_silu else None
        reader = view.only_reader(tensor, *SATURATES)
        return SATURATES[reader.op] if reader else None

    def _equalized_tokens(self, name: str) -> bool:
        """Their rare peaks are the outlier channels', which matter far more than their share of the squared error."""
        return name in self.table.gains and weights.only_matmuls_read(self._tensors[name])

    def span(self, name: str) -> Range:
        root = self.root(name)
        owner = self._joined.get(root, root)
        if owner not in self._ranges:
            self._ranges[owner] = self._known(owner) or self.table.histogram(owner).choose(
                "minmax" if self.settings.method == "error" and self._equalized_tokens(owner) else self.settings.method,
                symmetric=self.scheme.symmetric,
                percentile=self.settings.percentile,
                within=self._saturation(owner) or (-np.inf, np.inf),
            )
        return self._ranges[owner]

    def params(self, name: str, precision: Precision = "int8", float_type: Precision = "fp32") -> QuantParams:
        low, high = self.span(name)
        if precision == "fp8":  # its levels are spaced by magnitude, so clipping gains nothing
            params = QuantParams(
                max(float(np.abs(self.table.extremes[self.root(name)]).max()), 1e-20) / FP8_MAX, 0, -FP8_MAX, FP8_MAX
            )
        elif self.scheme.symmetric:
            params = QuantParams(high / 127, 0, -128, 127)
        elif self._saturation(self.root(name)) == SATURATES["HardSwish"] and high < 700:
            zero = int(255 * 3 / (high + 3))  # level 0 is exactly -3, which the 8-bit HardSwish relies on
            params = QuantParams(3 / zero, zero, 0, 255)
        else:
            params = QuantParams((high - low) / 255, round(255 * -low / (high - low)), 0, 255)
        scale = np.float16(max(params.scale, SMALLEST_FP16)) if float_type == "fp16" else np.float32(params.scale)
        return QuantParams(float(scale), params.zero, params.low, params.high)

    def read_params(
        self, node: gs.Node, port: int, precision: Precision = "int8", float_type: Precision = "fp32"
    ) -> QuantParams:
        if not (pixels := self.table.pixels(node.name)):
            return self.params(node.inputs[port].name, precision, float_type)
        return QuantParams(pixels.scale, *((0, -128, 127) if self.scheme.symmetric else (128, 0, 255)))

    def tensor_noise(self, name: str) -> float:
        return self.table.histogram(name).noise(self.span(name), self._saturation(name) or (-np.inf, np.inf))

    def weights(self, node: gs.Node, precision: Precision, config: QuantizerConfig) -> RoundedWeights:
        if (key := (node.name, precision, config)) not in self._rounded:
            self._rounded[key] = self._round(node, precision, config)
        return self._rounded[key]

    def _round(self, node: gs.Node, precision: Precision, config: QuantizerConfig) -> RoundedWeights:
        matrix, bias = weights.matrix(node), weights.bias(node)
        if pixels := self.table.pixels(node.name):
            matrix = matrix * pixels.stretch[:, None]
        if node.name in self.unfolded:
            matrix = matrix - identity(matrix)
        levels, scales = self.table.weight_levels[node.name], self.table.weight_scales[node.name]
        top = FP8_MAX if precision == "fp8" else rounding.TOP
        paired = self.scheme.bounded_pairs
        fits = precision == "int8" and not (paired and rounding.saturates(levels))  # not so from another target
        wanted = scales if fits else rounding.weight_scales(matrix, top, paired=paired)
        wanted = wanted if config.per_channel else np.full_like(wanted, wanted.max())
        if config.float_type == "fp16":
            wanted = np.maximum(wanted, SMALLEST_FP16).astype(np.float16).astype(np.float32)
        if self.scheme.bias == "int32":  # and so has to fit
            wanted = np.maximum(wanted, np.abs(bias) / (self.read_params(node, 0).scale * 2**30)).astype(np.float32)
        steps = rounding.in_steps(matrix, wanted).clip(-top, top)
        if precision == "fp8":
            levels = steps.astype(ml_dtypes.float8_e4m3fn)
        else:
            unchanged = fits & (wanted == scales).reshape(*levels.shape[:2], 1, 1)
            levels = np.where(unchanged, levels, np.rint(steps)).astype(np.int8)
        rounded = RoundedWeights(levels, wanted, bias)
        if node.name in self.table.input_means:
            means = self.table.input_means[node.name].reshape(len(matrix), 1, -1)
            shift = ((rounded.values - matrix).sum(3) * means).sum(2).ravel()
            overlap = math.prod(node.attrs.get("strides", ())) if node.op == "ConvTranspose" else 1
            bias = (bias - shift / overlap).astype(np.float32)
        return RoundedWeights(levels, wanted, bias + pixels.offset(rounded.values) if pixels else bias)
