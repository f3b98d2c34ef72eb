"""One file of a saved store: an Arrow IPC file that holds a block of columns for a run of rows.

Its one record batch has one row, and each field is a list, since packed and sparse columns have lengths of
their own. The last two fields say what the others mean and give their checksums.
"""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from coltile.columns.arrow import (
    column_from_arrow,
    compacted,
    deduplicated,
    host_array,
    host_values,
    positions_of,
    seldom_repeats,
    to_arrow,
)
from coltile.columns.batch import Batch, Entry
from coltile.columns.column import Column
from coltile.columns.encoding import Dominant, Encoded, dominants_of, encode, fits, smallest_form, widen
from coltile.columns.encoding.bundles import Bundle, Member, Slot, bundle_features
from coltile.columns.encoding.cuda import encoded_on, widened_on
from coltile.devices import Backend, backend_for
from coltile.devices.cuda import CudaBackend
from coltile.errors import ColtileError, DataError
from coltile.io.filesystem import Location, for_each_file, storage_errors
from coltile.io.filesystem.prefetch import GAP_BYTES, Request, plan_requests
from coltile.io.filesystem.ranges import pooled_bytes
from coltile.types.bins import check_text, code_dtype
from coltile.types.dtypes import dictionary_type, widens
from coltile.types.schema import Schema

_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)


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


class Stored(NamedTuple):
    """One column of a file, on the host."""

    names: Sequence[str]
    """Its own, or those of the wanted features that share it."""
    content: Encoded | Column
    bundle: Bundle | None = None

    def code_dtype(self, schema: Schema) -> np.dtype[Any]:
        return schema.bins[self.names[0]].dtype if self.bundle is None else code_dtype(self.bundle.num_values)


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
    held = dictionary_type(type)
    if len(array) != rows or not (arrays[-1].type == (type if held is None else held) or widens(array.type, type)):
        raise ValueError(f"column {record['name']!r} has the wrong length or type")
    if pa.types.is_dictionary(type) and record["encoding"] == "plain" and array.type != pa.null():
        # Plain strings were appended to a dictionary column, whose labels must not repeat.
        array = array.dictionary_encode()
    return column_from_arrow(array, type, backend_for("cpu"))


_FETCHED_COPIES = 2
"""A response, and its bytes in the image."""


class Portion(NamedTuple):
    """How much of a remote file to ask for."""

    whole: bool
    held_bytes: int

    @classmethod
    def of(cls, size: int, wanted_bytes: int, spare_bytes: int) -> "Portion":
        """The whole file is one request. Some of its columns are at least three, in two rounds."""
        whole = size <= 2 * wanted_bytes + GAP_BYTES and _FETCHED_COPIES * size <= spare_bytes
        return cls(whole, _FETCHED_COPIES * (size if whole else min(wanted_bytes, size)))


class Image:
    """As long as its file, with only the ranges that were asked for. Untouched pages take no memory."""

    def __init__(self, location: Location, size: int, whole: bool = False) -> None:
        if location.local and (found := os.path.getsize(location.path)) != size:
            raise ValueError(f"it has {found:,} bytes instead of {size:,}")
        self._location, self._whole = location, whole
        # glibc would keep a freed one for each thread that has read, and cannot be told to return those.
        self.data = pooled_bytes(size)
        if whole:
            self.data.data[:] = location.fetch(range(size), size)

    def fill(self, ranges: Sequence[range]) -> None:
        if any(not 0 <= each.start <= each.stop <= len(self.data) for each in ranges):
            raise ValueError("a field lies outside it")
        if self._location.local:
            self._read(ranges)
        elif not self._whole:
            # Gaps are bridged only while they are a small share, since they count against the budget.
            most_bytes = max(2 * sum(map(len, ranges)), GAP_BYTES)
            for_each_file(self._fetch, plan_requests([ranges], 2 * most_bytes, most_bytes), local=False)

    def _read(self, ranges: Sequence[range]) -> None:
        with open(self._location.path, "rb") as file:
            for each in ranges:
                file.seek(each.start)
                if file.readinto(self.data[each.start : each.stop].data) != len(each):
                    raise ValueError("it ends early")

    def _fetch(self, request: Request) -> None:
        response, first = memoryview(self._location.fetch(request.span, len(self.data))), request.span.start
        for span in (piece.span for piece in request.pieces):
            self.data.data[span.start : span.stop] = response[span.start - first : span.stop - first]


def widened(stored: Sequence[Stored], rows: int, schema: Schema, backend: Backend) -> Batch:
    """All of the schema's columns are among the stored ones."""
    codes = [(each.content, each.code_dtype(schema)) for each in stored if isinstance(each.content, Encoded)]
    raw = [each.content for each in stored if isinstance(each.content, Column)]
    if isinstance(backend, CudaBackend):
        arrays, raw = widened_on(backend, rows, codes, raw)
    else:
        arrays = [widen(encoded, rows).astype(dtype, copy=False) for encoded, dtype in codes]
    next_codes, next_raw = iter(arrays), iter(raw)
    entries: dict[str, Entry] = {}
    for names, content, bundle in stored:
        column = next(next_raw) if isinstance(content, Column) else Column.of(backend, next(next_codes))
        entries |= {names[0]: column} if bundle is None else _members(Member(column, bundle), names, schema)
    return Batch(backend, rows, {name: entries[name] for name in schema.types}, schema.bins)


def _members(member: Member, names: Sequence[str], schema: Schema) -> dict[str, Entry]:
    """A feature whose codes have outgrown a byte since the file was written leaves its bundle."""
    entries: dict[str, Entry] = dict.fromkeys(names, member)
    if grown := [name for name in names if schema.bins[name].dtype.itemsize > 1]:
        for name, column in zip(grown, member.bundle.expand(member.column, grown), strict=True):
            entries[name] = Column.of(column.backend, column.values.astype(schema.bins[name].dtype))
    return entries


class _StoredColumn(NamedTuple):
    record: dict[str, Any]
    """In the file's layout, without the numbers of its fields."""
    fields: Sequence[pa.Array]


def write_part(batch: Batch, ids: tuple[range, ...], store: Location, path: str) -> PartFile:
    """Write all of a batch's columns, which have these ids, to `path` under the store's folder."""
    stored, numbers = _stored_columns(batch), count()
    layout = [record | {"fields": [next(numbers) for _ in fields]} for record, fields in stored]
    data = _ipc_file([field for _, fields in stored for field in fields], layout)
    head, tail = _fill_in_checksums(data)
    with storage_errors("write", location := store / path), location.fs.open(location.path, "wb") as file:
        file.write(memoryview(data))
    return PartFile(path, ids, len(data), head, tail, frame_checksum(data[:head], data[tail:]))


def _ipc_file(fields: Sequence[pa.Array], layout: list[dict[str, Any]]) -> pa.Buffer:
    """With zeros for the checksums."""
    text = np.frombuffer(json.dumps(layout, separators=(",", ":")).encode(), np.uint8)
    arrays = [*fields, host_array(text), host_array(np.zeros(2 * len(fields), np.uint64))]
    offsets = {length: host_array(np.array([0, length], np.int64)) for length in set(map(len, arrays))}
    lists = [pa.LargeListArray.from_arrays(offsets[len(array)], array) for array in arrays]
    records = pa.RecordBatch.from_arrays(lists, [*map(str, range(len(fields))), "layout", "checksums"])

    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_file(sink, records.schema, options=_OPTIONS) as writer:
            writer.write_batch(records)
        return int(sink.tell())

    # A buffer that grew would take up to twice the memory.
    data = pa.allocate_buffer(write(pa.MockOutputStream()))
    write(pa.FixedSizeBufferWriter(data))
    return data


def _fill_in_checksums(data: pa.Buffer) -> tuple[int, int]:
    """Returns where the data fields begin and end."""
    *columns, checksums = pa.ipc.open_file(data).get_batch(0).columns
    # The arrays are views of the file, in which a field begins with the offsets of its list.
    starts = [column.buffers()[1].address - data.address for column in columns]
    view, checksums_at = memoryview(data), checksums.values.buffers()[1].address - data.address
    found = [(stop, xxhash.xxh3_64_intdigest(view[start:stop])) for start, stop in pairwise(starts)]
    np.frombuffer(data, np.uint64, len(checksums.values), checksums_at)[:] = np.array(found, np.uint64).ravel()
    return starts[0], starts[-1]


def _on_host(batch: Batch) -> tuple[Batch, dict[str, Encoded], dict[str, Dominant | None]]:
    """The columns that the host has work to do on, the forms that a GPU has made, and their dominant codes."""
    gpu, host = batch.backend, backend_for("cpu")
    if not isinstance(gpu, CudaBackend):
        return batch, {}, {}
    codes = {
        name: (entry.values, batch.bins[name].num_codes)
        for name, entry in batch.entries.items()
        if name in batch.bins and isinstance(entry, Column)
    }
    if not (codes and batch.rows):
        return batch.to_backend(host), {}, {}
    others = batch.only([name for name in batch.entries if name not in codes])
    ready, dominants, columns = encoded_on(gpu, codes, others.physical())
    # Which features share a column is chosen for one after another, so that is the host's work.
    sparse = [name for name, (array, _) in codes.items() if dominants[name] is not None and array.itemsize == 1]
    left = others.over(host, batch.rows, columns)
    left = left.adding({name: Column.of(host, widen(ready[name], batch.rows)) for name in sparse})
    return left.only([name for name in batch.entries if name in left.entries]), ready, dominants


def _stored_columns(batch: Batch) -> list[_StoredColumn]:
    host, ready, dominants = _on_host(batch)
    columns, bins = host.columns(host.entries), batch.bins
    codes = {name: np.ascontiguousarray(column.values) for name, column in columns.items() if name in bins}
    left = {name: array for name, array in codes.items() if name not in ready}
    dominants.update(zip(left, dominants_of(list(left.values())), strict=True))

    stored: list[_StoredColumn] = []
    names = dict.fromkeys(batch.entries)
    for bundle, shared in bundle_features(codes, dominants):
        form = smallest_form(shared, bundle.num_values, *dominants_of([shared]))
        stored.append(_stored_codes({"features": dict(bundle.slots)}, *encode([shared], [form])))
        for name in bundle.slots:
            del names[name]
            left.pop(name, None)
    forms = [smallest_form(array, bins[name].num_codes, dominants[name]) for name, array in left.items()]
    ready.update(zip(left, encode(list(left.values()), forms), strict=True))
    for name in names:
        if encoded := ready.get(name):
            stored.append(_stored_codes({"name": name}, encoded))
        else:
            stored.append(_stored_values(name, columns[name]))
    return stored


def _stored_codes(owner: dict[str, Any], encoded: Encoded) -> _StoredColumn:
    fill = {"fill": encoded.fill} if encoded.encoding == "sparse" else {}
    return _StoredColumn(owner | {"encoding": encoded.encoding} | fill, list(map(host_array, encoded.arrays)))


def _stored_values(name: str, column: Column) -> _StoredColumn:
    column = deduplicated(compacted(column))
    if column.labels is None:
        return _StoredColumn({"name": name, "encoding": "plain"}, [to_arrow(column)])
    check_text(name, column.labels)
    if seldom_repeats(column):
        return _StoredColumn({"name": name, "encoding": "plain"}, [column.labels.take(positions_of(column))])
    positions = host_array(column.values.astype(code_dtype(len(column.labels))), column.valid)
    return _StoredColumn({"name": name, "encoding": "labels"}, [positions, column.labels])
