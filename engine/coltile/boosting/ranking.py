"""Lambdarank's gradients: each pair of a query's rows pulls apart by what swapping them would change in NDCG."""

from typing import Any

import numpy as np

from coltile.boosting.parameters import Parameters
from coltile.devices import Array, Backend, jit
from coltile.devices.jit import Input, Output
from coltile.models.arithmetic import exp_of, log
from coltile.models.metrics import discounts

_LEAST_GAP = float(np.float32(0.01))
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


@jit.subroutine
def _rank(scores: Any, order: Any) -> None:
    """Sort the rows by falling score, and then by number."""
    for row in range(len(scores)):
        order[row] = row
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
    scores, ranked_gains, powers = scratch[SCORE], scratch[GAIN], scratch[POWER]
    pull, curve, pulls, curves = scratch[PULL], scratch[CURVE], scratch[PULLS], scratch[CURVES]
    for query in range(len(totals)):
        first, size = queries[query], queries[query + 1] - queries[query]
        leaders = jit.least(top, size)
        _rank(gains[first : first + size], order)
        best = 0.0
        for rank in range(leaders):
            best += gains[first + order[rank]] * worth[rank]
        _rank(margins[first : first + size], order)
        for rank in range(size):
            scores[rank], ranked_gains[rank] = margins[first + order[rank]], gains[first + order[rank]]
            powers[rank] = exp_of(steepness * (scores[rank] - scores[0]))
            pulls[rank] = curves[rank] = 0
        by_gap = normalises and scores[0] != scores[size - 1]
        scale, total = steepness / best if best > 0 else 0.0, 0.0
        for upper in range(leaders):
            score, gain, power, discount = scores[upper], ranked_gains[upper], powers[upper], worth[upper]
            # This loop has no sum, so that it can be vectorised.
            for lower in range(np.uint64(upper + 1), np.uint64(size)):
                surplus = gain - ranked_gains[lower]
                change = surplus * (discount - worth[lower]) * scale
                change /= _LEAST_GAP + (score - scores[lower]) if by_gap else 1.0
                wrong = (powers[lower] if surplus > 0 else power) / (power + powers[lower])
                pull[lower] = wrong * change
                curve[lower] = steepness * (1 - wrong) * abs(wrong * change)
            own_pull, own_curve = pulls[upper], curves[upper]
            for lower in range(np.uint64(upper + 1), np.uint64(size)):
                pulls[lower] += pull[lower]
                curves[lower] += curve[lower]
                own_pull -= pull[lower]
                own_curve += curve[lower]
                total += abs(pull[lower])
            pulls[upper], curves[upper] = own_pull, own_curve
        for rank in range(size):
            out[0, first + order[rank]], out[1, first + order[rank]] = pulls[rank], curves[rank]
        totals[query] = 2 * total
