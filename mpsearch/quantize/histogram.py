"""Streaming histograms, and the four ways of choosing an 8-bit range from one.

A value's bin is the top of its float32 bits: sign, exponent and six bits of mantissa. So no range has to be known
in advance, histograms of different batches simply add, and every bin is within 1.6% of its values.
"""

from dataclasses import dataclass

import numpy as np
import scipy

DROPPED_BITS = 17
BINS = 2 ** (32 - DROPPED_BITS)
Range = tuple[float, float]


def bin_counts(values: np.ndarray) -> np.ndarray:
    return np.bincount(np.ascontiguousarray(values, np.float32).view(np.uint32).ravel() >> DROPPED_BITS, minlength=BINS)


@dataclass(frozen=True)
class Histogram:
    bins: np.ndarray  # those that are not empty
    counts: np.ndarray
    low: float  # the exact extremes, which the counts, being of a sample, may not reach
    high: float

    def _edges(self) -> np.ndarray:
        """Each bin's edge nearer to zero, and its farther one."""
        bits = (self.bins.astype(np.uint32) + np.array([[0], [1]], np.uint32)) << np.uint32(DROPPED_BITS)
        return bits.view(np.float32).astype(float).clip(self.low, self.high)

    def choose(
        self, method: str, *, symmetric: bool, percentile: float = 99.99, within: Range = (-np.inf, np.inf)
    ) -> Range:
        """`within` is where the tensor's reader stops telling values apart."""
        low, high = min(max(self.low, within[0]), 0.0), max(min(self.high, within[1]), 0.0)
        values = self._edges().mean(0).clip(low, high)
        values, weights = values[np.abs(values) > 1e-30], self.counts[np.abs(values) > 1e-30]  # zero is always exact
        if not values.size:
            low, high = (low, high) if high - low > 1e-30 else (0.0, 1.0)
        elif method == "percentile":
            order = np.argsort(values)
            shares = [1 - percentile / 100, percentile / 100]
            tails = np.interp(shares, np.cumsum(weights[order]) / weights.sum(), values[order])
            low, high = min(tails[0], 0.0), max(tails[1], 0.0)
        elif method == "entropy":
            limit = self._least_divergent(max(-low, high))
            low, high = max(low, -limit), min(high, limit)
        elif method == "error":
            shrink = np.geomspace(0.15, 1, 24)
            pairs = (shrink, shrink) if symmetric or not low else np.meshgrid(shrink[1::2], shrink[1::2])
            lows, highs = low * pairs[0].ravel(), high * pairs[1].ravel()
            if symmetric:
                lows, highs = -np.maximum(-lows, highs), np.maximum(-lows, highs)
            best = _squared_error(values, weights, lows[:, None], highs[:, None]).argmin()
            low, high = lows[best], highs[best]
        return (-float(max(-low, high)), float(max(-low, high))) if symmetric else (float(low), float(high))

    def _least_divergent(self, top: float) -> float:
        """The limit on |x| at which 128 levels lose the least information, by Kullback-Leibler divergence."""
        far = np.abs(self._edges()[1])
        order = np.argsort(far)[np.sort(far) > 1e-30]
        density = np.diff(np.interp(np.linspace(0, top, 2049), [0, *far[order]], [0, *np.cumsum(self.counts[order])]))
        divergences = {}
        for width in range(2, 17):
            kept = density[: 128 * width]
            clipped = np.append(kept[:-1], density[len(kept) - 1 :].sum())
            coarse = np.repeat(kept.reshape(128, width).mean(1), width) + 1e-9
            divergences[width] = scipy.special.rel_entr(
                clipped / max(clipped.sum(), 1e-30), coarse / coarse.sum()
            ).sum()
        return top * min(divergences, key=divergences.__getitem__) / 16

    def noise(self, span: Range, within: Range = (-np.inf, np.inf)) -> float:
        """The power of the error that 8 bits over `span` add, relative to the tensor's own."""
        values = self._edges().mean(0).clip(*within)
        weights = self.counts * (np.abs(values) > 1e-30)
        return float(_squared_error(values, weights, *span) / max(np.square(values) @ weights, 1e-30))


def _squared_error(
    values: np.ndarray, weights: np.ndarray, low: np.ndarray | float, high: np.ndarray | float
) -> np.ndarray:
    clipping = np.square(values - np.clip(values, low, high))
    return (clipping + np.square((high - low) / 255) / 12) @ weights
