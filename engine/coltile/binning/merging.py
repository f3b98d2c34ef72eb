"""Merge a feature's bins into the few that tell most about a binary label.

Among all ways to join neighbours within the limits, dynamic programming finds the one of greatest information
value. The neighbours of a category are those with the nearest event rates.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.binning.fitting.edges import bin_starts
from coltile.columns.arrow import host_array
from coltile.types.bins import Categories, FeatureBins

Counts = NDArray[np.int64]

_MOST_STATES = 1 << 23
"""The size of the search. For 8 merged bins it takes 1,024 fine ones, and more are first joined evenly."""
_PRICE_OF_A_BIN = 1e-12
"""Above the rounding of a sum, so that bins with the same event rate are not kept apart."""


@dataclass(frozen=True)
class Limits:
    max_bins: int
    least_rows: int
    monotone: bool


def merged(feature: FeatureBins, rows: Counts, events: Counts, limits: Limits) -> FeatureBins:
    """`rows` and `events` are by code. The missing code stays apart, and each other bin gets both outcomes."""
    totals = int(events.sum()), int((rows - events).sum())
    rows, events = rows[1:], events[1:]
    if not feature.categorical:
        starts = best_starts(rows, events, totals, limits)
        return (
            feature
            if len(starts) == len(feature.points)
            else replace(feature, points=feature.points[starts - 1], values=None)
        )
    if feature.ordered:
        starts = best_starts(rows, events, totals, limits)
        return _grouped(feature, np.searchsorted(starts, np.arange(len(rows)), side="right"))
    # A category without rows is taken for an average one.
    rates = np.where(rows > 0, events / np.maximum(rows, 1), totals[0] / sum(totals))
    order = np.argsort(rates, kind="stable")
    starts = best_starts(rows[order], events[order], totals, replace(limits, monotone=False))
    groups = np.empty(len(order), np.int64)
    groups[order] = np.searchsorted(starts, np.arange(len(order)), side="right")
    return _grouped(feature, groups)


def _grouped(feature: FeatureBins, groups: Counts) -> FeatureBins:
    """`groups` has a number for each code but 0. A group is named by its least category."""
    categories, codes = feature.listed
    order = np.argsort(replace(feature, points=categories).categories, kind="stable")
    category_groups = groups[codes[order] - 1]
    firsts = np.sort(np.unique(category_groups, return_index=True)[1])
    rest = np.setdiff1d(np.arange(len(order)), firsts)
    # A group without a listed category is that of the other categories alone, and comes last.
    new_codes = np.full(len(groups), len(firsts) + 1)
    new_codes[category_groups[firsts]] = np.arange(1, len(firsts) + 1)
    return replace(
        feature,
        points=_at(categories, order[firsts]),
        extended=False,
        ordered=False,
        shared=Categories(_at(categories, order[rest]), new_codes[category_groups[rest]]) if len(rest) else None,
        other=int(new_codes[groups[feature.other - 1]]) if feature.other else 0,
    )


def _at(points: Any, places: Counts) -> Any:
    return points[places] if isinstance(points, np.ndarray) else points.take(host_array(places))


def best_starts(rows: Counts, events: Counts, totals: tuple[int, int], limits: Limits) -> Counts:
    """Where the second and later of the merged bins begin. `totals` are all events, and all non-events."""
    (used,) = rows.nonzero()
    if len(used) < 2:
        return used[:0]
    most_bins = min(limits.max_bins, len(used), max(int(rows.sum()) // max(limits.least_rows, 1), 1))
    candidates = math.isqrt(_MOST_STATES // max(most_bins, 8))
    cuts = np.concatenate([[0], used[bin_starts(rows[used], candidates)], [len(rows)]])
    run_rows, run_events = (_between(np.concatenate([[0], np.cumsum(each)])[cuts]) for each in (rows, events))
    allowed = (run_rows >= limits.least_rows) & (run_events > 0) & (run_events < run_rows)
    with np.errstate(all="ignore"):
        of_events, of_others = run_events / totals[0], (run_rows - run_events) / totals[1]
        worth = np.where(
            allowed, (of_others - of_events) * np.log(of_others / of_events) - _PRICE_OF_A_BIN, -np.inf
        )
        rates = np.where(allowed, run_events / run_rows, 0.0)
    trends = [rates, -rates] if limits.monotone else [np.zeros_like(rates)]
    _, best = max((_best_path(worth, trend, most_bins) for trend in trends), key=lambda path: path[0])
    return cuts[best]


def _between(running: Counts) -> Counts:
    """The sum from each cut to each other one."""
    return running[None, :] - running[:, None]


def _best_path(worth: NDArray[np.float64], trend: NDArray[np.float64], most_bins: int) -> tuple[float, list[int]]:
    """The inner cuts of the runs with the greatest total worth, along which `trend` never falls, and that total."""
    end = len(worth) - 1
    # best[n, i, j] is for n + 1 runs, of which the last goes from cut i to cut j.
    best = np.full((most_bins, end + 1, end + 1), -np.inf)
    best[0, 0] = worth[0]
    for cut in range(1, end):
        order = np.argsort(trend[:cut, cut], kind="stable")
        best_up_to = np.maximum.accumulate(best[:-1, order, cut], axis=1)
        usable = np.searchsorted(trend[order, cut], trend[cut, cut + 1 :], side="right")
        before = np.where(usable > 0, best_up_to[:, usable - 1], -np.inf)
        best[1:, cut, cut + 1 :] = before + worth[cut, cut + 1 :]
    runs, start = divmod(int(np.argmax(best[:, :, end])), end + 1)
    total, stop, path = float(best[runs, start, end]), end, []
    for earlier in reversed(range(runs)):
        path.append(start)
        fitting = np.where(trend[:, start] <= trend[start, stop], best[earlier, :, start], -np.inf)
        start, stop = int(np.argmax(fitting)), start
    return total, path[::-1]
