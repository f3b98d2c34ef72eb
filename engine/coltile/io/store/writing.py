"""Encode a batch's columns, and write them as the file that `part` describes."""

import json
from collections.abc import Sequence
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from coltile.columns.arrow import compacted, host_array, positions_of, seldom_repeats, to_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.columns.encoding.bundles import bundle_features
from coltile.columns.encoding.cuda import encoded_on
from coltile.columns.encoding.encodings import Dominant, Encoded, dominants_of, encode, smallest_form, widen
from coltile.devices import backend_for
from coltile.devices.cuda import CudaBackend
from coltile.io.filesystem.files import Location, storage_errors
from coltile.io.store.part import PartFile, frame_checksum
from coltile.types.bins import code_dtype
from coltile.types.records import check_text

_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)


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
    column = compacted(column)
    if column.labels is None:
        return _StoredColumn({"name": name, "encoding": "plain"}, [to_arrow(column)])
    check_text(name, column.labels)
    if seldom_repeats(column):
        return _StoredColumn({"name": name, "encoding": "plain"}, [column.labels.take(positions_of(column))])
    positions = host_array(column.values.astype(code_dtype(len(column.labels))), column.valid)
    return _StoredColumn({"name": name, "encoding": "labels"}, [positions, column.labels])
