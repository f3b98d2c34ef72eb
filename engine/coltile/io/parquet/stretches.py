"""Cut the rows of a Parquet file into stretches, whose paged columns have not been made into rows yet."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from coltile.io.parquet.band import Band
from coltile.io.parquet.decoding import Request, decode, opened_for, with_keys
from coltile.io.parquet.opening import announce, leaves_of
from coltile.io.parquet.paths import BAND_BYTES, WHOLE_CHUNK_BYTES, Chunk, IrregularError, PagedColumn
from coltile.io.parquet.places import IRREGULAR, Places, numbered
from coltile.io.parquet.survey import ParquetFile
from coltile.io.ranges import open_ranges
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
    if not groups:
        return
    reach = range(groups[0], groups[-1] + 1)
    places = file.places and file.places.only(request.paged, reach)
    with ExitStack() as stack:
        if places and all(name in places.numbers or name in file.keys for name in request.types):
            ranges, leaves = stack.enter_context(open_ranges(file.source, request.ahead_bytes)), {}
            ranges.expect(places.ranges(groups) if ranges.fetches else ())
            batch_rows = request.batch_rows
        else:
            ranges, parquet = stack.enter_context(opened_for(file, request))
            leaves = leaves_of(parquet, request.types)
            batch_rows = announce(ranges, parquet.metadata, groups, leaves.values(), request.batch_rows)
            numbers = numbered([name for name in leaves if name in request.paged])
            places = places or Places.of(parquet, numbers, reach, file.source.size)
            leaves = {name: leaf for name, leaf in leaves.items() if name not in numbers}
        paged = [_paged(*column, request) for column in zip(places.numbers, places.optional.tolist(), strict=True)]
        for group in groups:
            start, group_rows = file.group_starts[group], file.group_rows[group]
            within = range(max(span.start - start, 0), min(span.stop - start, group_rows))
            bands = [Band(ranges, run, group_rows, within.stop) for run in _runs(_chunks(places, group, paged))]
            if leaves:
                batches = clip(decode(ranges, parquet, [group], leaves, request, batch_rows), 0, within)
            else:
                batches = slices(Batch(request.backend, group_rows, {}), within, batch_rows)
            yield from _cut(map(keyed, batches), within, bands)


def _paged(name: str, is_optional: bool, request: Request) -> PagedColumn:
    type = request.types[name]
    return PagedColumn(
        name, type, storage_dtype(type), label_type(type) is not None, is_optional, request.paged[name]
    )


def _chunks(places: Places, group: int, columns: Sequence[PagedColumn]) -> Iterator[Chunk]:
    for column, (start, stop, size, codec) in zip(columns, places.of_group(group), strict=True):
        if codec == IRREGULAR:
            raise IrregularError
        yield Chunk(column, range(start, stop), size, codec)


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
