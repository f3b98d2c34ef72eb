"""Encode a batch's columns, and write them as the file that `part` describes."""

import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, count, islice
from typing import Any, TypeAlias

import numpy as np

from coltile.columns.arrow import compacted, host_array, positions_of, seldom_repeats, to_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.columns.encoding.bundles import Slot, bundle_features
from coltile.columns.encoding.device_encodings import encoded_on
from coltile.columns.encoding.encodings import Encoded, encode, smallest_form, surveys_of, widen
from coltile.devices import backend_for
from coltile.devices.backend import Survey
from coltile.devices.cuda import CudaBackend
from coltile.io.filesystem.files import Location
from coltile.io.filesystem.pieces import write_pieces
from coltile.io.store.framing import AnyField, arrow_field, framed
from coltile.io.store.part import PartFile
from coltile.types.bins import code_dtype
from coltile.types.records import check_text

_Owner: TypeAlias = str | tuple[tuple[str, Slot], ...]
"""A column's name, or the features that share it."""
_Stored: TypeAlias = tuple[_Owner, str, int, Sequence[AnyField]]
"""Whose it is, its encoding, the fill of a sparse one, and its fields."""


def write_part(batch: Batch, ids: tuple[range, ...], store: Location, path: str) -> PartFile:
    """Write all of a batch's columns, which have these ids, to `path` under the store's folder."""
    owners, encodings, fills, own_fields = zip(*_stored_columns(batch), strict=True)
    layout = _layout(owners, encodings, fills, tuple(map(len, own_fields)))
    pieces, size, head, tail, checksum = framed(list(chain.from_iterable(own_fields)), layout)
    write_pieces(store / path, pieces, size)
    return PartFile(path, ids, size, head, tail, checksum)


@lru_cache(maxsize=16)
def _layout(
    owners: tuple[_Owner, ...], encodings: tuple[str, ...], fills: tuple[int, ...], field_counts: tuple[int, ...]
) -> bytes:
    """The JSON that says what the fields mean. It seldom changes from one part to the next."""
    records, numbers = [], count()
    for owner, encoding, fill, field_count in zip(owners, encodings, fills, field_counts, strict=True):
        record: dict[str, Any] = {"name": owner} if isinstance(owner, str) else {"features": dict(owner)}
        record["encoding"] = encoding
        if encoding == "sparse":
            record["fill"] = fill
        records.append(record | {"fields": list(islice(numbers, field_count))})
    return json.dumps(records, separators=(",", ":")).encode()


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


def _stored_columns(batch: Batch) -> list[_Stored]:
    host, ready, surveys = _on_host(batch)
    columns, bins = host.columns(host.entries), batch.bins
    codes = {name: np.ascontiguousarray(column.values) for name, column in columns.items() if name in bins}
    left = {name: array for name, array in codes.items() if name not in ready}
    surveys.update(zip(left, surveys_of(list(left.values())), strict=True))

    stored: list[_Stored] = []
    names = dict.fromkeys(batch.entries)
    for bundle, shared in bundle_features(codes, surveys):
        ((encoding, arrays, fill),) = encode(
            [shared], [smallest_form(shared, bundle.num_values, *surveys_of([shared]))]
        )
        stored.append((tuple(bundle.slots.items()), encoding, fill, arrays))
        for name in bundle.slots:
            del names[name]
            left.pop(name, None)
    forms = [smallest_form(array, bins[name].num_codes, surveys[name]) for name, array in left.items()]
    ready.update(zip(left, encode(list(left.values()), forms), strict=True))
    for name in names:
        if encoded := ready.get(name):
            stored.append((name, encoded.encoding, encoded.fill, encoded.arrays))
        else:
            stored.append(_stored_values(name, columns[name]))
    return stored


def _stored_values(name: str, column: Column) -> _Stored:
    column = compacted(column)
    if column.labels is None:
        return name, "plain", 0, [arrow_field(to_arrow(column))]
    check_text(name, column.labels)
    if seldom_repeats(column):
        return name, "plain", 0, [arrow_field(column.labels.take(positions_of(column)))]
    positions = host_array(column.values.astype(code_dtype(len(column.labels))), column.valid)
    return name, "labels", 0, [arrow_field(positions), arrow_field(column.labels)]
