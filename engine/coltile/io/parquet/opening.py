"""Open a Parquet file with pyarrow, and find its flat columns."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.errors import ColtileError, DataError
from coltile.io.ranges import Ranges

READ_BUFFER_BYTES = 1 << 16
PAGE_BYTES = 1 << 20
_BATCHES_AHEAD = 4
_LEAST_BATCH_ROWS = 1024


@contextmanager
def opened(ranges: Ranges, **options: Any) -> Iterator[pq.ParquetFile]:
    """Open a file so that memory does not grow with its row groups. Spark's INT96 times are microseconds."""
    location = ranges.source.location
    try:
        yield pq.ParquetFile(
            ranges.handle(),
            pre_buffer=False,
            buffer_size=READ_BUFFER_BYTES if location.local else PAGE_BYTES,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
            **options,
        )
    except (ColtileError, MemoryError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"cannot read {location} as Parquet: {error}") from error


def announce(
    ranges: Ranges, metadata: pq.FileMetaData, groups: Sequence[int], leaves: Collection[int], batch_rows: int
) -> int:
    """Say which columns of which row groups will be read. Returns the batch size to read them with.

    pyarrow reads a batch a column at a time, across row groups, so a batch must lie in what is fetched ahead.
    """
    if ranges.source.location.local or ranges.source.content is not None:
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


def leaves_of(file: pq.ParquetFile, types: Mapping[str, pa.DataType]) -> dict[str, int]:
    """Where the flat ones among some columns are. pyarrow's own lookup takes a dot in a name for nesting."""
    paths = file.reader.column_paths
    return {path[0]: leaf for leaf, path in enumerate(paths) if len(path) == 1 and path[0] in types}
