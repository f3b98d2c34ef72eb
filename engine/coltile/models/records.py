"""Bin records, such as a request's JSON or a frame's row, without making a table of them.

A table costs some tens of microseconds a column, whatever its length. Here a value costs one search of a list.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.coercion import categories_as, points_as, rounding_type
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.models.tables import SAY_WHICH, check_raw
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import STRINGS, TEMPORAL, arrow_type, kind_of, storage_dtype
from coltile.types.scalars import as_scalar, comparable
from coltile.types.schema import Schema, require

Record = Mapping[str, Any]
Coder = Callable[[Any], int]

_CODE_TYPES = frozenset((np.uint8, np.uint16, np.uint32))
_PLAIN_TYPES = {bool: pa.bool_(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}


def as_records(data: Any) -> Sequence[Record] | None:
    """A dict, a list of dicts or a pandas row as a list of dicts. None for anything else."""
    if isinstance(data, list | tuple):
        return [_record(item) for item in data]
    return [_record(data)] if isinstance(data, Mapping) or _is_series(data) else None


def _is_series(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].Series)


def _record(item: Any) -> Record:
    if isinstance(item, Mapping):
        return item
    if not _is_series(item):
        raise ColumnTypeError(
            f"predict() finds features by name, so a list must hold dicts, not {type(item).__name__}"
        )
    if not item.index.is_unique:
        raise ArgumentError(f"the row has two values named {item.index[item.index.duplicated()][0]!r}")
    # Unsigned integers may be codes, which only their type can tell.
    values = item.to_numpy() if item.dtype.kind == "u" else item.tolist()
    return dict(zip(map(str, item.index.tolist()), values, strict=True))


class RecordReader:
    """Gives each value the code that it would get in a column of its own type. Threads can share one."""

    def __init__(self, bins: Bins, offsets: Sequence[str]) -> None:
        self._bins, self._offsets, self._cpu = bins, offsets, backend_for("cpu")
        self._features = [(name, _Coders(name, feature)) for name, feature in bins.items()]

    def read(self, records: Sequence[Record], binned: bool | None) -> tuple[NDArray[np.uint32], Batch]:
        """The codes as features by rows, and a batch of the offsets. With `binned`, the records hold codes."""
        codes = np.empty((len(self._features), len(records)), np.uint32)
        for row, record in enumerate(records):
            try:
                codes[:, row] = self._given_codes(record) if binned else self._codes(record, binned is None)
            except KeyError:
                _require(self._bins, record)
                raise
        return codes, Batch(self._cpu, len(records), {name: self._offset(records, name) for name in self._offsets})

    def _codes(self, record: Record, unsure: bool) -> list[int]:
        if unsure and not _CODE_TYPES.isdisjoint(map(type, record.values())):
            types = {
                n: arrow_type(record[n].dtype) if type(record[n]) in _CODE_TYPES else pa.null() for n in self._bins
            }
            check_raw(Schema(types), self._bins, False, SAY_WHICH)
        return [coders[type(value := record[name])](value) for name, coders in self._features]

    def _given_codes(self, record: Record) -> list[int]:
        for name, feature in self._bins.items():
            if not isinstance(record[name], int | np.integer) or not 0 <= record[name] < feature.num_codes:
                raise ArgumentError(f"with binned=True, {name!r} must be a code from 0 to {feature.num_codes - 1}")
        return [record[name] for name in self._bins]

    def _offset(self, records: Sequence[Record], name: str) -> Column:
        for record in records:
            _require([name], record)
            if not isinstance(record[name], Real | Decimal):
                raise ColumnTypeError(f"the offset {name!r} must be a number, not {record[name]!r}")
        return Column.of(self._cpu, np.array([record[name] for record in records], np.float64))


def as_batch(codes: NDArray[np.uint32], bins: Bins, offsets: Batch) -> Batch:
    """From codes as features by rows, and a batch of the other columns on the host."""
    features = zip(bins.items(), codes, strict=True)
    columns = {name: Column.of(offsets.backend, each.astype(feature.dtype)) for (name, feature), each in features}
    return offsets.adding(columns, bins)


def _require(names: Iterable[str], record: Record) -> None:
    for name in names:
        if name not in record:
            require(name, [key for key in record if isinstance(key, str)])


class _Coders(dict[type, Coder]):
    """One feature's coder for each Python type, made when a value of that type first comes."""

    def __init__(self, name: str, feature: FeatureBins) -> None:
        self._name, self._feature = name, feature
        self._by_column_type: dict[pa.DataType, Coder] = {}

    def __missing__(self, kind: type) -> Coder:
        coder: Coder = self._any_value
        if kind is type(None) or kind.__name__ in ("NAType", "NaTType"):
            coder = _missing
        elif issubclass(kind, np.floating | np.integer | np.bool_) and not issubclass(kind, np.timedelta64):
            coder = self._numpy_number
        elif kind is int:
            coder = self._integers(self._stored(pa.int64()))
        elif kind in _PLAIN_TYPES and (kind is not float or comparable(pa.float64(), self._feature.type)):
            coder = self._stored(_PLAIN_TYPES[kind])
        self[kind] = coder
        return coder

    def _integers(self, signed: Coder) -> Coder:
        return lambda value: signed(value) if value.bit_length() < 64 else self._any_value(value)

    def _numpy_number(self, value: Any) -> int:
        return self._stored(arrow_type(value.dtype))(value.item()) if value == value else 0

    def _any_value(self, value: Any) -> int:
        # pandas marks missing text and times with NaN too.
        if isinstance(value, float | np.datetime64 | np.timedelta64) and value != value:
            return 0
        if isinstance(value, list | tuple | np.ndarray | pa.Array | pa.ChunkedArray) or _is_series(value):
            raise ColumnTypeError(
                f"a record has one value for each feature, but {self._name!r} has several: "
                "pass a list of dicts, or pyarrow.table(columns)"
            )
        if not (scalar := as_scalar(value)).is_valid:
            return 0
        return self._stored(scalar.type)(scalar.value if kind_of(scalar.type) in TEMPORAL else scalar.as_py())

    def _stored(self, type: pa.DataType) -> Coder:
        """The coder of what a column of this type holds."""
        if type not in self._by_column_type:
            Schema({self._name: type}).unbinned(Bins({self._name: self._feature}))
            self._by_column_type[type] = _coder(self._feature, type)
        return self._by_column_type[type]


def _missing(value: Any) -> int:
    return 0


def _coder(feature: FeatureBins, type: pa.DataType) -> Coder:
    if kind_of(feature.type) == "null":
        return _missing
    if (narrow := rounding_type(feature, type)) is not None:
        return partial(_rounded, _coder(feature, narrow), storage_dtype(narrow))
    if feature.categorical:
        codes = _category_codes(feature, type)
        return lambda value: codes.get(value, feature.other) if value == value else 0
    edges = points_as(feature, type)[0].tolist()
    if feature.zero_as_missing:
        return lambda value: 1 + bisect_right(edges, value) if value == value and value else 0
    return lambda value: 1 + bisect_right(edges, value) if value == value else 0


def _rounded(coder: Coder, dtype: np.dtype[Any], value: Any) -> int:
    with np.errstate(over="ignore"):
        return coder(np.array(value).astype(np.float32).astype(dtype).item())


def _category_codes(feature: FeatureBins, type: pa.DataType) -> dict[Any, int]:
    if kind_of(type) in STRINGS:
        listed = feature.spellings
        categories = listed.points.view(pa.large_binary()).to_pylist()
        if kind_of(type) == "text":
            categories = [category.decode(errors="surrogateescape") for category in categories]
        return dict(zip(categories, listed.codes.tolist(), strict=True))
    listed = categories_as(feature, type)
    codes = dict(zip(listed.points.tolist(), listed.codes.tolist(), strict=True))
    return codes | {0: 0} if feature.zero_as_missing else codes
