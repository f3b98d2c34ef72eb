"""Make batches from Arrow, join them, and cut streams of them to size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa

from coltile.arrow import concat_columns, from_arrow
from coltile.batch import Batch, Entry
from coltile.bundles import Member, bundle_features, by_bundle
from coltile.column import Column
from coltile.encodings import dominant_code
from coltile.errors import DataError
from coltile.kernels import Backend
from coltile.schema import Schema


def batch_from_arrow(
    records: pa.RecordBatch, types: Mapping[str, pa.DataType], backend: Backend, origin: str
) -> Batch:
    """All columns of a record batch, widened to `types`. `origin` names its source in errors."""
    entries = {}
    for name, array in zip(records.schema.names, records.columns, strict=True):
        try:
            entries[name] = from_arrow(array, types[name], backend)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(f"column {name!r} of {origin} does not fit the type {types[name]}: {error}") from error
    return Batch(backend, records.num_rows, entries)


def empty_batch(schema: Schema, backend: Backend) -> Batch:
    columns = {name: Column.nulls(backend, type, 0) for name, type in schema.types.items()}
    return Batch(backend, 0, {n: c.with_arrays([c.values]) for n, c in columns.items()}, schema.bins)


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
    entries: dict[str, Entry] = {}
    for name in plain:
        columns = [entry for batch in batches if isinstance(entry := batch.entries[name], Column)]
        if len(columns) == len(batches):
            entries[name] = concat_columns(columns)
    for member, names in shared:
        parts = [batch.entries[names[0]] for batch in batches]
        columns = [part.column for part in parts if isinstance(part, Member) and part.bundle == member.bundle]
        if len(columns) == len(batches):
            entries |= dict.fromkeys(names, Member(concat_columns(columns), member.bundle))
    entries |= _bundled_anew(batches, [name for name in first.entries if name not in entries])
    rows = sum(batch.rows for batch in batches)
    return Batch(first.backend, rows, {name: entries[name] for name in first.entries}, first.bins)


def _bundled_anew(batches: Sequence[Batch], names: Sequence[str]) -> dict[str, Entry]:
    """Join features that the batches bundle differently, and bundle them again over all the rows."""
    backend = batches[0].backend
    parts = [batch.columns(names) for batch in batches]
    columns = {name: concat_columns([part[name] for part in parts]) for name in names}
    del parts
    codes = {name: backend.download(column.values) for name, column in columns.items()}
    entries: dict[str, Entry] = dict(columns)
    for bundle, stored in bundle_features(codes, {name: dominant_code(array) for name, array in codes.items()}):
        entries |= dict.fromkeys(bundle.slots, Member(Column.of(backend, backend.upload(stored)), bundle))
    return entries


def slices(batch: Batch, span: range, batch_rows: int) -> Iterator[Batch]:
    """Views of the batch's rows that lie in `span`, at most `batch_rows` at a time."""
    stop = min(span.stop, batch.rows)
    for start in range(max(span.start, 0), stop, batch_rows):
        yield batch.slice(start, min(start + batch_rows, stop))


def clip(batches: Iterable[Batch], first_row: int, span: range) -> Iterator[Batch]:
    """The rows in `span` of a stream that begins at `first_row`. Reading stops at the end of the span."""
    for batch in batches:
        start, first_row = first_row, first_row + batch.rows
        if batch.rows and first_row > span.start:
            yield batch.slice(span.start - start, span.stop - start)
        del batch
        if first_row >= span.stop:
            return


def rebatch(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """The same rows in batches of exactly `rows`, but for the last."""
    pending: list[Batch] = []
    held = 0

    def flush() -> Batch:
        with pending[0].backend.activate():
            joined = pending[0] if len(pending) == 1 else concat(pending)
        pending.clear()
        return joined

    for batch in batches:
        start = 0
        while start < batch.rows:
            pending.append(batch.slice(start, start + rows - held))
            start, held = start + pending[-1].rows, held + pending[-1].rows
            if held == rows:
                held = 0
                yield flush()
        del batch
    if pending:
        yield flush()
