"""Encode a batch's columns, and write them as the file that `part` describes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from coltile.columns.arrow import compacted, host_array, positions_of, seldom_repeats, to_arrow
from coltile.columns.bundles import bundle_features
from coltile.columns.column import Column
from coltile.columns.device_encodings import encoded_on
from coltile.columns.encodings import Encoded, encode, smallest_form, surveys_of, widen
from coltile.io.files import Location, storage_errors
from coltile.io.store.part import PartFile, fewest_runs, frame_checksum
from coltile.kernels import backend_for
from coltile.kernels.cuda import CudaBackend
from coltile.kernels.protocol import Survey
from coltile.table.batch import Batch
from coltile.types.bins import code_dtype
from coltile.types.records import check_text

_Stored = tuple[dict[str, Any], list[pa.Array]]
"""A record of the layout, and its fields."""

_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)
_FRAMING_BYTES = 1 << 10
"""More than a file has beside its batch and two copies of its schema."""
_COMPACT_JSON = json.JSONEncoder(separators=(",", ":"))


def write_part(batch: Batch, ids: Iterable[int], store: Location, path: str) -> PartFile:
    """Write all of a batch's columns, which have these ids, to `path` under the store's folder."""
    records = []
    arrays: list[pa.Array] = []
    for record, fields in _stored_columns(batch):
        record["fields"] = list(range(len(arrays), len(arrays) + len(fields)))
        records.append(record)
        arrays += fields
    layout = np.frombuffer(_COMPACT_JSON.encode(records).encode(), np.uint8)
    data = _serialised([*arrays, host_array(layout), host_array(np.zeros(2 * len(arrays), np.uint64))])
    head, tail = _add_checksums(data)
    location = store / path
    with storage_errors("write", location), store.fs.open(location.path, "wb") as file:
        file.write(data.data)
    return PartFile(path, fewest_runs(ids), len(data), head, tail, frame_checksum(data, head, tail))


@lru_cache(maxsize=64)
def _offsets(length: int) -> pa.Array:
    return host_array(np.array([0, length], np.int64))


@lru_cache(maxsize=8)
def _schema(types: tuple[pa.DataType, ...]) -> tuple[pa.Schema, int]:
    """For fields of these values, and its size in a file."""
    names = [*map(str, range(len(types) - 2)), "layout", "checksums"]
    schema = pa.schema(zip(names, map(pa.large_list, types), strict=True))
    return schema, schema.serialize().size


def _serialised(arrays: Sequence[pa.Array]) -> NDArray[np.uint8]:
    schema, schema_bytes = _schema(tuple(array.type for array in arrays))
    lists = [pa.LargeListArray.from_arrays(_offsets(len(array)), array) for array in arrays]
    records = pa.RecordBatch.from_arrays(lists, schema=schema)
    # A buffer that is large enough from the start: one that grows would be copied at every doubling.
    buffer = pa.allocate_buffer(pa.ipc.get_record_batch_size(records) + 2 * schema_bytes + _FRAMING_BYTES)
    sink = pa.FixedSizeBufferWriter(buffer)
    with pa.ipc.new_file(sink, schema, options=_OPTIONS) as writer:
        writer.write_batch(records)
    return np.frombuffer(buffer, np.uint8, sink.tell())


def _add_checksums(data: NDArray[np.uint8]) -> tuple[int, int]:
    """Fill in the last field. Returns where the data fields begin and end."""
    buffer = pa.py_buffer(data)
    *written, last = pa.ipc.open_file(buffer).get_batch(0).columns
    first, view = buffer.address, data.data
    starts = [field.buffers()[1].address - first for field in written]
    sums = [(stop, xxhash.xxh3_64_intdigest(view[start:stop])) for start, stop in pairwise(starts)]
    if sums:
        place = last.values.buffers()[1].address - first
        data[place : place + 16 * len(sums)] = np.array(sums, np.uint64).ravel().view(np.uint8)
    return starts[0], starts[-1]


def _on_host(batch: Batch) -> tuple[Batch, dict[str, Encoded], dict[str, Survey | None]]:
    """The columns that the host has work to do on, the forms that a GPU has made, and their surveys."""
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
    ready, surveys, columns = encoded_on(gpu, codes, others.physical())
    # Which features share a column is chosen for one after another, so that is the host's work.
    sparse = [name for name, (array, _) in codes.items() if surveys[name] is not None and array.itemsize == 1]
    left = others.over(host, batch.rows, columns)
    left = left.adding({name: Column.of(host, widen(ready[name], batch.rows)) for name in sparse})
    return left.only([name for name in batch.entries if name in left.entries]), ready, surveys


def _stored_columns(batch: Batch) -> Iterator[_Stored]:
    host, ready, surveys = _on_host(batch)
    columns, names = host.columns(host.entries), dict.fromkeys(batch.entries)
    codes = {name: np.ascontiguousarray(column.values) for name, column in columns.items() if name in batch.bins}
    unknown = [name for name in codes if name not in ready]
    surveys.update(zip(unknown, surveys_of([codes[name] for name in unknown]), strict=True))

    for bundle, stored in bundle_features(codes, surveys):
        (encoded,) = encode([stored], [smallest_form(stored, bundle.num_values, *surveys_of([stored]))])
        yield _stored_codes({"features": bundle.slots}, encoded)
        for name in bundle.slots:
            del names[name]
    left = [name for name in unknown if name in names]
    forms = [smallest_form(codes[name], batch.bins[name].num_codes, surveys[name]) for name in left]
    ready.update(zip(left, encode([codes[name] for name in left], forms), strict=True))
    for name in names:
        yield _stored_codes({"name": name}, ready[name]) if name in ready else _stored_values(name, columns[name])


def _stored_codes(record: dict[str, Any], encoded: Encoded) -> _Stored:
    record["encoding"] = encoded.encoding
    if encoded.encoding == "sparse":
        record["fill"] = encoded.fill
    return record, list(map(host_array, encoded.arrays))


def _stored_values(name: str, column: Column) -> _Stored:
    column = compacted(column)
    if column.labels is None:
        return {"name": name, "encoding": "plain"}, [to_arrow(column)]
    check_text(name, column.labels)
    if seldom_repeats(column):
        return {"name": name, "encoding": "plain"}, [column.labels.take(positions_of(column))]
    positions = host_array(column.values.astype(code_dtype(len(column.labels))), column.valid)
    return {"name": name, "encoding": "labels"}, [positions, column.labels]
