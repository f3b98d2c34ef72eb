"""One file of a saved store: an Arrow IPC file that holds a block of columns for a run of rows.

Its one record batch has one row, and each field is a list, since packed and sparse columns have lengths of
their own. The last two fields say what the others mean and give their checksums.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from coltile.columns.arrow import (
    column_from_arrow,
    host_values,
)
from coltile.columns.column import Column
from coltile.columns.encoding.bundles import Bundle, Slot
from coltile.columns.encoding.encodings import Encoded, fits
from coltile.devices import backend_for
from coltile.errors import ColtileError, DataError
from coltile.io.filesystem.files import Location, storage_errors
from coltile.io.store.fetching import Image
from coltile.io.store.widening import Stored
from coltile.types.bins import code_dtype
from coltile.types.dtypes import label_type, widens
from coltile.types.schema import Schema


@dataclass(frozen=True)
class PartFile:
    """A file's record in the manifest."""

    path: str
    ids: tuple[range, ...]
    """The ids of the columns that it was written with, some of which may since have been replaced or dropped."""
    size: int
    head: int
    """Where the first field's bytes begin."""
    tail: int
    """Where the bytes of the last two fields begin."""
    checksum: str
    """Of the bytes before `head` and from `tail` on."""

    def holds(self, id: int) -> bool:
        return any(id in run for run in self.ids)


def fewest_runs(numbers: Iterable[int]) -> tuple[range, ...]:
    """Distinct numbers as the fewest ranges."""
    groups = (list(group) for _, group in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return tuple(range(group[0][1], group[-1][1] + 1) for group in groups)


def frame_checksum(before_head: Any, from_tail: Any) -> str:
    digest = xxhash.xxh3_64(before_head)
    digest.update(from_tail)
    return digest.hexdigest()


@contextmanager
def _damage(location: Location) -> Iterator[None]:
    with storage_errors("read", location):
        try:
            yield
        except ColtileError:
            raise
        except (LookupError, TypeError, ValueError, pa.ArrowException) as error:
            raise DataError(f"{location} is damaged: {error}") from error


class LoadedFile:
    """Some of a file's columns. Nothing is used before its checksum has matched. Any thread can make one."""

    def __init__(self, store: Location, file: PartFile, names: Collection[str], whole: bool = False) -> None:
        """Only the bytes of those columns are read, unless `whole`."""
        self._location, self._names = store.inside(file.path), names
        with _damage(self._location):
            self._image = Image(self._location, file.size, whole)
            self._data = self._image.data
            self._load_frame(file)
            held = [(each, each["features"] if "features" in each else [each["name"]]) for each in self._layout]
            self._wanted = [(each, found) for each, has in held if (found := [n for n in has if n in names])]
            self._load([field for record, _ in self._wanted for field in record["fields"]])

    def _load_frame(self, file: PartFile) -> None:
        self._image.fill([range(file.head), range(file.tail, file.size)])
        if frame_checksum(self._data[: file.head].data, self._data[file.tail :].data) != file.checksum:
            raise ValueError("its header or footer does not match its checksum")
        self._batch = pa.ipc.open_file(pa.py_buffer(self._data)).get_batch(0)
        self._layout = json.loads(host_values(self._field(self._batch.num_columns - 2)).tobytes())
        checksums = host_values(self._field(self._batch.num_columns - 1)).tolist()
        self._starts, self._digests = [file.head, *checksums[::2]], checksums[1::2]

    def _field(self, number: int) -> pa.Array:
        values = self._batch.column(number).values
        values.validate(full=True)
        return values

    def _load(self, fields: list[int]) -> None:
        self._image.fill([range(self._starts[run.start], self._starts[run.stop]) for run in fewest_runs(fields)])
        for field in fields:
            data = self._data[self._starts[field] : self._starts[field + 1]]
            if xxhash.xxh3_64_intdigest(data.data) != self._digests[field]:
                raise ValueError(f"field {field} does not match its checksum")

    def checked(self, rows: int, schema: Schema) -> list[Stored]:
        """Its columns as they are stored, once they are known to be sound."""
        with _damage(self._location):
            if absent := set(self._names).difference(*(found for _, found in self._wanted)):
                raise ValueError(f"it lacks column {min(absent)!r}")
            return [self._checked(record, found, rows, schema) for record, found in self._wanted]

    def _checked(self, record: Mapping[str, Any], names: list[str], rows: int, schema: Schema) -> Stored:
        arrays = [self._field(field) for field in record["fields"]]
        if "features" in record:
            bundle = _checked_bundle(record["features"], names, schema)
            return Stored(names, _codes(record, arrays, rows, bundle.num_values), bundle)
        if names[0] in schema.bins:
            return Stored(names, _codes(record, arrays, rows, schema.bins[names[0]].num_codes))
        return Stored(names, _values(record, arrays, rows, schema.types[names[0]]))


# A checksum shows that a file is as its writer left it, not that the writer was right. Kernels index memory by
# codes and positions, so their lengths and ranges are checked as well.


def _checked_bundle(features: Mapping[str, list[int]], used: Collection[str], schema: Schema) -> Bundle:
    bundle = Bundle({name: Slot(*map(int, slot)) for name, slot in features.items()})
    for name, (low, high, offset, commonest) in bundle.slots.items():
        codes = min(schema.bins[name].num_codes, 256) if name in used else 256
        if not (
            0 < low <= high + 1 <= 1 << 16 and 0 <= offset <= codes - (high + 1 - low) and 0 <= commonest < codes
        ):
            raise ValueError(f"the slot of feature {name!r} is out of range")
    return bundle


def _codes(record: Mapping[str, Any], arrays: list[pa.Array], rows: int, num_codes: int) -> Encoded:
    encoded = Encoded(record["encoding"], tuple(map(host_values, arrays)), record.get("fill", 0))
    dtype, stored = code_dtype(num_codes), encoded.arrays[-1].dtype
    if encoded.encoding not in ("plain", "nibbles", "sparse"):
        raise ValueError(f"codes cannot have the encoding {encoded.encoding!r}")
    widest = 1 if encoded.encoding == "nibbles" else dtype.itemsize
    if (
        stored.kind != "u"
        or stored.itemsize > widest
        or not 0 <= encoded.fill < min(num_codes, 256**stored.itemsize)
    ):
        raise ValueError("a column of codes has the wrong width")
    if len(arrays) != (2 if encoded.encoding == "sparse" else 1) or not fits(encoded, rows, num_codes):
        raise ValueError("a column of codes has the wrong length or range")
    # As floats, since a sum of integers could wrap around.
    gaps = encoded.arrays[0]
    if encoded.encoding == "sparse" and (gaps.dtype.kind != "u" or gaps.sum(dtype=np.float64) >= rows):
        raise ValueError("a sparse column reaches past the last row")
    return encoded


def _values(record: Mapping[str, Any], arrays: list[pa.Array], rows: int, type: pa.DataType) -> Column:
    array = pa.DictionaryArray.from_arrays(*arrays) if record["encoding"] == "labels" else arrays[0]
    held = label_type(type)
    if len(array) != rows or not (arrays[-1].type == (type if held is None else held) or widens(array.type, type)):
        raise ValueError(f"column {record['name']!r} has the wrong length or type")
    if pa.types.is_dictionary(type) and record["encoding"] == "plain" and array.type != pa.null():
        # Plain strings were appended to a dictionary column, whose labels must not repeat.
        array = array.dictionary_encode()
    return column_from_arrow(array, type, backend_for("cpu"))
