"""What codes stand for, as people read it: categories, values and ranges."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.columns.arrow import host_array, to_arrow
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import kind_of
from coltile.types.lineage import Lineage
from coltile.types.scalars import texts


def point_at(feature: FeatureBins, points: Any, places: NDArray[np.int64]) -> pa.Array:
    """Some of a feature's edges, categories or fitted values, in its own type. Null for a place outside them."""
    inside = (places >= 0) & (places < len(points))
    if not inside.any():
        return pa.nulls(len(places), feature.type)
    positions = host_array(places, inside)
    if isinstance(points, pa.Array):
        return points.take(positions).cast(feature.type)
    return host_array(points[np.where(inside, places, 0)], inside, feature.type)


def bin_names(feature: FeatureBins, codes: Any, lineage: Lineage) -> list[str | None]:
    """A category, a value or a range for each code, and None for the missing one."""
    codes = np.asarray(codes, np.int64)
    if feature.merges_categories:
        return [feature.group_names[code - 1] if code else None for code in codes]
    if feature.categorical:
        return texts(point_at(feature, feature.points, codes - 1))
    if feature.values is not None and feature.tells_values(lineage):
        return texts(point_at(feature, feature.values, codes - 1))
    edges = feature.shown_edges() if kind_of(feature.type) == "float" else feature.points
    lowers, uppers = (texts(point_at(feature, edges, codes - shift)) for shift in (2, 1))
    return [
        _range(lower, upper) if code else None for code, lower, upper in zip(codes, lowers, uppers, strict=True)
    ]


def _range(lower: str | None, upper: str | None) -> str:
    if lower is None:
        return "any" if upper is None else f"< {upper}"
    return f">= {lower}" if upper is None else f"[{lower}, {upper})"


def readable(column: Column, feature: FeatureBins | None, lineage: Lineage) -> pa.Array:
    """A column on the host. Codes become categories, or the text of `bin_names`."""
    if feature is None:
        return to_arrow(column)
    codes = column.to_backend(backend_for("cpu")).values.astype(np.int64)
    if feature.categorical and not feature.merges_categories:
        return point_at(feature, feature.points, codes - 1)
    used, places = np.unique(codes, return_inverse=True)
    return pa.array(bin_names(feature, used, lineage), pa.string()).take(host_array(places))
