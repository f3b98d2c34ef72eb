"""Read byte ranges of one file, local or remote. Every read of a Parquet file comes through here."""

import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.errors import DataError, StorageError
from coltile.io.filesystem import TAIL_BYTES, SourceFile, storage_errors
from coltile.io.filesystem.prefetch import Ahead, in_advance

_KEPT_TAILS = 64
_SMALL_FILE_BYTES = 1 << 20


class Ranges(ABC):
    """An open file, for one thread. Only `read` and `read_into` can be called by several, which take turns."""

    fetches = False
    """Whether reads are requests, so that `expect` is worth the trouble."""

    def __init__(self, source: SourceFile, ahead_bytes: int = 0) -> None:
        self.source, self.ahead_bytes = source, ahead_bytes
        self._reading = threading.Lock()

    def expect(self, groups: Iterable[Sequence[range]]) -> None:
        """Announce all that will be read next: for each group of rows, a range for each column.

        It is a hint, which replaces the one before. It pays if each column is read once, from front to back.
        A local file needs none, since the operating system reads ahead.
        """
        return

    def read(self, ranges: Sequence[range]) -> NDArray[np.uint8]:
        """The bytes of some ranges, end to end, in a new array."""
        if any(each.start < 0 or each.stop > self.source.size for each in ranges if each):
            raise self.damage("it refers to bytes that it does not have")
        data = pooled_bytes(sum(map(len, ranges)))
        self.read_into(joined_runs(ranges), data.data)
        return data

    def read_into(self, ranges: Sequence[range], out: memoryview) -> None:
        """The caller has checked that the file has these bytes."""
        with storage_errors("read", self.source.location), self._reading:
            for run in ranges:
                if size := len(run):
                    self._fill(run, out[:size])
                    out = out[size:]

    def damage(self, problem: str) -> DataError:
        """The error for what is wrong with the file. If it has been rewritten, that is raised instead."""
        self.source.check_unchanged()
        return DataError(f"{self.source.location} is damaged: {problem}")

    @abstractmethod
    def handle(self) -> Any:
        """The file as pyarrow takes it. It is closed with this object."""

    def check_unchanged(self) -> None:
        """Refuse what has been read so far, unless it is of the file that was listed."""
        self.source.check_unchanged()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _fill(self, wanted: range, out: memoryview) -> None: ...


def pooled_bytes(size: int) -> NDArray[np.uint8]:
    """Unset bytes from Arrow's allocator. glibc returns such blocks at once, and every page then faults anew."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


@contextmanager
def open_ranges(source: SourceFile, ahead_bytes: int = 0, *, checked: bool = True) -> Iterator[Ranges]:
    """`ahead_bytes` is what may be held of a remote file beside the results of `read`.

    If `checked`, a file that has changed since it was listed is an error, at the latest when the block ends.
    """
    local = source.location.local
    with closing(_Local(source) if local else _Remote(source, ahead_bytes, checked)) as ranges:
        if checked and local:
            ranges.check_unchanged()
        try:
            yield ranges
        except DataError:
            # A file that has been rewritten looks damaged.
            source.check_unchanged()
            raise
        if checked:
            ranges.check_unchanged()


def fetched_ahead(sources: Sequence[SourceFile], spare_bytes: int) -> Generator[SourceFile, None, None]:
    """The files in turn, while the next ones are fetched: small ones whole, and of the others the footer."""
    small_bytes = min(_SMALL_FILE_BYTES, spare_bytes // 2)

    def prepared(source: SourceFile) -> SourceFile:
        if source.size > small_bytes:
            _tail(source)
            return source
        content = source.location.fetch(range(source.size), source.size)
        source.check_unchanged()
        return source._replace(content=content)

    return in_advance(prepared, [(source, min(source.size, small_bytes)) for source in sources], spare_bytes)


def joined_runs(ranges: Iterable[range]) -> list[range]:
    """The same bytes in the same order, as the fewest ranges."""
    runs: list[range] = []
    for each in filter(None, ranges):
        if runs and runs[-1].stop == each.start:
            runs[-1] = range(runs[-1].start, each.stop)
        else:
            runs.append(each)
    return runs


class _Local(Ranges):
    def __init__(self, source: SourceFile) -> None:
        super().__init__(source)
        with storage_errors("read", source.location):
            self._file = io.FileIO(source.location.path)
        self._handle: pa.OSFile | None = None

    def handle(self) -> Any:
        if self._handle is None:
            with storage_errors("read", self.source.location):
                self._handle = pa.OSFile(self.source.location.path)
        return self._handle

    def close(self) -> None:
        self._file.close()
        if self._handle is not None:
            self._handle.close()

    def _fill(self, wanted: range, out: memoryview) -> None:
        self._file.seek(wanted.start)
        while out:
            if not (size := self._file.readinto(out)):
                raise self.damage("it ends early")
            out = out[size:]


@lru_cache(maxsize=_KEPT_TAILS)
def _tail(source: SourceFile) -> bytes:
    """Spares each task a request for the footer. Every listing of a file has an entry of its own."""
    return source.location.fetch(range(max(source.size - TAIL_BYTES, 0), source.size), source.size)


class _Remote(Ranges):
    """Its tail takes no request. That is all of a file which has been fetched ahead, and checked then."""

    def __init__(self, source: SourceFile, ahead_bytes: int, checked: bool) -> None:
        super().__init__(source, ahead_bytes)
        if source.size is None:
            raise StorageError(f"the server of {source.location} does not tell its size: download it first")
        self._ahead = Ahead(self._fetch, (), 0, threaded=False)
        self.fetches = source.content is None
        self._tail_start = max(source.size - TAIL_BYTES, 0) if self.fetches else 0
        self._check_first_read = checked
        self._doubtful = self.fetches
        """Whether bytes have arrived since the file was last found unchanged."""

    def expect(self, groups: Iterable[Sequence[range]]) -> None:
        self._ahead.close()
        stop = self._tail_start
        inside = ([range(max(each.start, 0), min(each.stop, stop)) for each in chunks] for chunks in groups)
        self._ahead = Ahead(self._fetch, inside, self.ahead_bytes, self.source.location.concurrent)

    def handle(self) -> Any:
        return _Handle(self) if self.fetches else pa.BufferReader(self.source.content)

    def check_unchanged(self) -> None:
        if self._doubtful:
            self._doubtful = False
            self.source.check_unchanged()

    def close(self) -> None:
        self._ahead.close()

    def _fetch(self, wanted: range) -> bytes:
        data = self.source.location.fetch(wanted, self.source.size)
        self._doubtful = True
        return data

    def _fill(self, wanted: range, out: memoryview) -> None:
        front = range(wanted.start, min(wanted.stop, self._tail_start))
        rest = out
        for run in self._ahead.read(front) if front else ():
            rest[: len(run)] = run
            rest = rest[len(run) :]
        if rest:
            stop = wanted.stop - self._tail_start
            rest[:] = memoryview(self.source.content or _tail(self.source))[stop - len(rest) : stop]
        if front and self._check_first_read:
            # After the first bytes and not before them, so that one check can serve a task of one request.
            self._check_first_read = False
            self.check_unchanged()


class _Handle(io.RawIOBase):
    """Ranges as a Python file."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._position = ranges, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._ranges.source.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        end = self._ranges.source.size
        wanted = range(self._position, end if size < 0 else min(self._position + size, end))
        self._position += len(wanted)
        return self._ranges.read([wanted]).data
