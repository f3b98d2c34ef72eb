"""Restate a feature's bins in the type of a column that they were not fitted on."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.types.bins import FeatureBins
from coltile.types.dtypes import storage_dtype
from coltile.types.scalars import ceiling, exact


def points_as(feature: FeatureBins, type: pa.DataType) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A feature's edges or categories, each rounded up into another type, and which of them stayed equal.

    A value of that type reaches a point exactly when it reaches the rounded one. Points above all of its
    values are left off the end.
    """
    if type == feature.type:
        return feature.points, np.ones(len(feature.points), np.bool_)
    numbers = [exact(point, feature.type) for point in feature.points.tolist()]
    rounded = [point for number in numbers if (point := ceiling(number, type)) is not None]
    same = [exact(point, type) == number for point, number in zip(rounded, numbers, strict=False)]
    return np.array(rounded, storage_dtype(type)), np.array(same, np.bool_)
