"""Rounds weights to 8 bits so that their errors cancel in the layer's output.

This is the column-by-column scheme of GPTQ (Frantar et al., 2022): each rounding error is handed on to the weights
not yet rounded, in proportion to how their inputs correlate. The correlation is taken as the product of one between
channels, which is measured, and one between taps, which is assumed. That keeps every matrix small.
"""

import numpy as np
from scipy.linalg import cholesky, solve_triangular

NEIGHBOUR_CORRELATION = 0.7
DAMPING = 0.02
MAX_TAPS = 121


def weight_scales(matrix: np.ndarray, top: float) -> np.ndarray:
    """One for each output channel. Where FP16 can hold a scale at all, it holds it exactly."""
    scales = np.abs(matrix).max(axis=(2, 3)).ravel() / top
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
    upper = cholesky(damped[::-1, ::-1], lower=True)[::-1, ::-1]
    inverse = solve_triangular(upper, np.eye(len(upper)))
    return (inverse / np.diag(inverse)[:, None]).astype(np.float32)


def round_weights(steps: np.ndarray, kernel: tuple[int, ...], covariance: np.ndarray | None, top: int) -> np.ndarray:
    """`steps` is (groups, outputs, inputs, taps), in units of each channel's scale. `covariance` is between inputs."""
    groups, outputs, inputs, taps = steps.shape
    wanted = np.ascontiguousarray(steps.reshape(groups * outputs, inputs, taps).T, np.float32)
    levels = np.empty_like(wanted)
    between_taps = _handing_on(tap_correlation(kernel)) if 1 < taps <= MAX_TAPS and kernel else None
    between_inputs = None if covariance is None else np.ascontiguousarray(_handing_on(covariance).T)
    errors = np.empty_like(wanted[0])
    for tap in range(taps):
        if between_inputs is None:
            levels[tap] = np.rint(wanted[tap]).clip(-top, top)
        else:
            for row in range(inputs):
                value = wanted[tap, row] - between_inputs[row, :row] @ errors[:row]
                levels[tap, row] = np.minimum(np.maximum(np.rint(value), -top), top)
                errors[row] = value - levels[tap, row]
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
