"""Open a Parquet file with pyarrow."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.errors import ColtileError, DataError
from coltile.io.filesystem.files import Location
from coltile.io.filesystem.ranges import Handle, Ranges

READ_BUFFER_BYTES = 1 << 16
PAGE_BYTES = 1 << 20
_LONG_FOOTER_BYTES = 1 << 17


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
    except (pa.ArrowException, OSError, ValueError) as error:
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
    stop = ranges.source.size - 8
    ending = ranges.read([range(stop, stop + 8)]).tobytes() if stop > 0 else b""
    if not ending.endswith(b"PAR1"):
        cause = (
            "it is encrypted: decrypt it first" if ending.endswith(b"PARE") else "it does not end as Parquet does"
        )
        raise DataError(f"cannot read {ranges.source.location} as Parquet: {cause}")
    return range(stop - int.from_bytes(ending[:4], "little"), stop)
