"""The exact quantile of each leaf's residuals, from counts that add up across blocks and workers.

Each pass counts a leaf's residuals in 256 equal ranges of their bits, and the next one looks only at the range in
which the quantile lies. That takes about five passes, and at most eight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.jit import Input, Output
from coltile.models.arithmetic import Floats
from coltile.models.metrics import ordered_bits

_BITS = 8
LEAF_BYTES = 3 * 8 << _BITS
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class Windows(NamedTuple):
    """For some leaves, the least and the greatest `ordered_bits` to count."""

    leaves: NDArray[np.int64]
    low: NDArray[np.int64]
    high: NDArray[np.int64]
    weight_unit: float


@dataclass(frozen=True)
class Buckets:
    """Each is leaves by ranges."""

    weights: NDArray[np.int64]
    least: NDArray[np.int64]
    most: NDArray[np.int64]

    def __add__(self, other: "Buckets") -> "Buckets":
        least, most = np.minimum(self.least, other.least), np.maximum(self.most, other.most)
        return Buckets(self.weights + other.weights, least, most)


def count_residuals(windows: Windows, labels: Any, margins: Any, weights: Any, order: Any, ranges: Any) -> Buckets:
    """Of one block on the host. `weights` is None where all are 1."""
    shape = len(windows.leaves), 1 << _BITS
    buckets = Buckets(np.zeros(shape, np.int64), np.full(shape, _HIGHEST), np.full(shape, _LOWEST))
    rows = labels, margins, np.empty(0, np.float32) if weights is None else weights, order, ranges
    _count(*windows, *rows, buckets.weights, buckets.least, buckets.most)
    return buckets


@jit.loop
def _count(
    leaves: Input,
    low: Input,
    high: Input,
    weight_unit: float,
    labels: Input,
    margins: Input,
    weights: Input,
    order: Input,
    ranges: Input,
    totals: Output,
    least: Output,
    most: Output,
) -> None:
    for leaf in range(len(leaves)):
        shift, width = np.uint64(0), np.uint64(high[leaf] - low[leaf])
        while width >> shift >= np.uint64(1 << _BITS):
            shift += np.uint64(1)
        for place in range(ranges[leaves[leaf], 0], ranges[leaves[leaf], 1]):
            row = order[place]
            bits = np.float64(labels[row] - margins[row] + 0.0).view(np.int64)
            key = bits ^ (bits >> 63 & _HIGHEST)
            if np.uint64(key - low[leaf]) <= width and (not len(weights) or weights[row] > 0):
                bucket = np.uint64(key - low[leaf]) >> shift
                totals[leaf, bucket] += np.int64(np.ceil(weights[row] / weight_unit)) if len(weights) else 1
                least[leaf, bucket] = key if key < least[leaf, bucket] else least[leaf, bucket]
                most[leaf, bucket] = key if key > most[leaf, bucket] else most[leaf, bucket]


def quantiles(
    count: Callable[[Windows], Buckets], leaves: NDArray[np.int64], level: float, weight_unit: float | None
) -> Floats:
    """Without weights it is interpolated between two residuals. A leaf without rows gets 0."""
    low, high, before = (np.full(len(leaves), each) for each in (_LOWEST, _HIGHEST, _LOWEST))
    buckets = count(Windows(leaves, low, high, weight_unit or 1.0))
    totals = buckets.weights.sum(axis=1)
    from_top = (totals - 1) * (1 - level)
    ranks = totals - 1 - np.floor(from_top) if weight_unit is None else np.minimum(totals * level, totals - 1)
    ranks, active = ranks.astype(np.int64), np.arange(len(leaves))
    while len(active):
        passed = np.cumsum(buckets.weights, axis=1) <= ranks[active, None]
        chosen = np.arange(len(active)), np.minimum(passed.sum(axis=1), passed.shape[1] - 1)
        low[active], high[active] = buckets.least[chosen], buckets.most[chosen]
        ranks[active] -= (buckets.weights * passed).sum(axis=1)
        before[active] = np.maximum(before[active], np.where(passed, buckets.most, _LOWEST).max(axis=1))
        if len(active := np.flatnonzero(low < high)):
            buckets = count(Windows(leaves[active], low[active], high[active], weight_unit or 1.0))
    # The next lower residual is another value only if the wanted one is the first of its equals.
    lower = np.where((ranks == 0) & (before != _LOWEST) & (weight_unit is None), before, low)
    upper, lower = (np.where(totals > 0, ordered_bits(keys).view(np.float64), 0) for keys in (low, lower))
    return np.asarray(upper - (upper - lower) * (from_top % 1))
