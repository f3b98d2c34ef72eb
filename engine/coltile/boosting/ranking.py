"""Lambdarank's gradients: each pair of a query's rows pulls apart by what swapping them would change in NDCG."""

from typing import Any

import numpy as np

from coltile.boosting.parameters import Parameters
from coltile.devices import Array, Backend, jit
from coltile.devices.jit import Input, Output
from coltile.models.arithmetic import exp_of, log
from coltile.models.metrics import discounts

_LEAST_GAP = float(np.float32(0.01))
_MOST_COUNTED_ROWS = 256
"""Up to so many, counting the rows ahead of each is quicker than sorting, whose branches are mispredicted."""
_SHELL_GAPS = (3785, 1695, 749, 301, 132, 57, 23, 10, 4, 1)
SCORE, GAIN, POWER, PULL, CURVE, PULLS, CURVES = range(7)
"""The scratch of a query, by rank."""


def lambdas(backend: Backend, params: Parameters, margins: Array, labels: Array, queries: Array) -> tuple[Any, Any]:
    """The gradients and hessians of a block of whole queries. Equal margins rank in the order of their rows."""
    margins, labels, queries = backend.download_all([margins, labels, queries])
    sizes = np.diff(queries)
    gains, longest = np.asarray(params.label_gain, np.float64)[labels.astype(np.intp)], int(sizes.max())
    out, totals = np.empty((2, len(margins))), np.empty(len(sizes))
    scratch = np.empty(longest, np.int64), np.empty((CURVES + 1, longest))
    rules = params.lambdarank_truncation_level, params.sigmoid, params.lambdarank_norm
    _lambdas(margins, gains, queries, discounts(longest), *rules, *scratch, out, totals)
    if params.lambdarank_norm:
        out *= np.repeat(log(1 + totals) / log(2.0) / np.where(totals > 0, totals, 1), sizes)
    gradients, hessians = backend.upload_all(list(out))
    return gradients, hessians


@jit.inlined
def _row(array: Any, number: int) -> Any:
    return jit.pointer(np.int64(array.ctypes.data) + number * array.strides[0], np.float64)


@jit.subroutine
def _rank(scores: Any, order: Any) -> None:
    """Sort the rows by falling score, and then by number."""
    for row in range(len(scores)):
        order[row] = row
    if len(scores) <= _MOST_COUNTED_ROWS:
        values = _row(scores, 0)
        for row in range(len(scores)):
            ahead, score = 0, values[row]
            for other in range(len(scores)):
                ahead += (values[other] > score) | ((values[other] == score) & (other < row))
            order[ahead] = row
        return
    for gap in _SHELL_GAPS:
        for start in range(gap, len(scores)):
            row, place = order[start], start
            while place >= gap:
                other = order[place - gap]
                if scores[other] > scores[row] or (scores[other] == scores[row] and other < row):
                    break
                order[place] = other
                place -= gap
            order[place] = row


@jit.subroutine
def _best_gain(gains: Any, worth: Any, leaders: int) -> float:
    """The DCG of the best order. A query has few distinct gains, which are taken from the greatest down."""
    total, rank, ceiling = 0.0, 0, np.inf
    while rank < leaders:
        greatest, count = 0.0, 0
        for gain in gains:
            greatest = gain if greatest < gain < ceiling else greatest
        for gain in gains:
            count += gain == greatest
        for place in range(rank, jit.least(rank + count, leaders)):
            total += greatest * worth[place]
        rank, ceiling = rank + count, greatest
    return total


@jit.loop
def _lambdas(
    margins: Input,
    gains: Input,
    queries: Input,
    worth: Input,
    top: int,
    steepness: float,
    normalises: bool,
    order: Output,
    scratch: Output,
    out: Output,
    totals: Output,
) -> None:
    """`worth` has each rank's discount. `totals` gets twice the summed pull of each query's pairs."""
    scores, ranked_gains, powers = _row(scratch, SCORE), _row(scratch, GAIN), _row(scratch, POWER)
    pull, curve, pulls, curves = (
        _row(scratch, PULL),
        _row(scratch, CURVE),
        _row(scratch, PULLS),
        _row(scratch, CURVES),
    )
    discount_at = _row(worth, 0)
    for query in range(len(totals)):
        first, size = queries[query], queries[query + 1] - queries[query]
        leaders = jit.least(top, size)
        best = _best_gain(gains[first : first + size], worth, leaders)
        _rank(margins[first : first + size], order)
        for rank in range(size):
            scores[rank], ranked_gains[rank] = margins[first + order[rank]], gains[first + order[rank]]
            pulls[rank] = curves[rank] = 0
        highest = scores[0]
        for rank in range(size):
            powers[rank] = exp_of(steepness * (scores[rank] - highest))
        by_gap = normalises and highest != scores[size - 1]
        least_gap, gap_share = (_LEAST_GAP, 1.0) if by_gap else (1.0, 0.0)
        scale, total = steepness / best if best > 0 else 0.0, 0.0
        for upper in range(leaders):
            score, gain, power, discount = scores[upper], ranked_gains[upper], powers[upper], worth[upper]
            # These loops have no sum, and few arrays that could overlap, so that they are vectorised.
            for lower in range(upper + 1, size):
                surplus, gap = gain - ranked_gains[lower], least_gap + gap_share * (score - scores[lower])
                wrong_over_gap = (powers[lower] if surplus > 0 else power) / ((power + powers[lower]) * gap)
                pull[lower] = wrong_over_gap * (surplus * (discount - discount_at[lower]) * scale)
                curve[lower] = steepness * (1 - wrong_over_gap * gap) * abs(pull[lower])
            own_pull, own_curve = pulls[upper], curves[upper]
            for lower in range(upper + 1, size):
                pulls[lower], curves[lower] = pulls[lower] + pull[lower], curves[lower] + curve[lower]
            for lower in range(upper + 1, size):
                own_pull, own_curve, total = (
                    own_pull - pull[lower],
                    own_curve + curve[lower],
                    total + abs(pull[lower]),
                )
            pulls[upper], curves[upper] = own_pull, own_curve
        for rank in range(size):
            out[0, first + order[rank]], out[1, first + order[rank]] = pulls[rank], curves[rank]
        totals[query] = 2 * total
