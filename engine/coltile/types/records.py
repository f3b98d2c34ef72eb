"""Edges, categories and fitted values in JSON. What was not written so raises a built-in error."""

import base64
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.errors import DataError
from coltile.types.dtypes import STRINGS, kind_of, label_type, storage_dtype


def check_text(name: str, labels: pa.Array) -> None:
    """Refuse to write a column's labels as text that could not be read back. Parquet's readers let it through."""
    try:
        labels.validate(full=True)
    except pa.ArrowInvalid:
        raise DataError(
            f"column {name!r} has text that is not UTF-8: rewrite it as UTF-8 or as binary, or leave it out"
        ) from None


def points_to_json(points: Any, type: pa.DataType) -> Any:
    """Numbers go as bytes, since JSON has no infinities and no dependable 64-bit integers."""
    if kind_of(type) == "text":
        return points.to_pylist()
    if kind_of(type) == "binary":
        return [base64.b64encode(label).decode() for label in points.view(pa.large_binary()).to_pylist()]
    return base64.b64encode(points.tobytes()).decode()


def points_from_json(written: Any, type: pa.DataType) -> Any:
    if kind_of(type) not in STRINGS:
        return np.frombuffer(base64.b64decode(written, validate=True), storage_dtype(type))
    if not isinstance(written, list) or None in written:
        raise ValueError("the labels are not a list without nulls")
    labels = written if kind_of(type) == "text" else [base64.b64decode(label, validate=True) for label in written]
    return pa.array(labels, label_type(type))


def are_rising(points: Any) -> bool:
    if isinstance(points, pa.Array):
        labels = points.to_pylist()
        return bool(labels == sorted(set(labels)))
    return bool((points[1:] > points[:-1]).all() and (points[:1] == points[:1]).all())


def are_distinct(points: Any) -> bool:
    return are_rising(points.sort() if isinstance(points, pa.Array) else np.sort(points))


def fitted_extent(text: str, type: pa.DataType) -> Any:
    extent = points_from_json(text, type)
    if len(extent) != 2 or not extent[0] <= extent[1]:
        raise ValueError("the fitted range is not two values in order")
    return extent


def fitted_values(text: str, edges: Any) -> Any:
    values = np.frombuffer(base64.b64decode(text, validate=True), edges.dtype)
    if len(values) != len(edges) + 1 or not ((values[:-1] < edges) & (edges <= values[1:])).all():
        raise ValueError("the fitted values are not one for each bin")
    return values
