"""Cut the rows of a Parquet file into stretches, whose paged columns have not been made into rows yet."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow.parquet as pq

from coltile.io.parquet.band import Band
from coltile.io.parquet.decoding import Request, decode, opened_for, with_keys
from coltile.io.parquet.opening import announce, chunk_range, leaves_of
from coltile.io.parquet.paths import BAND_BYTES, CODECS, WHOLE_CHUNK_BYTES, Chunk, IrregularError, PagedColumn
from coltile.io.parquet.survey import ParquetFile
from coltile.table.batch import Batch
from coltile.table.streams import clip, slices
from coltile.types.dtypes import label_type, storage_dtype


class Stretch(NamedTuple):
    """At most a batch of rows. Whoever takes it releases the bands up to its end."""

    rows: range
    """Within their row group."""
    bands: Sequence[Band]
    others: Batch
    """The columns that are not paged."""


def stretches(file: ParquetFile, span: range, request: Request) -> Iterator[Stretch]:
    """Raises `IrregularError`, as the bands may, where pyarrow must take over."""
    groups, keyed = file.groups_in(span), with_keys(file, request.types)
    with opened_for(file, request) as (ranges, parquet):
        leaves = leaves_of(parquet, request.types)
        batch_rows = announce(ranges, parquet.metadata, groups, leaves.values(), request.batch_rows)
        paged = [_paged(parquet, name, leaves.pop(name), request) for name in list(leaves) if name in request.paged]
        for group in groups:
            start, group_rows = file.group_starts[group], file.group_rows[group]
            within = range(max(span.start - start, 0), min(span.stop - start, group_rows))
            chunks = _chunks(parquet.metadata.row_group(group), paged, file.source.size)
            bands = [Band(ranges, run, group_rows, within.stop) for run in _runs(chunks)]
            if leaves:
                batches = clip(decode(ranges, parquet, [group], leaves, request, batch_rows), 0, within)
            else:
                batches = slices(Batch(request.backend, group_rows, {}), within, batch_rows)
            yield from _cut(map(keyed, batches), within, bands)


def _paged(parquet: pq.ParquetFile, name: str, leaf: int, request: Request) -> PagedColumn:
    type, is_optional = request.types[name], parquet.schema.column(leaf).max_definition_level > 0
    return PagedColumn(
        name, leaf, type, storage_dtype(type), label_type(type) is not None, is_optional, request.paged[name]
    )


def _chunks(group: pq.RowGroupMetaData, columns: Sequence[PagedColumn], file_bytes: int) -> Iterator[Chunk]:
    rows = group.num_rows
    for column in columns:
        chunk = group.column(column.leaf)
        place, size, codec = chunk_range(chunk), chunk.total_uncompressed_size, chunk.compression
        if (
            codec not in CODECS
            or chunk.num_values != rows
            or size <= 0
            or not 0 < place.start < place.stop <= file_bytes
        ):
            raise IrregularError
        yield Chunk(column, place, size, CODECS.index(codec))


def _runs(chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    """Small chunks share a band, and so Python's cost of each step."""
    run: list[Chunk] = []
    run_bytes = 0
    for chunk in chunks:
        size = BAND_BYTES if chunk.size > WHOLE_CHUNK_BYTES else max(chunk.size, len(chunk.place))
        if run and (run_bytes + size > BAND_BYTES or chunk.codec != run[0].codec):
            yield run
            run, run_bytes = [], 0
        run.append(chunk)
        run_bytes += size
    if run:
        yield run


def _cut(batches: Iterator[Batch], within: range, bands: Sequence[Band]) -> Iterator[Stretch]:
    row = within.start
    for batch in batches:
        first, stop = row, row + batch.rows
        while row < stop:
            rows = range(row, min((band.reach(range(row, stop)) for band in bands), default=stop))
            yield Stretch(rows, bands, batch.slice(rows.start - first, rows.stop - first))
            row = rows.stop
        del batch
    if row < within.stop:
        raise IrregularError
