"""One column of a small table, found by key: what a join becomes in a record of preparation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.columns.arrow import decoded
from coltile.columns.column import Column, both_valid
from coltile.devices import backend_for
from coltile.errors import ColumnTypeError
from coltile.expr import elementwise
from coltile.expr.key_index import KeyIndex, exactly_as
from coltile.expr.terms import Term
from coltile.types.dtypes import LABELS, NUMBERS, common_type, kind_of, type_from_json, type_to_json, value_type
from coltile.types.records import points_from_json, points_to_json


def in_one_type(name: str, term: Term, key: Column) -> tuple[Term, Column]:
    """The rows' key and the table's, such that equal keys are stored alike."""
    ours, theirs = value_type(term.type), value_type(key.type)
    kinds = {kind_of(ours), kind_of(theirs)}
    if ours == theirs or kinds <= set(LABELS):
        return term, key
    if "null" in kinds:
        return term, Column.nulls(key.backend, ours, len(key))
    if kinds == {"float"}:
        # As in a comparison with a literal, 0.1 finds the float32 that prints as 0.1.
        common = min(ours, theirs, key=lambda type: int(type.bit_width))
    elif kinds <= set(NUMBERS):
        return term, exactly_as(key, ours)
    elif (common := common_type(ours, theirs)) is None:
        raise ColumnTypeError(f"the key {name!r} is {ours} here and {theirs} in the table to join: cast() one")
    plain = Term(ours, decoded, (term,))
    return Term(common, elementwise.cast, (plain,), (common,)), elementwise.cast(key, common)


def lookup_term(keys: Sequence[Term], names: Sequence[str], table_keys: Sequence[Column], values: Column) -> Term:
    """The table's columns are on the host, and have at least one row."""
    terms, columns = zip(*(in_one_type(*each) for each in zip(names, keys, table_keys, strict=True)), strict=True)
    return Term(values.type, _Table(KeyIndex.of(names, columns), values).look_up, terms)


@dataclass(frozen=True, eq=False)
class _Table:
    index: KeyIndex
    values: Column

    @cached_property
    def _on_host(self) -> KeyIndex:
        return self.index.on(self.values.backend)

    def look_up(self, *keys: Column) -> Column:
        backend = keys[0].backend
        index = self._on_host if backend is self.values.backend else self.index.on(backend)
        rows, values = index.locate([decoded(key) for key in keys]), self.values.to_backend(backend)
        found, *valid = (array[rows.values] for array in values.arrays())
        return Column(backend, values.type, found, both_valid([*valid, rows.valid]), values.labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Table, (self.index, self.values)


def column_to_json(column: Column) -> dict[str, Any]:
    """Of a host column. A dictionary becomes its values."""
    column, type = decoded(column), value_type(column.type)
    valid = np.ones(len(column), np.bool_) if column.valid is None else column.valid
    present = column.with_arrays([column.values[valid]])
    points = present.values if column.labels is None else column.labels.take(present.values)
    nulls = np.flatnonzero(~valid).tolist()
    return {"type": type_to_json(type), "values": points_to_json(points, type), "nulls": nulls}


def column_from_json(record: Any) -> Column:
    type, host = type_from_json(record["type"]), backend_for("cpu")
    points = points_from_json(record["values"], type)
    valid = np.ones(len(points) + len(record["nulls"]), np.bool_)
    valid[record["nulls"]] = False
    labels = points if isinstance(points, pa.Array) else None
    present = points if labels is None else np.arange(len(labels), dtype=np.int32)
    values = np.zeros(len(valid), present.dtype)
    values[valid] = present
    return Column(host, type, values, None if valid.all() else valid, labels)
