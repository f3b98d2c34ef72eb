"""Find each row's partner by key in a small table: for a join, and for its recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.binning.applying import searchable
from coltile.binning.search.strings import StringSet
from coltile.columns.arrow import decoded, host_values, to_arrow
from coltile.columns.column import Column, both_valid
from coltile.devices import Array, Backend, backend_for
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.expr import elementwise
from coltile.expr.terms import Term
from coltile.types.bins import points_from_json, points_to_json
from coltile.types.dtypes import (
    NUMBERS,
    STRINGS,
    common_type,
    kind_of,
    storage_dtype,
    type_from_json,
    type_to_json,
    value_type,
)


@dataclass(frozen=True, eq=False)
class KeyIndex:
    """Keys are numbered one column after another, and each step numbers the combinations so far."""

    distinct: Sequence[Any]
    """For each key column, its values: sorted numbers, or binary strings."""
    combinations: Sequence[NDArray[np.int64]]
    """For each key column after the first, the sorted pairs of the number so far and its value's place."""
    rows: NDArray[np.int64]
    """The table's row for each final number."""

    @classmethod
    def of(cls, names: Sequence[str], keys: Sequence[Column]) -> Self:
        """Of host columns. A key that repeats is an error, and a row with a null or NaN key is left out."""
        present = np.ones(len(keys[0]), np.bool_)
        for key in keys:
            present &= (key.values == key.values) & (True if key.valid is None else key.valid)
        (rows,) = present.nonzero()
        distinct, positions = zip(*(_numbered(key.with_arrays([key.values[rows]])) for key in keys), strict=True)
        numbers, combinations = positions[0], []
        for values, more in zip(distinct[1:], positions[1:], strict=True):
            pairs, numbers = np.unique(numbers * len(values) + more, return_inverse=True)
            combinations.append(pairs)
        if len(rows) and (counts := np.bincount(numbers)).max() > 1:
            row = int(rows[np.argmax(counts[numbers] > 1)])
            shown = ", ".join(f"{name} = {to_arrow(key)[row]}" for name, key in zip(names, keys, strict=True))
            raise ArgumentError(f"the table to join has more than one row with {shown}: keep one row for each key")
        return cls(distinct, combinations, rows[np.argsort(numbers)])

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.distinct, *self.combinations, self.rows))

    def on(self, backend: Backend) -> Self:
        """With its numbers on a device, and its strings in hash tables."""
        distinct = [
            _string_set(each) if isinstance(each, pa.Array) else backend.upload(each) for each in self.distinct
        ]
        return type(self)(distinct, [backend.upload(each) for each in self.combinations], backend.upload(self.rows))

    def locate(self, keys: Sequence[Column]) -> Column:
        """The table's row for each row, or null. The keys have the table's types, and lie on the index's device."""
        backend = keys[0].backend
        if not len(self.rows):
            return Column.nulls(backend, pa.int64(), len(keys[0]))
        numbers, found = _positions(keys[0], self.distinct[0])
        for key, values, pairs in zip(keys[1:], self.distinct[1:], self.combinations, strict=True):
            positions, has_value = _positions(key, values)
            numbers, has_pair = _search(backend.xp, pairs, numbers * len(values) + positions)
            found &= has_value & has_pair
        return Column.of(backend, self.rows[numbers], found)


def _numbered(key: Column) -> tuple[Any, NDArray[np.int64]]:
    """The distinct values of a host column without nulls, and each row's place among them."""
    if key.labels is None:
        return np.unique(searchable(key.values), return_inverse=True)
    encoded = pc.dictionary_encode(to_arrow(Column(key.backend, pa.large_binary(), key.values, None, _bytes(key))))
    return encoded.dictionary, host_values(encoded.indices).astype(np.int64)


def _string_set(strings: pa.Array) -> Any:
    known = StringSet(strings.type, len(strings))
    known.add(strings)
    return known


def _bytes(key: Column) -> pa.Array:
    assert key.labels is not None
    return key.labels.view(pa.large_binary())


def _positions(key: Column, distinct: Any) -> tuple[Array, Array]:
    """Each row's place among the distinct values, and whether it is there. Any other row has some valid place."""
    xp = key.backend.xp
    if key.labels is None:
        positions, found = _search(xp, distinct, searchable(key.values))
        return positions, both_valid([found, key.valid])
    positions = key.look_up(distinct.find(key.labels).astype(np.int64), -1)
    return xp.maximum(positions, 0), positions >= 0


def _search(xp: Any, ordered: Array, values: Array) -> tuple[Array, Array]:
    positions = xp.searchsorted(ordered[:-1], values)
    return positions, ordered[positions] == values


def exactly_as(key: Column, type: pa.DataType) -> Column:
    """Host numbers in another type, and null where that has no equal value."""
    dtype = storage_dtype(type)
    with np.errstate(all="ignore"):
        values = key.values.astype(dtype)
        same = (values.astype(key.values.dtype) == key.values) & (values == key.values)
    return Column(key.backend, type, values, both_valid([same, key.valid]))


def in_one_type(name: str, term: Term, key: Column) -> tuple[Term, Column]:
    """The rows' key and the table's, such that equal keys are stored alike."""
    ours, theirs = value_type(term.type), value_type(key.type)
    kinds = {kind_of(ours), kind_of(theirs)}
    if ours == theirs or kinds <= set(STRINGS):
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
    index = KeyIndex.of(names, columns)
    # As in a join: the keys, their hash table and the values.
    size = 3 * index.nbytes + values.nbytes
    return Term(values.type, _Table(index, values).look_up, terms, own_table_bytes=size)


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
