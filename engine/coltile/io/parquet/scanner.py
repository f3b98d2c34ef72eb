"""Stream the rows of Parquet files: as pages where that is possible, and else through pyarrow.

This is the one place where pyarrow takes over from the page reader, at pages that are damaged or unusual.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain, starmap
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from coltile.columns.batch import Batch
from coltile.columns.streams import clip, slices
from coltile.io.filesystem.ranges import open_ranges
from coltile.io.parquet.decoding import Request, announce, decode, decode_file, opened_for, with_keys
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.paths import SCRATCH, IrregularError

if TYPE_CHECKING:
    from coltile.io.parquet.pages.chunks import ColumnChunks

T = TypeVar("T")
_DECODING_COPIES = 4
"""pyarrow takes more memory for a row than was planned for the page reader."""


class PageBatch(NamedTuple):
    """At most a batch of rows. Whoever takes it releases the chunks up to its end."""

    rows: range
    """Within the row group of the chunks."""
    paged: Sequence["ColumnChunks"]
    """The columns whose pages have not been made into rows yet."""
    decoded: Batch
    """The others."""


def scan(
    file: ParquetFile, span: range, request: Request, make: Callable[[PageBatch], T]
) -> Generator[T, None, None]:
    """What `make` makes of each batch in `span`. If it fails on some pages, it gets those rows again, decoded."""
    row = span.start

    def counted(batch: PageBatch) -> T:
        nonlocal row
        made = make(batch)
        row += len(batch.rows)
        return made

    if request.paged:
        with suppress(IrregularError):
            yield from map(counted, _from_pages(file, span, request))
            return
    yield from map(make, _from_pyarrow(file, range(row, span.stop), request))


def fold(
    files: Callable[[], Iterable[tuple[ParquetFile, range, Request]]], consume: Callable[[Iterator[PageBatch]], T]
) -> T:
    """For a consumer that cannot take a batch back. If it fails on pages, it starts again with decoded rows."""
    with suppress(IrregularError):
        return consume(chain.from_iterable(starmap(_from_pages, files())))
    return consume(chain.from_iterable(starmap(_from_pyarrow, files())))


def _from_pyarrow(file: ParquetFile, span: range, request: Request) -> Iterator[PageBatch]:
    if request.paged:
        request.memo.pop(SCRATCH, None)
        request = replace(request, batch_rows=max(request.batch_rows // _DECODING_COPIES, 1))
    return map(lambda batch: PageBatch(range(batch.rows), (), batch), decode_file(file, span, request))


def _from_pages(file: ParquetFile, span: range, request: Request) -> Iterator[PageBatch]:
    """Raises `IrregularError`, as its chunks may."""
    # The page reader imports Numba.
    from coltile.io.parquet.pages.chunks import RowGroups

    groups, keyed = file.groups_in(span), with_keys(file, request.types, span.start)
    if not groups:
        return
    reach = range(groups[0], groups[-1] + 1)
    decoded: list[str] = []
    with ExitStack() as stack:
        if all(name in request.paged or name in file.keys for name in request.types):
            ranges = stack.enter_context(open_ranges(file.source, request.ahead_bytes))
            offsets = file.offsets_of(request.paged, reach, ranges)
            ranges.expect(map(offsets.in_group, groups))
            batch_rows = request.batch_rows
        else:
            found = stack.enter_context(opened_for(file, groups, request))
            ranges, offsets = found.ranges, file.offsets_of(request.paged, reach, found.ranges)
            batch_rows = announce(file, found, groups, request.batch_rows)
            decoded = [name for name in found.leaves if name not in request.paged]
        row_groups = RowGroups(ranges, offsets, request.paged, request.memo)
        for group in groups:
            start, group_rows = file.group_starts[group], file.group_rows[group]
            within = range(max(span.start - start, 0), min(span.stop - start, group_rows))
            paged = row_groups.chunks(group, group_rows, within.stop)
            if decoded:
                batches = clip(decode(found, [group], decoded, request, batch_rows), 0, within)
            else:
                batches = slices(Batch(request.backend, group_rows, {}), within, batch_rows)
            yield from _cut(map(keyed, batches), within, paged)


def _cut(batches: Iterator[Batch], within: range, paged: Sequence["ColumnChunks"]) -> Iterator[PageBatch]:
    """Long text can end a batch early."""
    row, texts = within.start, [chunks for chunks in paged if chunks.is_windowed_text]
    for batch in batches:
        first, stop = row, row + batch.rows
        while row < stop:
            rows = range(row, min([chunks.reach(range(row, stop)) for chunks in texts], default=stop))
            yield PageBatch(rows, paged, batch.slice(rows.start - first, rows.stop - first))
            row = rows.stop
        del batch
    if row < within.stop:
        raise IrregularError
