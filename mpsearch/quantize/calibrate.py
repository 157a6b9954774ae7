"""Makes the calibration table, or finds it in the cache."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.config.experiment import Calibration
from mpsearch.data.samples import Samples
from mpsearch.data.split import spread
from mpsearch.files import CACHE, FORMAT_VERSION, device_lock, digest, write_whole
from mpsearch.graph import weights
from mpsearch.graph.network import Network
from mpsearch.graph.prequantized import KnownScales
from mpsearch.quantize import rounding, statistics
from mpsearch.quantize.equalize import (
    ACTIVATIONS,
    candidates,
    choose_gains,
    choose_token_gains,
    equalize,
    token_candidates,
)
from mpsearch.quantize.identity import holds_skip, identity
from mpsearch.quantize.pixels import Pixels, may_read_pixels
from mpsearch.quantize.table import UNFOLDED, UNSTRETCHED, CalibrationTable

PEAK_IMAGES = 32  # gains need only rough ranges


def cached_table(
    network: Network,
    samples: Samples,
    indices: Sequence[int],
    settings: Calibration,
    known: KnownScales,
    *,
    paired: bool,
) -> bytes:
    """The key covers all that the table depends on. The method is not in it: one table serves all four."""
    key = digest(
        [FORMAT_VERSION, UNSTRETCHED, UNFOLDED, ACTIVATIONS],
        network.serialize(),
        [entry.shape.opt for entry in network.inputs],
        samples.identity(indices),
        [settings.equalize, settings.correct_weights, settings.exact_pixels, known.ranges, known.weights, paired],
    )
    path = CACHE / f"table-{key[:24]}.npz"
    if not path.is_file():
        with device_lock("cpu"):
            write_whole(path, calibrate(network, samples, indices, settings, known, paired=paired).serialize())
    content = path.read_bytes()
    CalibrationTable.parse(content, path)
    return content


def calibrate(
    network: Network,
    samples: Samples,
    indices: Sequence[int],
    settings: Calibration,
    known: KnownScales,
    *,
    paired: bool = False,
) -> CalibrationTable:
    """With `paired`, weights keep to the bound on pairs that x86 processors without VNNI need."""
    table = CalibrationTable()
    free = not (known.ranges or known.weights)  # the user's scales are for the tensors as they are
    if settings.equalize and free:
        maps, tokens = candidates(network), token_candidates(network)
        axes = dict.fromkeys(maps, 1) | dict.fromkeys(tokens, -1)
        peaks = statistics.channel_peaks(network, axes, samples, spread(indices, PEAK_IMAGES))
        table.gains.update(choose_gains(network, {name: peak for name, peak in peaks.items() if name in maps}))
        table.gains.update(choose_token_gains({name: peak for name, peak in peaks.items() if name in tokens}))
        network = equalize(network, table.gains)
    found = statistics.gather(network, samples, indices)
    table.extremes.update(found.extremes)
    for name, counts in found.counts.items():
        if np.isfinite(found.extremes[name]).all():
            table.histograms[name] = np.array([np.flatnonzero(counts), counts[counts > 0]], np.uint32)
    table.known_ranges.update({name: np.array(span) for name, span in known.ranges.items() if name in table.histograms})
    for name, node in network.layers.items():
        if weights.has_weights(node) and node.inputs[0].name in table.histograms:
            wanted = settings.exact_pixels and free and may_read_pixels(node)
            if wanted and (pixels := Pixels.find(np.concatenate(found.pictures[node.inputs[0].name]))):
                table.pixel_grids[name] = np.array([pixels.steps, pixels.centres])
            moments = found.moments[node.inputs[0].name, weights.channel_axis(node)]
            keys = [name]
            if name in table.pixel_grids:
                keys.append(name + UNSTRETCHED)
            elif free and not paired and holds_skip(node):  # a CPU cannot fuse the skip
                keys.append(name + UNFOLDED)
            for key in keys:
                given = known.weights.get(name)
                _round(table, key, node, moments, given, paired=paired, correct=settings.correct_weights)
    return table


def _round(
    table: CalibrationTable,
    key: str,
    node: gs.Node,
    moments: statistics.Moments,
    given: list[float] | None,
    *,
    paired: bool,
    correct: bool,
) -> None:
    matrix, mean = weights.matrix(node), moments.mean
    kernel = tuple(node.inputs[1].shape[2:]) if node.op == "Conv" else ()
    covariance = moments.covariance if len(matrix) == 1 else None
    covariance = covariance if covariance is not None and np.isfinite(covariance).all() else None
    if pixels := table.pixels(key):
        matrix, mean = matrix * pixels.stretch[:, None], mean / pixels.stretch
        covariance = None if covariance is None else covariance / np.outer(pixels.stretch, pixels.stretch)
    signal = max(rounding.output_power(matrix, kernel, covariance), 1e-30)
    if key.endswith(UNFOLDED):
        matrix = matrix - identity(matrix)
    scales = rounding.weight_scales(matrix, paired=paired)
    if given and len(given) in (1, len(scales)) and min(given) > 0:
        own = np.broadcast_to(np.array(given, np.float32), scales.shape)
        steps = rounding.in_steps(matrix, own)
        on_grid = np.abs(steps - np.rint(steps).clip(-128, 127)).max() < 0.01
        if on_grid and not (paired and rounding.saturates(np.rint(steps))):
            scales, correct = own, False
    steps = rounding.in_steps(matrix, scales)
    levels = rounding.round_weights(steps, kernel, covariance, paired=paired) if correct else np.rint(steps)
    levels = levels.astype(np.int8)
    error = rounding.in_steps(levels - steps, 1 / scales)
    table.weight_levels[key], table.weight_scales[key] = levels, scales
    table.weight_noise[key] = np.array(rounding.output_power(error, kernel, covariance) / signal)
    if correct:
        table.input_means[key] = mean.astype(np.float32)
