"""Stream the rows of Parquet files: as pages where that is possible, and else through pyarrow.

This is the one place where pyarrow takes over from the page reader, at pages that are damaged or unusual.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain, starmap
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from coltile.columns.arrow import column_from_arrow
from coltile.columns.batch import Batch, batch_from_arrow
from coltile.columns.streams import clip, slices
from coltile.devices import Backend, backend_for
from coltile.errors import DataError
from coltile.io.filesystem.ranges import Ranges, open_ranges
from coltile.io.parquet.file import ChunkOffsets, LastFile, ParquetFile, opened, read_errors
from coltile.io.parquet.hints import range_array
from coltile.io.parquet.statistics import SCRATCH, IrregularError
from coltile.types.dtypes import STRINGS, is_ordered, kind_of

if TYPE_CHECKING:
    from coltile.io.parquet.pages.chunks import ColumnChunks

if TYPE_CHECKING:
    from coltile.io.parquet.pages.chunks import PagedColumn

_LAST_FOOTER = LastFile[pq.FileMetaData]()
_BATCHES_AHEAD = 4
_LEAST_BATCH_ROWS = 1024

T = TypeVar("T")
_DECODING_COPIES = 4
"""pyarrow takes more memory for a row than was planned for the page reader."""


@dataclass(frozen=True)
class Request:
    """What a task wants of each file."""

    types: Mapping[str, pa.DataType]
    paged: Mapping[str, "PagedColumn"]
    """The columns for the page reader."""
    backend: Backend
    batch_rows: int
    ahead_bytes: int
    memo: dict[str, Any]
    """It lasts as long as the task's scan, which may come back to a file for each of its row groups."""


class Opened(NamedTuple):
    ranges: Ranges
    offsets: ChunkOffsets
    parquet: pq.ParquetFile
    leaves: Mapping[str, int]
    """Where `parquet` has the columns of `offsets`."""
    first_group: int
    """The file's number for the row group that is 0 to `parquet`."""


@contextmanager
def opened_for(file: ParquetFile, groups: Sequence[int], request: Request) -> Iterator[Opened]:
    """With a footer that has at least the request's columns in these row groups."""
    reach = range(groups[0], groups[-1] + 1)
    footer_index = file.footer_index and file.footer_index.only(request.types, reach)
    with open_ranges(file.source, request.ahead_bytes) as ranges:
        offsets = file.offsets_of(request.types, reach, ranges)
        if footer_index and footer_index.numbers:
            with read_errors(ranges):
                excerpt = footer_index.excerpt(ranges, file.group_rows)
            with opened(ranges, metadata=excerpt) as parquet:
                if footer_index.describes(parquet):
                    yield Opened(ranges, offsets, parquet, footer_index.numbers, groups[0])
                    return
        with opened(ranges, metadata=_LAST_FOOTER.recall(file.source)) as parquet:
            _LAST_FOOTER.keep(file.source, parquet.metadata)
            yield Opened(
                ranges, offsets, parquet, {name: file.leaves.flat[name].number for name in offsets.numbers}, 0
            )


def announce(file: ParquetFile, opened: Opened, groups: Sequence[int], batch_rows: int) -> int:
    """Say that the columns of these row groups will be read. Returns the batch size to read them with.

    pyarrow reads a batch a column at a time, across row groups, so a batch must lie in what is fetched ahead.
    """
    if not opened.ranges.fetches:
        return batch_rows
    opened.ranges.expect(chunks := list(map(opened.offsets.in_group, groups)))
    rows, stored_bytes = sum(file.group_rows[group] for group in groups), sum(map(len, chain(*chunks)))
    fitting_rows = rows * opened.ranges.ahead_bytes // max(_BATCHES_AHEAD * stored_bytes, 1)
    return min(batch_rows, max(fitting_rows, _LEAST_BATCH_ROWS))


def with_keys(file: ParquetFile, types: Mapping[str, pa.DataType], row: int) -> Callable[[Batch], Batch]:
    """A function that adds the columns which the file does not store, to each batch in turn from `row` on."""
    keys = {name: value for name, value in file.keys.items() if name in types}
    if not keys:
        return lambda batch: batch
    indexes = {name: value for name, value in keys.items() if isinstance(value, range)}
    values = {name: pa.repeat(value, 1) for name, value in keys.items() if name not in indexes}
    origin = str(file.source.location)
    singles = batch_from_arrow(pa.record_batch(values), types, backend_for("cpu"), origin).columns(values)

    def keyed(batch: Batch) -> Batch:
        nonlocal row
        columns = {name: batch.repeated(single) for name, single in singles.items()}
        for name, index in indexes.items():
            columns[name] = column_from_arrow(range_array(index, row, batch.rows), types[name], batch.backend)
        row += batch.rows
        return batch.adding(columns)

    return keyed


def decode_file(file: ParquetFile, span: range, request: Request) -> Iterator[Batch]:
    """All columns, with batches that may span row groups."""
    groups, keyed, rows = file.groups_in(span), with_keys(file, request.types, span.start), 0
    if not groups:
        return
    with opened_for(file, groups, request) as found:
        batch_rows = announce(file, found, groups, request.batch_rows)
        batches = decode(found, groups, list(found.leaves), request, batch_rows)
        for batch in clip(batches, file.group_starts[groups[0]], span):
            rows += batch.rows
            yield keyed(batch)
            del batch
        if rows < len(span):
            raise DataError(f"{file.source.location} is damaged: its pages hold fewer rows than its footer says")


def decode(
    found: Opened, groups: Sequence[int], names: list[str], request: Request, batch_rows: int
) -> Iterator[Batch]:
    """The names are in the file's order, and need not be spelled as there."""
    ranges, offsets, parquet, leaves, first_group = found
    few_strings = offsets.few_strings[[group - offsets.groups.start for group in groups]]
    text = [name for name in names if kind_of(request.types[name]) in STRINGS]
    ranked = [place for place, name in enumerate(names) if is_ordered(request.types[name]) and name not in text]
    coded = [leaves[name] for name in text if few_strings[:, offsets.numbers[name]].all()]
    numbers, origin = [group - first_group for group in groups], str(ranges.source.location)
    with (
        opened(ranges, metadata=parquet.metadata, read_dictionary=coded) if coded else nullcontext(parquet) as file
    ):
        # Dask supplies the threads; Arrow's own pool would ignore the worker's settings.
        reader = file.reader.iter_batches(batch_rows, numbers, [leaves[name] for name in names], use_threads=False)

        def to_batch(records: pa.RecordBatch) -> Batch:
            records = (_check_indices(records) if text else records).rename_columns(names)
            for place in ranked:
                records = records.set_column(place, names[place], _with_rising_categories(records.column(place)))
            return batch_from_arrow(records, request.types, request.backend, origin)

        yield from map(to_batch, reader)


def _with_rising_categories(array: pa.Array) -> pa.Array:
    """A file keeps no order of numbers or times, and the one in which they turn up means nothing."""
    if pa.types.is_null(array.type):
        return array
    categories = pc.unique(array).drop_null().sort()
    return pa.DictionaryArray.from_arrays(pc.index_in(array, categories), categories)


def _check_indices(records: pa.RecordBatch) -> pa.RecordBatch:
    """pyarrow passes on the indices of a damaged page, and kernels would read memory by them."""
    for array in records.columns:
        if pa.types.is_dictionary(array.type):
            # This raises ArrowIndexError.
            pa.DictionaryArray.from_arrays(array.indices, array.dictionary, safe=True)
    return records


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
