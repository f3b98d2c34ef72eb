"""What hive folders and a writer's key-value metadata say about columns, beyond the types that pyarrow gives."""

import base64
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.columns.arrow import host_array
from coltile.limits import MAX_ROWS
from coltile.types.dtypes import NUMBERS, TEMPORAL, kind_of

UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
"""How pandas and Dask store an index that nobody named. As a feature it would leak the row order."""
_FASTPARQUET_INDEX = ("index", "level_0")
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError)
PREPARATION, DRAWS = b"coltile.preparation", b"coltile.draws"


class Hints(NamedTuple):
    types: dict[str, pa.DataType]
    """For the columns that were meant as another type than they are stored as."""
    categories: frozenset[str]
    """Names that pandas has as categories, which include hive keys."""
    index_columns: frozenset[str]
    """Columns that are an unnamed index although their names do not say so."""
    preparation: bytes = b"{}"
    """The recipes that `write_parquet` has left, in JSON."""
    draws: frozenset[tuple[str, int]] = frozenset()
    """And the `Lineage.draws`, each with its column."""


def hints_of(metadata: Mapping[bytes, bytes], types: Mapping[str, pa.DataType]) -> Hints:
    """A hint that cannot be understood is passed over, as other readers do."""
    meant: dict[str, pa.DataType] = {}
    categories = index_columns = frozenset[str]()
    preparation = b"{}"
    with suppress(*_MALFORMED):
        notes = json.loads(metadata[b"pandas"])
        columns = {column.get("field_name") or column["name"]: column for column in notes["columns"]}
        categories = frozenset(name for name, column in columns.items() if column["pandas_type"] == "categorical")
        if notes.get("creator", {}).get("library") == "fastparquet":
            index_columns = frozenset(name for name in notes["index_columns"] if name in _FASTPARQUET_INDEX)
        # pyarrow keeps pandas' notes when a column is replaced, so its own schema knows better.
        if b"ARROW:schema" not in metadata:
            meant = {name: _pandas_type(columns[name], type) for name, type in types.items() if name in columns}
    with suppress(KeyError, ValueError, OSError, pa.ArrowException):
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
        preparation = _noted_preparation(written)
        for name, type in zip(written.names, written.types, strict=True):
            if pa.types.is_dictionary(type) and name in types:
                meant[name] = as_category(types[name], type.ordered, type.index_type)
            elif getattr(type, "tz", None) and types.get(name) == pa.timestamp("us"):
                # INT96 cannot hold it.
                meant[name] = pa.timestamp("us", type.tz)
    draws = frozenset[tuple[str, int]]()
    with suppress(*_MALFORMED):
        draws = frozenset((str(name), int(salt, 16) % 2**64) for name, salt in json.loads(metadata[DRAWS]))
    meant = {name: type for name, type in meant.items() if type != types[name]}
    return Hints(meant, categories, index_columns, metadata.get(PREPARATION, preparation), draws)


def _noted_preparation(written: pa.Schema) -> bytes:
    """Of a table that pyarrow has written: the records in the notes of the fields that still have their names."""
    records: dict[str, Any] = {}
    for field in (field for field in written if PREPARATION in (field.metadata or {})):
        try:
            records |= {n: each for n, each in json.loads(field.metadata[PREPARATION]).items() if n == field.name}
        except _MALFORMED:
            # It is refused where the records are read.
            records[field.name] = None
    return json.dumps(records).encode()


def range_indexes(metadata: Mapping[bytes, bytes] | None, stored: Collection[str]) -> dict[str, range]:
    """The named index that pandas has noted as a range instead of storing it, if there is one.

    The note outlives a filter, so it holds only for a table of the range's length.
    """
    with suppress(*_MALFORMED):
        (index,) = json.loads((metadata or {})[b"pandas"])["index_columns"]
        values = range(*(np.int64(index[key]) for key in ("start", "stop", "step")))
        if index["name"] is not None and str(index["name"]) not in stored and len(values) <= MAX_ROWS:
            return {str(index["name"]): values}
    return {}


def range_array(index: range, first_row: int, rows: int) -> pa.Array:
    return host_array(index.start + index.step * np.arange(first_row, first_row + rows, dtype=np.int64))


def as_category(type: pa.DataType, ordered: bool = False, index: pa.DataType | None = None) -> pa.DataType:
    """pyarrow brings back only dictionaries of strings, and strings are categorical in any case."""
    if (
        pa.types.is_dictionary(type)
        or pa.types.is_float16(type)
        or kind_of(type) not in (*NUMBERS, *TEMPORAL, "bool")
    ):
        return type
    return pa.dictionary(index or pa.int32(), type, ordered)


def _pandas_type(column: Mapping[str, Any], stored: pa.DataType) -> pa.DataType:
    details = column.get("metadata") or {}
    if column["pandas_type"] == "categorical" and details.get("ordered") and stored == pa.string():
        return pa.dictionary(pa.int32(), stored, ordered=True)
    if column["pandas_type"] == "categorical":
        return as_category(stored, bool(details.get("ordered")))
    if column["pandas_type"] == "timedelta64" and pa.types.is_time64(stored):
        return pa.duration(stored.unit)
    if column["pandas_type"] == "datetimetz" and pa.types.is_timestamp(stored):
        with suppress(pa.ArrowException, KeyError, TypeError):
            zoned = pa.timestamp(stored.unit, details["timezone"])
            # This fails for a zone that Arrow does not know.
            pc.hour(pa.nulls(1, zoned))
            return zoned
    return stored


_NULL = "__HIVE_DEFAULT_PARTITION__"
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DIGITS = re.compile(r"-?[0-9]{1,18}")

Keys = dict[str, str | pa.Scalar | range | None]


def hive_keys(folders: Sequence[str]) -> Keys:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}


def hive_types(all_keys: Sequence[Keys]) -> dict[str, pa.DataType]:
    """int64 for a key that is always spelled as an integer prints, else string: 007 and 7 must stay apart."""
    types: dict[str, pa.DataType] = {}
    for keys in all_keys:
        for name, value in keys.items():
            text = isinstance(value, str) and not _CANONICAL_INTEGER.fullmatch(value)
            types[name] = pa.string() if text else types.get(name, pa.int64())
    return types


def digit_keys(all_keys: Sequence[Keys]) -> list[str]:
    """The keys that every file has, and that as integers would be as distinct as they are as text."""
    names = []
    for name in set.intersection(*map(set, all_keys)):
        spellings = {keys[name] for keys in all_keys} - {None}
        numbers = {int(each) for each in spellings if isinstance(each, str) and _DIGITS.fullmatch(each)}
        if len(numbers) == len(spellings):
            names.append(name)
    return names
