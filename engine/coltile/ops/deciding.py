"""Say which codes a question in raw units is true for, where the bins settle that."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.errors import ArgumentError
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import storage_dtype
from coltile.types.scalars import ceiling, compared_as, equal_value, exact

Flags = NDArray[np.bool_]


def answers_by_edges(feature: FeatureBins, ufunc: str, value: Any) -> Flags | None:
    """The result of ``ufunc(x, value)`` for each code of a numeric feature, or None if it differs inside a bin.

    The answer for code 0 is False.
    """
    number = compared_as(value, feature.type)
    if number != number:
        return np.zeros(feature.num_codes, np.bool_)
    least_reaching = ceiling(number, feature.type)
    attainable = equal_value(number, feature.type) is not None
    least_above = _following(least_reaching, feature.type) if attainable else least_reaching
    reaching, above = _first_code(feature, least_reaching), _first_code(feature, least_above)
    if ufunc == "equal" and not attainable:
        reaching = above = 1
    end = feature.num_codes
    start, stop = {
        "less": (1, reaching),
        "less_equal": (1, above),
        "equal": (reaching, above),
        "greater_equal": (reaching, end),
        "greater": (above, end),
    }[ufunc]
    if start is None or stop is None:
        return None
    answers = np.zeros(end, np.bool_)
    answers[start:stop] = True
    return answers


def _following(stored: Any, type: pa.DataType) -> Any:
    """The next stored value of a type, or None after the last."""
    dtype = storage_dtype(type)
    if dtype.kind != "f":
        return ceiling(exact(stored, type) + Fraction(exact(1, type)), type)
    with np.errstate(over="ignore"):
        return None if stored == math.inf else float(np.nextafter(dtype.type(stored), dtype.type(math.inf)))


def _first_code(feature: FeatureBins, stored: Any) -> int | None:
    """The code at which the values from `stored` on begin, or None if that is inside a bin."""
    if stored is None:
        return feature.num_codes
    if stored == ceiling(-math.inf, feature.type):
        return 1
    matches = np.flatnonzero(feature.points == feature.points.dtype.type(stored))
    return int(matches[0]) + 2 if len(matches) else None


def inside_a_bin(
    name: str, feature: FeatureBins, value: Any, edges: NDArray[Any], advice: str = ""
) -> ArgumentError:
    """The refusal of a threshold. `edges` are the feature's, as they are to be named."""
    stored = ceiling(compared_as(value, feature.type), feature.type)
    place = (
        len(edges) if stored is None else int(np.searchsorted(feature.points, feature.points.dtype.type(stored)))
    )
    nearest = edges[max(min(place - 1, len(edges) - 2), 0) :][:2]
    remedy = f"the nearest edges are {' and '.join(map(str, nearest))}{advice}" if len(edges) else "it has no edges"
    return ArgumentError(f"threshold {value} lies inside a bin of column {name!r}: {remedy}")


def value_codes_below(feature: FeatureBins, value: Any) -> int:
    """How many of a discrete feature's fitted values are below a number."""
    stored = ceiling(compared_as(value, feature.type), feature.type)
    values = feature.values
    return len(values) if stored is None else int(np.searchsorted(values, values.dtype.type(stored)))
