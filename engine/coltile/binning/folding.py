"""Count what bins fold away: the rows whose value they do not list, or that lie outside their fitted range.

The values are binned a second time, by a probe that gives such rows codes of their own. Where the bins round wider
numbers, a second probe tells how many rows have lost digits that way.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.coercion import narrows, rounding_type
from coltile.types.bins import Categories, FeatureBins
from coltile.types.dtypes import dictionary_type, kind_of, storage_dtype, value_type
from coltile.types.lineage import ROUNDED

Counts = NDArray[np.int64]


def probes_of(feature: FeatureBins, raw_type: pa.DataType) -> list[FeatureBins]:
    """There is none for edges that came without their range."""
    if feature.values is not None:
        feature = replace(feature, categorical=True, points=feature.values, values=None)
    if feature.categorical and kind_of(feature.type) != "null":
        probe = replace(feature, other=len(feature.points) + 1)
        exact = without_rounding(probe, raw_type)
        return [probe] if exact is probe else [probe, exact]
    if feature.extent is not None and narrows(feature, raw_type):
        with np.errstate(over="ignore"):
            fences = _fences(feature.extent.astype(np.float32))
        return [FeatureBins(pa.float32(), False, fences, feature.zero_as_missing)]
    if feature.extent is not None:
        return [replace(feature, points=_fences(feature.extent))]
    if len(feature.points):
        return []
    # The bins were fitted on no value, perhaps not even on a type.
    categories = dictionary_type(type := value_type(raw_type))
    nothing = np.empty(0, storage_dtype(type)) if categories is None else pa.nulls(0, categories)
    return [FeatureBins(type, True, nothing, feature.zero_as_missing and categories is None, other=1)]


def without_rounding(feature: FeatureBins, raw_type: pa.DataType) -> FeatureBins:
    """Categories of narrow floats that take a wider number only if it is one of them, or is spelled like one."""
    if rounding_type(feature, value_type(raw_type)) is None:
        return feature
    points, codes = feature.listed
    exact, spelled = points.astype(np.float64), as_spelled(points)
    own, differs = len(feature.points), exact != spelled
    shared = Categories(np.append(exact[own:], spelled[differs]), np.append(codes[own:], codes[differs]))
    return replace(feature, type=pa.float64(), points=exact[:own], shared=shared)


def as_spelled(narrow: NDArray[Any]) -> NDArray[np.float64]:
    """The float32 that prints as 0.1 becomes 0.1."""
    return narrow.astype(str).astype(np.float64)


def _fences(extent: NDArray[Any]) -> NDArray[Any]:
    """Edges whose first bin lies below a range, and whose third, if the type leaves room for it, above."""
    low, high = extent[:1], extent[1:]
    with np.errstate(over="ignore"):
        if extent.dtype.kind == "f":
            after = np.nextafter(high, extent.dtype.type(np.inf))
        else:
            after = high + extent.dtype.type(1)
    return np.concatenate([low, after[after > high]])


def folded_rows(feature: FeatureBins, by_probe: Sequence[Counts], counts: Counts | None) -> dict[int, int]:
    """`Lineage.folded`, from the rows of each code of the probes and, if it is discrete, of the feature."""
    folded, probed = np.zeros(feature.num_codes, np.int64), by_probe[0]
    if feature.values is not None:
        assert counts is not None
        folded[1:] = counts[1:] - probed[1:-1]
    elif feature.extent is not None:
        folded[1] += probed[1]
        folded[-1] += probed[3:].sum()
    else:
        folded[feature.other if feature.categorical or feature.unlisted_are_missing else 1] = probed[-1]
    by_code = {int(code): int(folded[code]) for code in np.flatnonzero(folded > 0)}
    rounded_rows = int(by_probe[-1][-1] - probed[-1])
    return by_code | {ROUNDED: rounded_rows} if rounded_rows > 0 else by_code
