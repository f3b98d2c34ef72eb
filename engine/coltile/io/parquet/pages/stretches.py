"""Cut the rows of a Parquet file into stretches, whose paged columns have not been made into rows yet."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import pyarrow as pa

from coltile.columns.batch import Batch
from coltile.columns.streams import clip, slices
from coltile.io.filesystem.ranges import open_ranges
from coltile.io.parquet.decoding import Request, announce, decode, opened_for, with_keys
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.pages.band import Band
from coltile.io.parquet.pages.chunks import Chunks
from coltile.io.parquet.pages.entries import PagedColumn
from coltile.io.parquet.paths import IrregularError
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import label_type, storage_dtype


class Stretch(NamedTuple):
    """At most a batch of rows. Whoever takes it releases the bands up to its end."""

    rows: range
    """Within their row group."""
    bands: Sequence[Band]
    others: Batch
    """The columns that are not paged."""


def paged_columns(
    types: Mapping[str, pa.DataType], paged: Mapping[str, int], bins: Mapping[str, FeatureBins]
) -> dict[str, PagedColumn]:
    """`paged` has the bytes of text that are planned for a row of each. Those with `bins` come as codes."""
    columns = {}
    for number, (name, type) in enumerate(types.items()):
        if name in paged:
            dtype, labels = storage_dtype(type), label_type(type)
            note_bytes = bins[name].dtype.itemsize if name in bins else 0 if labels is None else dtype.itemsize
            columns[name] = PagedColumn(number, name, type, dtype, labels, paged[name], note_bytes)
    return columns


def stretches(file: ParquetFile, span: range, request: Request) -> Iterator[Stretch]:
    """Raises `IrregularError`, as the bands may, where pyarrow must take over."""
    groups, keyed = file.groups_in(span), with_keys(file, request.types, span.start)
    if not groups:
        return
    reach = range(groups[0], groups[-1] + 1)
    decoded: list[str] = []
    with ExitStack() as stack:
        if all(name in request.paged or name in file.keys for name in request.types):
            ranges = stack.enter_context(open_ranges(file.source, request.ahead_bytes))
            places = file.places_of(request.paged, reach, ranges)
            ranges.expect(map(places.in_group, groups))
            batch_rows = request.batch_rows
        else:
            found = stack.enter_context(opened_for(file, groups, request))
            ranges, places = found.ranges, file.places_of(request.paged, reach, found.ranges)
            batch_rows = announce(file, found, groups, request.batch_rows)
            decoded = [name for name in found.leaves if name not in request.paged]
        chunks = Chunks(ranges, places, request.paged, file.group_rows, request.spare_room)
        for group in groups:
            start, group_rows = file.group_starts[group], file.group_rows[group]
            within = range(max(span.start - start, 0), min(span.stop - start, group_rows))
            bands = [Band(chunks, run, within.stop) for run in chunks.runs(group)]
            if decoded:
                batches = clip(decode(found, [group], decoded, request, batch_rows), 0, within)
            else:
                batches = slices(Batch(request.backend, group_rows, {}), within, batch_rows)
            yield from _cut(map(keyed, batches), within, bands)


def _cut(batches: Iterator[Batch], within: range, bands: Sequence[Band]) -> Iterator[Stretch]:
    row, texts = within.start, [band for band in bands if band.is_windowed_text]
    for batch in batches:
        first, stop = row, row + batch.rows
        while row < stop:
            rows = range(row, min([band.reach(range(row, stop)) for band in texts], default=stop))
            yield Stretch(rows, bands, batch.slice(rows.start - first, rows.stop - first))
            row = rows.stop
        del batch
    if row < within.stop:
        raise IrregularError
