"""Put batches end to end or side by side, and widen a column to the type that they share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from coltile.columns.arrow import column_from_arrow, concat_columns, to_arrow
from coltile.columns.batch import Batch, Entry
from coltile.columns.column import Column
from coltile.columns.encoding import dominants_of
from coltile.columns.encoding.bundles import Member, bundle_features, by_bundle
from coltile.devices import Backend
from coltile.errors import DataError
from coltile.types.dtypes import dictionary_type, storage_dtype, widens


def check_same_rows(counts: Iterable[object]) -> None:
    """Refuse blocks of columns that came out of the same plan with different rows."""
    if len(set(counts)) > 1:
        raise DataError("two passes over the same rows disagree: is a user's function not deterministic?")


def side_by_side(blocks: Sequence[Batch]) -> Batch:
    """Blocks of columns over the same rows as one batch."""
    check_same_rows(block.rows for block in blocks)
    entries = {name: entry for block in blocks for name, entry in block.entries.items()}
    bins = {name: feature for block in blocks for name, feature in block.bins.items()}
    return Batch(blocks[0].backend, blocks[0].rows, entries, bins)


def concat(batches: Sequence[Batch]) -> Batch:
    """Batches of one schema end to end, in memory that keeps none of them alive."""
    first = batches[0]
    plain, shared = by_bundle(first.entries, first.entries)
    runs: dict[str, list[Column]] = {}
    for name in plain:
        columns = [entry for batch in batches if isinstance(entry := batch.entries[name], Column)]
        if len(columns) == len(batches):
            runs[name] = columns
    for member, names in shared:
        parts = [batch.entries[names[0]] for batch in batches]
        columns = [part.column for part in parts if isinstance(part, Member) and part.bundle == member.bundle]
        if len(columns) == len(batches):
            runs[names[0]] = columns
    joined = _joined(runs, first.backend)
    entries: dict[str, Entry] = dict(joined)
    for member, names in shared:
        if names[0] in joined:
            entries |= dict.fromkeys(names, Member(joined[names[0]], member.bundle))
    if rest := [name for name in first.entries if name not in entries]:
        entries |= _bundled_anew(batches, rest)
    rows = sum(batch.rows for batch in batches)
    return Batch(first.backend, rows, {name: entries[name] for name in first.entries}, first.bins)


def _joined(runs: Mapping[str, Sequence[Column]], backend: Backend) -> dict[str, Column]:
    """`concat_columns` for each run. All that have no labels take one call of the backend."""
    columns = {name: concat_columns(run) for name, run in runs.items() if run[0].labels is not None}
    values = {name: [column.values for column in run] for name, run in runs.items() if name not in columns}
    nullable = [name for name in values if any(column.valid is not None for column in runs[name])]
    ones = backend.xp.ones(max(map(len, runs[nullable[0]])), np.bool_) if nullable else np.empty(0)
    masks = [[ones[: len(each)] if each.valid is None else each.valid for each in runs[name]] for name in nullable]
    arrays = backend.concatenate([*values.values(), *masks])
    valid = dict(zip(nullable, arrays[len(values) :], strict=True))
    for name, array in zip(values, arrays, strict=False):
        columns[name] = Column(backend, runs[name][0].type, array, valid.get(name))
    return columns


def _bundled_anew(batches: Sequence[Batch], names: Sequence[str]) -> dict[str, Entry]:
    """Concatenate features that the batches bundle differently, and bundle them again over all the rows."""
    backend = batches[0].backend
    parts = [batch.columns(names) for batch in batches]
    columns = _joined({name: [part[name] for part in parts] for name in names}, backend)
    del parts
    codes = dict(zip(columns, backend.download_all([column.values for column in columns.values()]), strict=True))
    bundles = bundle_features(codes, dict(zip(codes, dominants_of(list(codes.values())), strict=True)))
    entries: dict[str, Entry] = dict(columns)
    for (bundle, _), stored in zip(bundles, backend.upload_all([stored for _, stored in bundles]), strict=True):
        entries |= dict.fromkeys(bundle.slots, Member(Column.of(backend, stored), bundle))
    return entries


def widened(column: Column, type: pa.DataType) -> Column:
    """Raises ArrowInvalid if a value would change."""
    if pa.types.is_null(column.type):
        return Column.nulls(column.backend, type, len(column))
    if widens(column.type, type):
        return replace(column, type=type, values=column.values.astype(storage_dtype(type)))
    if column.labels is not None and dictionary_type(column.type) == dictionary_type(type):
        return replace(column, type=type)
    return column_from_arrow(to_arrow(column), type, column.backend)
