"""One numeric feature's edges: chosen from its sorted distinct values and their counts, or by the user."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.errors import ArgumentError, ColumnTypeError
from coltile.limits import MAX_BINS, check_limit
from coltile.types.dtypes import STRINGS, kind_of, storage_dtype
from coltile.types.scalars import ceiling, compared_as, plain_value

Counts = NDArray[np.int64]


def edges_at(values: NDArray[Any], starts: Counts) -> NDArray[Any]:
    """The edges of bins that begin at ``values[starts]``, with 0 left out of `starts`.

    Where a bin's first value and the one before it differ as float32, the edge is the least value that
    rounds to the same float32 as the former. A trainer that narrows its input then agrees with the codes.
    """
    low, high = values[starts - 1], values[starts]
    if np.can_cast(values.dtype, np.float32):
        return high
    with np.errstate(over="ignore"):
        narrow = high.astype(np.float32)
        apart = low.astype(np.float32) < narrow
        narrow = narrow[apart]
        # Rounding treats infinity as the number that would follow the largest float32.
        below, above = (
            np.clip(side.astype(np.float64), -(2.0**128), 2.0**128)
            for side in (np.nextafter(narrow, np.float32(-np.inf)), narrow)
        )
        middle = (below + above) / 2
        if values.dtype.kind == "f":
            boundary, following = middle, np.nextafter(middle, np.inf)
        else:
            boundary = np.ceil(middle).astype(values.dtype)
            following = boundary + 1
        high[apart] = np.where(boundary.astype(np.float32) == narrow, boundary, following)
    return high


def bin_starts(counts: Counts, max_bins: int) -> Counts:
    """Where the second and later of at most `max_bins` near-equal bins begin, among distinct values.

    Counts of (1, 1, 90, 2, 2, 2, 2) in four bins give (2, 3, 5): the tied value has a bin of its own, and
    the runs beside it share the other three by their rows.
    """
    if len(counts) <= max_bins:
        return np.arange(1, len(counts))
    heavy = _heavy_values(counts, max_bins)
    ends = np.concatenate([[0], np.cumsum(counts)])
    if not len(heavy):
        return even_starts(ends, 0, len(counts), max_bins)
    fences = np.array(sorted({0, len(counts), *heavy.tolist(), *(heavy + 1).tolist()}))
    rows, sizes = np.diff(ends[fences]), np.diff(fences)
    shares = np.ones(len(rows), np.int64)
    while (spare := max_bins - int(shares.sum())) > 0:
        # Deal out the remaining bins in proportion to rows, and the last few to the fullest runs.
        hungry = shares < sizes
        fair = np.minimum(rows * (spare + shares[hungry].sum()) // rows[hungry].sum(), sizes)
        extra = np.maximum(fair - shares, 0)
        if 0 < extra.sum() <= spare:
            shares += extra
        else:
            shares[np.argmax(np.where(hungry, rows / shares, 0))] += 1
    inner = [even_starts(ends, fences[run], fences[run + 1], shares[run]) for run in np.flatnonzero(shares > 1)]
    return np.sort(np.concatenate([fences[1:-1], *inner]))


def _heavy_values(counts: Counts, max_bins: int) -> Counts:
    """The values that would fill a bin even after all commoner ones have been given theirs."""
    total = int(counts.sum())
    if int(counts.max()) * max_bins < total:
        return np.empty(0, np.int64)
    order = np.argsort(-counts, kind="stable")[: max_bins - 1]
    top = counts[order]
    fills = top * (max_bins - np.arange(len(top))) >= total - (np.cumsum(top) - top)
    order = order[: len(top) if fills.all() else int(np.argmin(fills))]
    # Each run of lighter values between two heavy ones needs a bin too. Counted commonest first, a heavy
    # value adds one fence on each side where no earlier one stands.
    rank = np.full(len(counts) + 2, len(order))
    rank[order + 1], rank[0], rank[-1] = np.arange(len(order)), -1, -1
    turn = np.arange(len(order))
    bins = 1 + np.cumsum((rank[order] > turn).astype(np.int64) + (rank[order + 2] > turn))
    return order[bins <= max_bins]


def even_starts(ends: Counts, start: int, stop: int, bins: int) -> Counts:
    """Cut values start..stop into `bins` runs of near-equal rows. ``ends[i]`` rows lie before value i.

    Users' time folds are cut by this too, so it must never change.
    """
    steps = np.arange(1, bins)
    goals = ends[start] + (ends[stop] - ends[start]) * steps // bins
    cuts = np.searchsorted(ends, goals)
    cuts -= goals - ends[cuts - 1] < ends[cuts] - goals
    # Cuts that fell on one value are moved apart, so that no bin of the budget is wasted.
    spread: Counts = np.clip(np.maximum.accumulate(cuts - steps), start, stop - bins) + steps
    return spread


def stored_edges(name: str, given: Any, type: pa.DataType) -> NDArray[Any]:
    """A value reaches a stored edge exactly when ``col(name) >= edge`` is true of it."""
    if kind_of(type) in (*STRINGS, "null"):
        raise ColumnTypeError(f"column {name!r} is {type}, and only numbers and times can have edges")
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise ColumnTypeError(f"the edges of column {name!r} must be a list of values, not {given!r}")
    edges = [plain_value(edge) for edge in given]
    check_limit(f"bins of column {name!r}", len(edges) + 1, MAX_BINS)
    numbers = [compared_as(edge, type) for edge in edges]
    stored = [ceiling(number, type) for number in numbers]
    if None in stored:
        raise ArgumentError(f"no {type} reaches the edge {edges[stored.index(None)]} of column {name!r}")
    for low, high in pairwise(range(len(edges))):
        if numbers[low] >= numbers[high]:
            raise ArgumentError(f"the edges of column {name!r} must rise, but {edges[high]} follows {edges[low]}")
        if stored[low] == stored[high]:
            raise ArgumentError(
                f"no {type} lies between the edges {edges[low]} and {edges[high]} of column {name!r}"
            )
    return np.array(stored, storage_dtype(type))


def whole_range(dtype: np.dtype[Any]) -> NDArray[Any]:
    """The extent of chosen edges. Their end bins are meant to be open, so no later value lies outside."""
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array([-np.inf, np.inf] if dtype.kind == "f" else [False, True], dtype)
