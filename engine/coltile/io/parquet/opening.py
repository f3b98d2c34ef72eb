"""Open a Parquet file with pyarrow, and find its flat columns."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.errors import ColtileError, DataError
from coltile.io.files import Location
from coltile.io.ranges import Handle, Ranges

READ_BUFFER_BYTES = 1 << 16
PAGE_BYTES = 1 << 20
_LONG_FOOTER_BYTES = 1 << 17
_BATCHES_AHEAD = 4
_LEAST_BATCH_ROWS = 1024


class OpenFile(pq.ParquetFile):  # type: ignore[misc]
    """Its memory does not grow with its row groups. Spark's INT96 times are microseconds."""

    def __init__(self, handle: Any, local: bool, **options: Any) -> None:
        self.handle = handle
        super().__init__(
            handle,
            pre_buffer=False,
            buffer_size=READ_BUFFER_BYTES if local else PAGE_BYTES,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
            **options,
        )

    @cached_property
    def leaves(self) -> dict[str, int]:
        """Where the flat columns are. pyarrow's own lookup takes a dot in a name for nesting."""
        return {path[0]: leaf for leaf, path in enumerate(self.reader.column_paths) if len(path) == 1}


class _Kept(threading.local):
    """The last file with a long footer that this thread has read, in the memory that a task has for a footer.

    Opening takes time for every column. Were each block of columns to do it, time would grow with their square.
    """

    files: dict[tuple[Location, str], OpenFile]

    def __init__(self) -> None:
        self.files = {}


_KEPT = _Kept()


@contextmanager
def opened(ranges: Ranges, *, keep: bool = True, **options: Any) -> Iterator[OpenFile]:
    """`keep` says whether the file may be opened again soon."""
    with read_errors(ranges):
        if keep and not options.get("read_dictionary"):
            with _reopened(ranges, options) as file:
                yield file
        else:
            yield OpenFile(ranges.handle(), ranges.source.location.local, **options)


@contextmanager
def read_errors(ranges: Ranges) -> Iterator[None]:
    """Report what pyarrow refuses with the path."""
    try:
        yield
    except (ColtileError, MemoryError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"cannot read {ranges.source.location} as Parquet: {error}") from error


@contextmanager
def _reopened(ranges: Ranges, options: Mapping[str, Any]) -> Iterator[OpenFile]:
    source = ranges.source
    file = _KEPT.files.pop(key := (source.location, source.listing), None)
    _KEPT.files.clear()
    if file is None and len(footer_range(ranges)) < _LONG_FOOTER_BYTES:
        yield OpenFile(ranges.handle(), source.location.local, **options)
        return
    file = file or OpenFile(Handle(ranges), source.location.local, **options)
    file.handle.ranges = ranges
    try:
        yield file
    finally:
        file.handle.ranges = None
        _KEPT.files = {key: file}


def footer_range(ranges: Ranges) -> range:
    """A file ends with its footer, the length of that, and four letters."""
    if (stop := ranges.source.size - 8) <= 0:
        return range(0)
    footer_bytes = int.from_bytes(ranges.read([range(stop, stop + 4)]).tobytes(), "little")
    return range(stop - footer_bytes, stop)


def announce(
    ranges: Ranges, metadata: pq.FileMetaData, groups: Sequence[int], leaves: Collection[int], batch_rows: int
) -> int:
    """Say which columns of which row groups will be read. Returns the batch size to read them with.

    pyarrow reads a batch a column at a time, across row groups, so a batch must lie in what is fetched ahead.
    """
    if not ranges.fetches:
        return batch_rows
    described = [metadata.row_group(group) for group in groups]
    chunks = [[chunk_range(group.column(leaf)) for leaf in leaves] for group in described]
    ranges.expect(chunks)
    rows, stored_bytes = sum(group.num_rows for group in described), sum(map(len, chain(*chunks)))
    fitting_rows = rows * ranges.ahead_bytes // max(_BATCHES_AHEAD * stored_bytes, 1)
    return min(batch_rows, max(fitting_rows, _LEAST_BATCH_ROWS))


def chunk_range(chunk: pq.ColumnChunkMetaData) -> range:
    # Some writers give 0 for a dictionary that is not there.
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


def leaves_of(file: OpenFile, types: Mapping[str, pa.DataType]) -> dict[str, int]:
    """Where the flat ones among some columns are, in the file's order."""
    return {
        name: file.leaves[name]
        for name in sorted(filter(file.leaves.__contains__, types), key=file.leaves.__getitem__)
    }
