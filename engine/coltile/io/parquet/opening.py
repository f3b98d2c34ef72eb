"""Open a Parquet file with pyarrow, and find its flat columns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.errors import ColtileError, DataError
from coltile.io.files import Location, storage_errors

READ_BUFFER_BYTES = 1 << 16
PAGE_BYTES = 1 << 20


@contextmanager
def opened(location: Location, **options: Any) -> Iterator[pq.ParquetFile]:
    """Open a file so that memory does not grow with its row groups. Spark's INT96 times are microseconds."""
    fs, path = location.fs, location.path
    with storage_errors("read", location):
        handle = pa.OSFile(path) if location.local else fs.open(path, "rb", cache_type="none")
    try:
        with handle:
            yield pq.ParquetFile(
                handle,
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


def leaves_of(file: pq.ParquetFile, types: Mapping[str, pa.DataType]) -> dict[str, int]:
    """Where the flat ones among some columns are. pyarrow's own lookup takes a dot in a name for nesting."""
    paths = file.reader.column_paths
    return {path[0]: leaf for leaf, path in enumerate(paths) if len(path) == 1 and path[0] in types}
