"""Runs the FP32 model over the calibration images and gathers what its tensors hold.

Tensors are reduced inside the graph, so memory does not grow with the number of layers or of images.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs
from threadpoolctl import threadpool_limits

from mpsearch.data.samples import Samples
from mpsearch.graph import weights
from mpsearch.graph.editor import Editor, export, ints, is_float, producer
from mpsearch.graph.inputs import batch_size, batch_values
from mpsearch.graph.network import Network, annotate
from mpsearch.graph.session import in_parallel, session, share_cores
from mpsearch.quantize.histogram import bin_counts
from mpsearch.quantize.pixels import may_read_pixels

SAMPLED_VALUES = 16_000  # of each tensor in each image
SAMPLED_POSITIONS = 128  # for the covariance of a layer's input channels
REARRANGING = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")  # their values are their input's
MAX_COVARIANCE = 2048  # channels


@dataclass
class Moments:
    """Of a layer's input channels."""

    paired: bool  # whether their covariance is wanted
    count: int = 0
    total: np.ndarray | float = 0.0
    _products: np.ndarray | float = 0.0
    _waiting: list[np.ndarray] = field(default_factory=list)

    def add(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        self.total += rows.sum(0, dtype=np.float64)
        if self.paired:
            self._waiting.append(rows.copy())
            if len(self._waiting) * len(rows) >= rows.shape[1]:  # fewer rows cost more to add than to multiply
                self._multiply()

    def _multiply(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            self._products += (rows.T @ rows).astype(float)

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self.total) / self.count

    @property
    def covariance(self) -> np.ndarray | None:
        if not self.paired:
            return None
        self._multiply()
        products = np.asarray(self._products) / self.count
        spread = products - np.outer(self.mean, self.mean)
        trust = self.count / (self.count + len(spread))  # few samples show correlations that are not there
        return trust * spread + np.diag((1 - trust) * np.abs(np.diag(spread)) + 1e-4 * np.diag(products))


@dataclass
class Statistics:
    extremes: dict[str, np.ndarray] = field(default_factory=dict)
    counts: dict[str, np.ndarray] = field(default_factory=dict)
    moments: dict[tuple[str, int], Moments] = field(default_factory=dict)  # by tensor and channel axis
    pictures: dict[str, list[np.ndarray]] = field(default_factory=dict)  # by tensor: rows for `Pixels.find`


def _float_tensors(editor: Editor, network: Network) -> list[gs.Variable]:
    """Last first. ONNX Runtime works back from the last node that nothing reads, so it then reduces each tensor as soon
    as it is made, and frees it."""
    tensors = (*editor.graph.inputs, *(tensor for node in editor.graph.nodes for tensor in node.outputs))[::-1]
    return [
        tensor for tensor in tensors if is_float(tensor) and tensor.name in network.shapes and network.size(tensor.name)
    ]


def _at_every_size(
    network: Network, samples: Samples, indices: Sequence[int]
) -> Iterator[tuple[Network, Samples, Sequence[int]]]:
    """The images at opt, and then half of them at each end of a shape range, where activations differ."""
    yield network, samples, indices
    for number, other in enumerate(samples.other_sizes):
        half = indices[number % len(indices) :: 2]
        yield annotate(network.graph, other.inputs, other.feed(half[:1])), other, half


def _stream(
    editor: Editor, wanted: Mapping[object, gs.Variable], samples: Samples, indices: Sequence[int]
) -> Iterator[dict]:
    lanes, threads = share_cores(batch_values(samples.inputs))
    runner = session(
        export(editor.graph, outputs=list(wanted.values())),
        intra_op_num_threads=threads,
        enable_mem_pattern=False,
    )
    for values in in_parallel(lambda batch: runner.run(None, samples.feed(batch)), samples.batches(indices), lanes):
        yield dict(zip(wanted, values, strict=True))


def channel_peaks(
    network: Network, channel_axes: Mapping[str, int], samples: Samples, indices: Sequence[int]
) -> dict[str, np.ndarray]:
    """The largest magnitude in each channel of these tensors."""
    editor = network.edit()
    wanted: dict[object, gs.Variable] = {}
    for tensor in _float_tensors(editor, network):
        if tensor.name in channel_axes:
            axes = np.delete(np.arange(len(tensor.shape)), channel_axes[tensor.name])
            wanted |= {
                (tensor.name, op): editor.op("peak", op, tensor, axes, keepdims=0) for op in ("ReduceMin", "ReduceMax")
            }
    peaks: dict[str, np.ndarray] = {}
    for sized in (samples, *samples.other_sizes) if wanted else ():
        for found in _stream(editor, wanted, sized, indices):
            for (name, _), values in found.items():  # the extremes of an empty tensor are infinite
                peaks[name] = np.maximum(peaks.get(name, 0), np.where(np.isinf(values), 0, np.abs(values)))
    return peaks


def gather(network: Network, samples: Samples, indices: Sequence[int]) -> Statistics:
    found = Statistics()
    for sized in _at_every_size(network, samples, indices):
        _add(found, *sized)
    return found


def _add(found: Statistics, network: Network, samples: Samples, indices: Sequence[int]) -> None:
    editor, random, batch = network.edit(), np.random.default_rng(0), batch_size(samples.inputs)
    layers = [node for node in network.layers.values() if weights.has_weights(node)]
    read = {(node.inputs[0].name, weights.channel_axis(node)) for node in layers}
    dense = {node.inputs[0].name for node in layers if weights.kind(node) != "grouped conv"}
    for name in (node.inputs[0].name for node in layers if may_read_pixels(node)):
        found.pictures.setdefault(name, [])
    wanted: dict[object, gs.Variable] = {}
    same: dict[str, str] = {}

    def some(count: int, limit: int) -> np.ndarray:
        return np.arange(count) if count <= limit else np.sort(random.choice(count, limit, replace=False))

    for tensor in _float_tensors(editor, network):
        name, shape = tensor.name, network.shapes[tensor.name]
        if name in network.varying_shapes:  # no places can be chosen before its size is known
            wanted[name, "whole"] = editor.op("sample", "Identity", tensor)
            continue
        flat = editor.op("sample", "Reshape", tensor, ints(-1))
        source = producer(tensor)
        if source and source.op in REARRANGING and isinstance(source.inputs[0], gs.Variable):
            same[name] = source.inputs[0].name
        else:
            wanted[name, "low"] = editor.op("sample", "ReduceMin", flat, keepdims=0)
            wanted[name, "high"] = editor.op("sample", "ReduceMax", flat, keepdims=0)
            if not (source and source.op in ("Conv", "Add") and network.view.only_reader(tensor, "Relu")):
                places = some(network.size(name), SAMPLED_VALUES * batch)
                wanted[name, "values"] = editor.op("sample", "GatherElements", flat, places)
        for op in ("ReduceMin", "ReduceMax") if name in found.pictures else ():
            wanted[name, op] = editor.op("sample", op, tensor, ints(*range(2, len(shape))), keepdims=0)
        for axis in (axis for axis in (1, -1) if (name, axis) in read):
            inner = math.prod(shape[2:]) if axis == 1 else 1
            outer, within = np.divmod(some(network.size(name) // shape[axis], SAMPLED_POSITIONS * batch), inner)
            places = (outer[:, None] * shape[axis] + np.arange(shape[axis])) * inner + within[:, None]
            picked = editor.op("sample", "GatherElements", flat, places.ravel())
            wanted[name, axis] = editor.op("sample", "Reshape", picked, ints(-1, shape[axis]))

    def reduced(values: Mapping[tuple[str, object], np.ndarray]) -> Iterator[tuple[str, object, np.ndarray]]:
        """Does for the tensors that came whole what the graph did for the others."""
        for (name, what), array in values.items():
            if what != "whole":
                yield name, what, array
            elif array.size:
                yield from ((name, "low", array.min()), (name, "high", array.max()))
                yield name, "values", array.ravel()[some(array.size, SAMPLED_VALUES * batch)]
                for axis in (axis for axis in (1, -1) if (name, axis) in read):
                    rows = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])
                    yield name, axis, rows[some(len(rows), SAMPLED_POSITIONS * batch)]
                    if axis == 1:
                        yield from ((name, "ReduceMin", rows.min(0)[None]), (name, "ReduceMax", rows.max(0)[None]))

    with threadpool_limits(1):
        for values in _stream(editor, wanted, samples, indices):
            for name, what, array in reduced(values):
                if name in found.pictures and what in (1, "ReduceMin", "ReduceMax"):
                    found.pictures[name].append(array.copy())
                if what in ("low", "high"):
                    low, high = found.extremes.get(name, (array, array))
                    found.extremes[name] = np.array([np.minimum(low, array), np.maximum(high, array)])
                elif what == "values":
                    found.counts[name] = found.counts.get(name, 0) + bin_counts(array).astype(np.uint32)
                elif what in (1, -1):
                    paired = name in dense and array.shape[1] <= MAX_COVARIANCE
                    found.moments.setdefault((name, what), Moments(paired)).add(array)
    for part in (found.extremes, found.counts):
        for name, origin in reversed(same.items()):
            if origin in part:
                part[name] = part[origin]
