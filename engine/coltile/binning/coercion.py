"""Restate a feature's bins in the type of a column that they were not fitted on.

Values meet bins by value, but for the rounding that trainers do. Bins that were fitted on float32 or float16
take a wider number for the nearest of that type, and bins of integers take a float for the nearest float32.
A float32 is also the float64 category that rounds to it, if just one does.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.types.bins import Categories, FeatureBins
from coltile.types.dtypes import kind_of, storage_dtype, value_type
from coltile.types.scalars import Exact, ceiling, exact


def least_rounding_to(narrow: NDArray[Any], wide: type[np.floating[Any]]) -> NDArray[Any]:
    """For each of some floats, the least number of a wider type that rounds to it."""
    # Rounding treats infinity as the number that would follow the largest.
    beyond = 2.0 ** np.finfo(narrow.dtype).maxexp
    with np.errstate(over="ignore"):
        sides = np.nextafter(narrow, narrow.dtype.type(-np.inf)), narrow
        below, above = (np.clip(side.astype(wide), -beyond, beyond) for side in sides)
        middle = np.where(narrow == -np.inf, wide(-np.inf), (below + above) / 2)
        return np.where(middle.astype(narrow.dtype) == narrow, middle, np.nextafter(middle, wide(np.inf)))


def _moved_edges(edges: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """The edges on their float32 rounding boundaries, and those of which that moves no value of their own type."""
    if edges.dtype == np.float16:
        edges = least_rounding_to(edges, np.float32)
    edges = edges.view(np.uint8) if edges.dtype == np.bool_ else edges
    with np.errstate(over="ignore"):
        below = np.nextafter(edges, edges.dtype.type(-np.inf)) if edges.dtype.kind == "f" else edges - 1
        narrow = edges.astype(np.float32)
        return least_rounding_to(narrow, np.float64), below.astype(np.float32) < narrow


def float_edges(feature: FeatureBins) -> NDArray[np.float64]:
    """The edges that a float64 meets. Times count their type's ticks."""
    moved, movable = _moved_edges(feature.points)
    return np.where(movable, moved, feature.points.astype(np.float64))


def points_as(feature: FeatureBins, type: pa.DataType) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A feature's edges or categories, each rounded up into another type, and which of them stayed equal.

    A value of that type reaches a point exactly when it reaches the rounded one. Points above all of its
    values are left off the end. Where `rounding_type` gives a type, values are rounded to that first.
    """
    if type == feature.type:
        return feature.points, np.ones(len(feature.points), np.bool_)
    if type == pa.float64() and kind_of(feature.type) == "float" and not feature.categorical:
        # The commonest case, and one in which nothing has to be rounded.
        return float_edges(feature), np.ones(len(feature.points), np.bool_)
    numbers: list[Exact] = [exact(point, feature.type) for point in feature.points.tolist()]
    if not feature.categorical and "float" in (kind_of(type), kind_of(feature.type)):
        moved, movable = (each.tolist() for each in _moved_edges(feature.points))
        numbers = [exact(moved[n], pa.float64()) if movable[n] else number for n, number in enumerate(numbers)]
    rounded = [point for number in numbers if (point := ceiling(number, type)) is not None]
    same = [exact(point, type) == number for point, number in zip(rounded, numbers, strict=False)]
    return np.array(rounded, storage_dtype(type)), np.array(same, np.bool_)


def categories_as(feature: FeatureBins, type: pa.DataType) -> Categories:
    """The listed numbers or times that another type has too, sorted and in that type, with their codes."""
    points, codes = feature.listed
    order = np.argsort(points)
    if narrows(feature, type):
        return _narrowed(points[order], codes[order])
    points, same = points_as(replace(feature, points=points[order]), type)
    return Categories(points[same], codes[order][: len(points)][same])


def narrows(feature: FeatureBins, type: pa.DataType) -> bool:
    """Whether float32 values meet bins that were fitted on float64."""
    return bool(value_type(feature.type) == pa.float64() and value_type(type) == pa.float32())


def _narrowed(points: NDArray[np.float64], codes: NDArray[Any]) -> Categories:
    with np.errstate(over="ignore"):
        narrow = points.astype(np.float32)
    _, group, sizes = np.unique(narrow, return_inverse=True, return_counts=True)
    is_in_range = np.isfinite(narrow) & (narrow != 0)
    kept = (narrow == points) | (is_in_range & (sizes[group] == 1))
    return Categories(narrow[kept], codes[kept])


def rounds_values(feature: FeatureBins) -> bool:
    """Whether the bins test narrow floats for equality, with a category or with zero, which no edge can do."""
    tests_equality = feature.categorical or feature.zero_as_missing
    return tests_equality and value_type(feature.type) in (pa.float16(), pa.float32())


def rounding_type(feature: FeatureBins, type: pa.DataType) -> pa.DataType | None:
    """The type that values of `type` have to be rounded to before they meet the bins, if any."""
    fitted = value_type(feature.type)
    return fitted if rounds_values(feature) and kind_of(type) in ("int", "float") and type != fitted else None


def as_met(column: Column, feature: FeatureBins) -> Column:
    """A decoded column as it meets the bins."""
    if (type := rounding_type(feature, column.type)) is None:
        return column
    with np.errstate(over="ignore"):
        values = column.values.astype(np.float32).astype(storage_dtype(type), copy=False)
    return Column(column.backend, type, values, column.valid)
