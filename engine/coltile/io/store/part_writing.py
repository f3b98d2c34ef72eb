"""Encode a batch's columns, and write them as the file that `part` describes."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from coltile.columns.arrow import compacted, host_array, positions_of, seldom_repeats, to_arrow
from coltile.columns.bundles import bundle_features
from coltile.columns.column import Column
from coltile.columns.device_encodings import encoded_on
from coltile.columns.encodings import Encoded, encode, smallest_form, surveys_of, widen
from coltile.io.files import Location
from coltile.io.pieces import write_pieces
from coltile.io.store.framing import Field, arrow_field, framed, number_field
from coltile.io.store.part import PartFile
from coltile.kernels import backend_for
from coltile.kernels.cuda import CudaBackend
from coltile.kernels.protocol import Survey
from coltile.table.batch import Batch
from coltile.types.bins import code_dtype
from coltile.types.records import check_text

_Stored = tuple[dict[str, Any], list[Field]]
"""A record of the layout, and its fields."""

_COMPACT_JSON = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def write_part(batch: Batch, ids: tuple[range, ...], store: Location, path: str) -> PartFile:
    """Write all of a batch's columns, which have these ids, to `path` under the store's folder."""
    records = []
    fields: list[Field] = []
    for record, own_fields in _stored_columns(batch):
        record["fields"] = list(range(len(fields), len(fields) + len(own_fields)))
        records.append(record)
        fields += own_fields
    pieces, size, head, tail, checksum = framed(fields, _COMPACT_JSON.encode(records).encode())
    write_pieces(store / path, pieces, size)
    return PartFile(path, ids, size, head, tail, checksum)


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
    return record, list(map(number_field, encoded.arrays))


def _stored_values(name: str, column: Column) -> _Stored:
    column = compacted(column)
    if column.labels is None:
        return {"name": name, "encoding": "plain"}, [arrow_field(to_arrow(column))]
    check_text(name, column.labels)
    if seldom_repeats(column):
        return {"name": name, "encoding": "plain"}, [arrow_field(column.labels.take(positions_of(column)))]
    positions = host_array(column.values.astype(code_dtype(len(column.labels))), column.valid)
    return {"name": name, "encoding": "labels"}, [arrow_field(positions), arrow_field(column.labels)]
