"""Edges as the floats that a trainer compares with, and the refusal of those that it cannot hold."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.binning.coercion import float_edges
from coltile.errors import ExportError
from coltile.types.bins import Bins, FeatureBins


def rounded_edges(feature: FeatureBins, dtype: type[np.floating[Any]]) -> NDArray[Any]:
    """A numeric feature's edges as floats. Times count their type's ticks, and ordered categories from 0."""
    if feature.ordered:
        return np.arange(1, len(feature.points)).astype(dtype)
    with np.errstate(over="ignore"):
        return float_edges(feature).astype(dtype)


def blurred_edges(feature: FeatureBins, dtype: type[np.floating[Any]] = np.float32) -> NDArray[np.bool_]:
    """For each edge, whether it and the value just below it become one number as `dtype`."""
    edges = feature.points
    if feature.ordered or edges.dtype == np.bool_:
        return np.zeros(max(feature.num_codes - 2, 0), np.bool_)
    with np.errstate(over="ignore"):
        below = np.nextafter(edges, edges.dtype.type(-np.inf)) if edges.dtype.kind == "f" else edges - 1
        # `booster_input` gives float64, so an integer can be rounded twice.
        return np.asarray(below.astype(np.float64).astype(dtype) >= rounded_edges(feature, dtype))


class Thresholds:
    """A trainer's thresholds in raw units, for a booster that is to score as its Model does."""

    def __init__(
        self,
        bins: Bins,
        of_edges: Callable[[FeatureBins], NDArray[Any]],
        blurred: Callable[[FeatureBins], NDArray[np.bool_]],
        reads: str,
    ) -> None:
        """The two functions give an item for each edge. `reads` says what the trainer makes of a value."""
        self._names, self._reads = list(bins), reads
        self._tables = [None if f.nominal else (of_edges(f).tolist(), blurred(f)) for f in bins.values()]

    def at(self, place: int, bins_left: float, below_all: float, above_all: float) -> float:
        """For a split with so many of a numeric feature's bins on its left. The last two are for none and all."""
        thresholds, blurred = self._tables[place] or ((), ())
        if not 1 <= bins_left <= len(thresholds):
            return below_all if bins_left < 1 else above_all
        if blurred[int(bins_left) - 1]:
            raise ExportError(
                f"a booster would score wrongly, since {self._reads}, and so cannot tell apart values of "
                f"{self._names[place]!r} that the trees do: use Model.predict, or train on that feature in "
                "another form, such as a date or the distance from a starting point"
            )
        return float(thresholds[int(bins_left) - 1])
