"""Say which codes a question about values is true for, where the bins settle that."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.types.bins import FeatureBins
from coltile.types.dtypes import LABELS, kind_of, storage_dtype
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


def nearest_edges(feature: FeatureBins, value: Any) -> NDArray[Any]:
    """The two edges around a value, or the last two on its side. Floats have all their digits, to be typed."""
    edges = feature.edges.astype(np.float64) if kind_of(feature.type) == "float" else feature.edges
    stored = ceiling(compared_as(value, feature.type), feature.type)
    place = (
        len(edges) if stored is None else int(np.searchsorted(feature.points, feature.points.dtype.type(stored)))
    )
    return np.asarray(edges[max(min(place - 1, len(edges) - 2), 0) :][:2])


def _places(feature: FeatureBins, values: Sequence[Any]) -> list[int | None]:
    points = feature.listed.points
    if kind_of(feature.type) in LABELS:
        return list(pc.index_in(pa.array(values, pa.large_binary()), points.view(pa.large_binary())).to_pylist())
    known = {point: place for place, point in enumerate(points.tolist())}
    return [known.get(equal_value(compared_as(value, feature.type), feature.type)) for value in values]


def may_be_unlisted(feature: FeatureBins, values: Sequence[Any], late_from: int | None) -> bool:
    """Whether some rows with one of these values may have been binned as unseen. `late_from` is as in `Lineage`."""
    sure = math.inf if late_from is None else late_from
    return any(place is None or place >= sure for place in _places(feature, values))


def answers_by_groups(feature: FeatureBins, values: Sequence[Any], covered: bool) -> Flags | None:
    """For each code, whether its categories are among the values, or None if that differs within a code."""
    codes, found = feature.listed.codes, set(_places(feature, values))
    places = [place for place in found if place is not None]
    answers = np.zeros(feature.num_codes, np.bool_)
    answers[codes[places]] = True
    divides_other = feature.other and not covered and (answers[feature.other] or None in found)
    return None if divides_other or answers[codes].sum() > len(places) else answers
