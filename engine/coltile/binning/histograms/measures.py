"""Measures of how two distributions over the same codes differ."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_HALF_A_ROW = 0.5


def weights_of_evidence(rows: NDArray[Any], events: NDArray[Any]) -> tuple[Floats, Floats]:
    """Each code's ln(share of non-events / share of events), and its part of the information value.

    A code with only one of the two gets half a row more of each, and one without rows gets 0.
    """
    others = rows - events
    padding = _HALF_A_ROW * ((events == 0) | (others == 0))
    of_others, of_events = (others + padding) / others.sum(), (events + padding) / events.sum()
    woe = np.where(rows > 0, np.log(of_others / of_events), 0.0)
    return woe, np.where(rows > 0, (of_others - of_events) * woe, 0.0)


def stability_index(first: NDArray[Any], second: NDArray[Any]) -> tuple[float, float]:
    """The population stability index of two sets of counts, and about what chance alone would give it.

    Where one side has no row it counts as half a row, but never as a greater share than the other side's:
    a small sample says nothing by lacking a rare code.
    """
    used = (first > 0) | (second > 0)
    rows = first.sum(), second.sum()
    a, b = first[used] / rows[0], second[used] / rows[1]
    a, b = (
        np.where(a, a, np.minimum(_HALF_A_ROW / rows[0], b)),
        np.where(b, b, np.minimum(_HALF_A_ROW / rows[1], a)),
    )
    return float(((a - b) * np.log(a / b)).sum()), float((len(a) - 1) * (1 / rows[0] + 1 / rows[1]))
