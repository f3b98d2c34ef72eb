"""Edges as the floats that a trainer compares with, and the warning for those that it cannot hold."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.errors import warn
from coltile.ops.meeting import float_edges
from coltile.types.bins import FeatureBins


def rounded_edges(feature: FeatureBins, dtype: type[np.floating[Any]]) -> NDArray[Any]:
    """A numeric feature's edges as floats. Times count their type's ticks, and booleans are 0 and 1."""
    with np.errstate(over="ignore"):
        return float_edges(feature).astype(dtype)


def blurs_an_edge(feature: FeatureBins, dtype: type[np.floating[Any]]) -> bool:
    """Whether some edge and the value just below it become one number as `dtype`."""
    edges = feature.points
    if feature.categorical or edges.dtype == np.bool_:
        return False
    with np.errstate(over="ignore"):
        below = np.nextafter(edges, edges.dtype.type(-np.inf)) if edges.dtype.kind == "f" else edges - 1
        return bool((below.astype(dtype) == edges.astype(dtype)).any())


def warn_inexact(names: Sequence[str], problem: str) -> None:
    """Warn the caller of `train` about some features, if there are any."""
    if names:
        warn(
            f"in {', '.join(map(repr, names))}, {problem}. "
            "Model.booster can send such raw values the wrong way; Model.predict is exact"
        )


def warn_of_merged_labels(bins: Mapping[str, FeatureBins]) -> None:
    warn_inexact(
        [name for name, feature in bins.items() if feature.merges_labels],
        "several labels share a code, which a booster does not know: give it Model.booster_input(frame)",
    )
