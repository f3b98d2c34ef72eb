"""Have pyarrow decode columns of one Parquet file."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.columns.arrow import single_column
from coltile.errors import DataError
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.opening import PAGE_BYTES, announce, leaves_of, opened, read_errors
from coltile.io.ranges import Ranges, open_ranges
from coltile.kernels import Backend
from coltile.table.batch import Batch
from coltile.table.making import batch_from_arrow
from coltile.table.streams import clip
from coltile.types.dtypes import LABELS, kind_of

if TYPE_CHECKING:
    from coltile.io.parquet.room import Room
    from coltile.ops.entries import PagedColumn

_FOOTER = "the last Parquet footer"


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
    spare_room: "deque[Room]" = field(default_factory=partial(deque, maxlen=1))
    """For the pages of file after file. Threads that load side by side take turns with it, or make their own."""


class Opened(NamedTuple):
    ranges: Ranges
    parquet: pq.ParquetFile
    first_group: int
    """The file's number for the row group that is 0 to `parquet`."""


@contextmanager
def opened_for(file: ParquetFile, groups: Sequence[int], request: Request) -> Iterator[Opened]:
    """With a footer that has at least the request's columns in these row groups."""
    outline = file.outline and file.outline.only(request.types, range(groups[0], groups[-1] + 1))
    with open_ranges(file.source, request.ahead_bytes) as ranges:
        if outline and outline.numbers:
            with read_errors(ranges):
                excerpt = outline.excerpt(ranges, file.group_rows)
            with opened(ranges, keep=False, metadata=excerpt) as parquet:
                if outline.describes(parquet):
                    yield Opened(ranges, parquet, groups[0])
                    return
        source, metadata = request.memo.pop(_FOOTER, (None, None))
        with opened(ranges, metadata=metadata if source == file.source else None) as parquet:
            request.memo[_FOOTER] = file.source, parquet.metadata
            yield Opened(ranges, parquet, 0)


def with_keys(file: ParquetFile, types: Mapping[str, pa.DataType]) -> Callable[[Batch], Batch]:
    """A function that adds the columns that have one value for the whole file."""
    constants = {
        name: single_column(pa.scalar(value, pa.string()), types[name])
        for name, value in file.keys.items()
        if name in types
    }
    if not constants:
        return lambda batch: batch
    return lambda batch: batch.adding({name: batch.repeated(single) for name, single in constants.items()})


def decode_file(file: ParquetFile, span: range, request: Request) -> Iterator[Batch]:
    """All columns, with batches that may span row groups."""
    groups, keyed, rows = file.groups_in(span), with_keys(file, request.types), 0
    if not groups:
        return
    with opened_for(file, groups, request) as (ranges, parquet, first_group):
        leaves, numbers = leaves_of(parquet, request.types), [group - first_group for group in groups]
        batch_rows = announce(ranges, parquet.metadata, numbers, leaves.values(), request.batch_rows)
        batches = decode(ranges, parquet, numbers, leaves, request, batch_rows)
        for batch in clip(batches, file.group_starts[groups[0]], span):
            rows += batch.rows
            yield keyed(batch)
            del batch
        if rows < len(span):
            raise DataError(f"{file.source.location} is damaged: its pages hold fewer rows than its footer says")


def decode(
    ranges: Ranges,
    parquet: pq.ParquetFile,
    groups: Sequence[int],
    leaves: Mapping[str, int],
    request: Request,
    batch_rows: int,
) -> Iterator[Batch]:
    metadata, origin = parquet.metadata, str(ranges.source.location)
    text = [leaf for name, leaf in leaves.items() if kind_of(request.types[name]) in LABELS]
    coded = [leaf for leaf in text if all(_few_labels(metadata.row_group(g).column(leaf)) for g in groups)]
    with opened(ranges, metadata=metadata, read_dictionary=coded) if coded else nullcontext(parquet) as file:
        # Dask supplies the threads; Arrow's own pool would ignore the worker's settings.
        reader = file.reader.iter_batches(batch_rows, groups, list(leaves.values()), use_threads=False)
        checked = map(_check_indices, reader) if text else reader
        yield from map(lambda records: batch_from_arrow(records, request.types, request.backend, origin), checked)


def _check_indices(records: pa.RecordBatch) -> pa.RecordBatch:
    """pyarrow passes on the indices of a damaged page, and kernels would read memory by them."""
    for array in records.columns:
        if pa.types.is_dictionary(array.type):
            # This raises ArrowIndexError.
            pa.DictionaryArray.from_arrays(array.indices, array.dictionary, safe=True)
    return records


def _few_labels(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether to read strings as a dictionary. That grows over a row group, so it must be known to stay small."""
    size, plain = chunk.total_uncompressed_size, not any("DELTA" in encoding for encoding in chunk.encodings)
    if not (plain and chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY"):
        return False
    # A spelled-out string takes at least four bytes, and a dictionary's index at most two and a half.
    if size < 3 * chunk.num_values:
        return bool(size < 16 * PAGE_BYTES)
    # Writers leave very long strings out of the statistics, and nothing then tells their size once spelled out.
    return bool(size <= 2 * PAGE_BYTES and not (chunk.is_stats_set and chunk.statistics.has_min_max))
