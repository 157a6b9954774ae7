"""Rounds weights to 8 bits so that their errors cancel in the layer's output.

This is the column-by-column scheme of GPTQ (Frantar et al., 2022): each rounding error is handed on to the weights
not yet rounded, in proportion to how their inputs correlate. The correlation is taken as the product of one between
channels, which is measured, and one between taps, which is assumed. That keeps every matrix small.
"""

import numpy as np
import scipy  # which loads its parts on first use, and the worker uses none

NEIGHBOUR_CORRELATION = 0.7
DAMPING = 0.02
MAX_TAPS = 121
TOP = 127
PAIR_TOP = 128  # times the largest activation, 255, this still fits in 16 bits


def pair_starts(shape: tuple[int, ...]) -> np.ndarray:
    """Which of an output's weights, ordered by tap and then by input, an x86 processor multiplies together with the
    next. Without VNNI, it adds the two products in 16 bits. An odd number of inputs pairs up one way when it is padded
    and another when it is not, and the depthwise kernel has no pairs."""
    _, outputs, inputs, taps = shape
    return np.arange(0, 0 if outputs == inputs == 1 < shape[0] else inputs * taps - 1, 2 - inputs % 2)


def largest_pairs(matrix: np.ndarray) -> np.ndarray:
    """For each output channel, the largest magnitude that two paired weights add up to."""
    rows, first = matrix.swapaxes(2, 3).reshape(-1, matrix[0, 0].size), pair_starts(matrix.shape)
    return np.abs(np.add(rows[:, first], rows[:, first + 1], dtype=np.float32)).max(1, initial=0)


def saturates(levels: np.ndarray) -> bool:
    return bool(largest_pairs(levels).max() > PAIR_TOP)


def weight_scales(matrix: np.ndarray, top: float = TOP, *, paired: bool = False) -> np.ndarray:
    """One for each output channel. Where FP16 can hold a scale at all, it holds it exactly."""
    scales = np.abs(matrix).max(axis=(2, 3)).ravel() / top
    if paired:  # a step is left over, since both may round up
        scales = np.maximum(scales, largest_pairs(matrix) / (PAIR_TOP - 1))
    scales = np.where(scales > 1e-30, scales, 2**-14).astype(np.float32)  # a dead channel's scale still rounds its bias
    return np.where(
        (scales > 2**-14) & (scales < 2**15), (scales * (1 + 2**-10)).clip(max=2**15).astype(np.float16), scales
    )


def in_steps(matrix: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return matrix / scales.reshape(*matrix.shape[:2], 1, 1)


def tap_correlation(kernel: tuple[int, ...]) -> np.ndarray:
    correlation: np.ndarray = np.ones((1, 1))
    for size in kernel:
        correlation = np.kron(correlation, NEIGHBOUR_CORRELATION ** np.abs(np.subtract.outer(range(size), range(size))))
    return correlation


def _handing_on(covariance: np.ndarray) -> np.ndarray:
    """Row i holds the share of error i that each later weight takes."""
    damped = covariance + (DAMPING * np.trace(covariance) / len(covariance) + 1e-30) * np.eye(len(covariance))
    upper = scipy.linalg.cholesky(damped[::-1, ::-1], lower=True)[::-1, ::-1]
    inverse = scipy.linalg.solve_triangular(upper, np.eye(len(upper)))
    return (inverse / np.diag(inverse)[:, None]).astype(np.float32)


def round_weights(
    steps: np.ndarray, kernel: tuple[int, ...], covariance: np.ndarray | None, *, paired: bool = False
) -> np.ndarray:
    """`steps` is (groups, outputs, inputs, taps), in units of each channel's scale. `covariance` is between inputs."""
    groups, outputs, inputs, taps = steps.shape
    wanted = np.ascontiguousarray(steps.reshape(groups * outputs, inputs, taps).T, np.float32)
    levels = np.empty_like(wanted)
    between_taps = _handing_on(tap_correlation(kernel)) if 1 < taps <= MAX_TAPS and kernel else None
    between_inputs = None if covariance is None else np.ascontiguousarray(_handing_on(covariance).T)
    errors = np.empty_like(wanted[0])
    in_order = levels.reshape(taps * inputs, -1)
    seconds = set((pair_starts(steps.shape) + 1).tolist()) if paired else set()
    for tap in range(taps):
        if between_inputs is None and not seconds:
            levels[tap] = np.rint(wanted[tap]).clip(-TOP, TOP)
        else:
            for row, place in enumerate(range(tap * inputs, (tap + 1) * inputs)):
                value = wanted[tap, row]
                if between_inputs is not None:
                    value = value - between_inputs[row, :row] @ errors[:row]
                level = np.minimum(np.maximum(np.rint(value), -TOP), TOP)
                if place in seconds:
                    partner = in_order[place - 1]
                    level = np.minimum(np.maximum(level + partner, -PAIR_TOP), PAIR_TOP) - partner
                in_order[place], errors[row] = level, value - level
        if between_taps is not None:
            wanted[tap + 1 :] -= between_taps[tap, tap + 1 :, None, None] * (wanted[tap] - levels[tap])
    return levels.T.reshape(steps.shape).astype(np.int8)


def output_power(matrix: np.ndarray, kernel: tuple[int, ...], covariance: np.ndarray | None) -> float:
    """The variance that these weights give the layer's output, summed over its channels."""
    rows = matrix.reshape(-1, *matrix.shape[2:]).astype(np.float32)
    mixed = rows @ tap_correlation(kernel).astype(np.float32) if kernel and rows.shape[2] <= MAX_TAPS else rows
    if covariance is not None:
        mixed = np.tensordot(mixed, covariance.astype(np.float32), (1, 0)).swapaxes(1, 2)
    return float((rows * mixed).sum(dtype=np.float64))
