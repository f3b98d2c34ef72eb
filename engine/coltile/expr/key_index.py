"""Find, for each row, the row of a small table that has the same keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.binning.applying import searchable
from coltile.binning.search.labels import LabelSet
from coltile.columns.arrow import host_values, to_arrow
from coltile.columns.column import Column, both_valid
from coltile.devices import Array, Backend
from coltile.errors import ArgumentError
from coltile.types.dtypes import storage_dtype


@dataclass(frozen=True, eq=False)
class KeyIndex:
    """Keys are numbered one column after another, and each step numbers the combinations so far."""

    distinct: Sequence[Any]
    """For each key column, its values: sorted numbers, or binary labels."""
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
        distinct, places = zip(*(_numbered(key.with_arrays([key.values[rows]])) for key in keys), strict=True)
        numbers, combinations = places[0], []
        for values, more in zip(distinct[1:], places[1:], strict=True):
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
        """With its numbers on a device, and its labels in hash tables."""
        distinct = [
            _label_set(each) if isinstance(each, pa.Array) else backend.upload(each) for each in self.distinct
        ]
        return type(self)(distinct, [backend.upload(each) for each in self.combinations], backend.upload(self.rows))

    def locate(self, keys: Sequence[Column]) -> Column:
        """The table's row for each row, or null. The keys have the table's types, and lie on the index's device."""
        backend = keys[0].backend
        if not len(self.rows):
            return Column.nulls(backend, pa.int64(), len(keys[0]))
        numbers, found = _places(keys[0], self.distinct[0])
        for key, values, pairs in zip(keys[1:], self.distinct[1:], self.combinations, strict=True):
            places, has_value = _places(key, values)
            numbers, has_pair = _search(backend.xp, pairs, numbers * len(values) + places)
            found &= has_value & has_pair
        return Column.of(backend, self.rows[numbers], found)


def _numbered(key: Column) -> tuple[Any, NDArray[np.int64]]:
    """The distinct values of a host column without nulls, and each row's place among them."""
    if key.labels is None:
        return np.unique(searchable(key.values), return_inverse=True)
    encoded = pc.dictionary_encode(to_arrow(Column(key.backend, pa.large_binary(), key.values, None, _bytes(key))))
    return encoded.dictionary, host_values(encoded.indices).astype(np.int64)


def _label_set(labels: pa.Array) -> Any:
    known = LabelSet(labels.type, len(labels))
    known.add(labels)
    return known


def _bytes(key: Column) -> pa.Array:
    assert key.labels is not None
    return key.labels.view(pa.large_binary())


def _places(key: Column, distinct: Any) -> tuple[Array, Array]:
    """Each row's place among the distinct values, and whether it is there. Any other row has some valid place."""
    xp = key.backend.xp
    if key.labels is None:
        places, found = _search(xp, distinct, searchable(key.values))
        return places, both_valid([found, key.valid])
    places = key.look_up(distinct.find(key.labels).astype(np.int64), -1)
    return xp.maximum(places, 0), places >= 0


def _search(xp: Any, ordered: Array, values: Array) -> tuple[Array, Array]:
    places = xp.searchsorted(ordered[:-1], values)
    return places, ordered[places] == values


def exactly_as(key: Column, type: pa.DataType) -> Column:
    """Host numbers in another type, and null where that has no equal value."""
    dtype = storage_dtype(type)
    with np.errstate(all="ignore"):
        values = key.values.astype(dtype)
        same = (values.astype(key.values.dtype) == key.values) & (values == key.values)
    return Column(key.backend, type, values, both_valid([same, key.valid]))
