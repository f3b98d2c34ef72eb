"""Edges that a user has chosen, in a column's own type."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.errors import ArgumentError, ColumnTypeError
from coltile.limits import MAX_BINS, check_limit
from coltile.types.dtypes import LABELS, kind_of, storage_dtype
from coltile.types.scalars import ceiling, compared_as, plain_value


def stored_edges(name: str, given: Any, type: pa.DataType) -> NDArray[Any]:
    """A value reaches a stored edge exactly when ``col(name) >= edge`` is true of it."""
    if kind_of(type) in (*LABELS, "null"):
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
