"""One Parquet file: what a task must know of its row groups, columns and chunks, and how pyarrow opens it.

A footer can only be walked whole. Were each block of a wide table to do that, time would grow with the square of
the columns. So a wide file's offsets are noted when it is opened, and each task gets those of its own chunks.
"""

import base64
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, chain, starmap
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from coltile.errors import ColtileError, DataError
from coltile.io.filesystem import Location, SourceFile
from coltile.io.filesystem.ranges import Ranges
from coltile.io.parquet import thrift
from coltile.io.parquet.hints import Keys
from coltile.io.parquet.statistics import (
    PAGE_BYTES,
    READ_BUFFER_BYTES,
    Chunk,
    as_arrays,
    chunk_table,
    has_few_strings,
)

T = TypeVar("T")
# The ids of fields in Parquet's FileMetaData, SchemaElement, RowGroup and KeyValue.
_VERSION, _SCHEMA, _ROWS, _GROUPS, _NOTES, _WRITER = range(1, 7)
_NAME, _CHILDREN = 4, 5
_CHUNKS, _GROUP_BYTES, _GROUP_ROWS = 1, 2, 3
_KEY, _VALUE = 1, 2
_MAGIC = b"PAR1"


class Leaf(NamedTuple):
    """A flat column of a file."""

    number: int
    """Among all leaves of its schema."""
    is_optional: bool


@dataclass(frozen=True, eq=False)
class Leaves:
    """Files with one schema share them."""

    total: int
    flat: Mapping[str, Leaf]


@lru_cache(maxsize=64)
def only_leaves(leaves: Leaves, names: tuple[str, ...]) -> Leaves:
    """Those of the names that are there. The results are shared too."""
    return Leaves(leaves.total, {name: leaves.flat[name] for name in names if name in leaves.flat})


@dataclass(frozen=True, eq=False)
class ChunkOffsets:
    numbers: Mapping[str, int]
    """Of the columns, in the file's order. The other fields are indexed by them."""
    groups: range
    optional: NDArray[np.bool_]
    chunks: NDArray[np.int64]
    """By row group and column: the `OFFSET_FIELDS`."""
    few_strings: NDArray[np.bool_]
    """Likewise: whether pyarrow may read its strings as a dictionary."""

    @classmethod
    def of(cls, chunks: "Located", leaves: Leaves, names: Iterable[str], groups: range) -> "ChunkOffsets":
        """Of those of the names that are flat."""
        numbers, optional, chosen = _chosen(leaves, tuple(names))
        rows = slice(groups.start, groups.stop)
        offsets, few_strings = (
            chunks.chunks[rows].take(chosen, axis=1),
            chunks.few_strings[rows].take(chosen, axis=1),
        )
        return cls(numbers, groups, optional, offsets, few_strings)

    def only(self, names: Iterable[str], groups: range) -> "ChunkOffsets | None":
        """Those of the names that it has, in some row groups. None if it lacks one of the groups."""
        if not self.groups.start <= groups.start <= groups.stop <= self.groups.stop:
            return None
        kept = sorted(filter(self.numbers.__contains__, names), key=self.numbers.__getitem__)
        columns, first = [self.numbers[name] for name in kept], groups.start - self.groups.start
        rows = slice(first, first + len(groups))
        chunks, few_strings = self.chunks[rows].take(columns, axis=1), self.few_strings[rows].take(columns, axis=1)
        return ChunkOffsets(numbered(kept), groups, self.optional[columns], chunks, few_strings)

    def in_group(self, group: int) -> list[range]:
        """The bytes of the chunks of a row group."""
        return list(starmap(range, self.chunks[group - self.groups.start, :, :2].tolist()))


@lru_cache(maxsize=16)
def _chosen(leaves: Leaves, names: tuple[str, ...]) -> tuple[dict[str, int], NDArray[np.bool_], NDArray[np.int64]]:
    """The `numbers` and `optional` of some columns' `ChunkOffsets`, and the numbers of their leaves."""
    kept = sorted(filter(leaves.flat.__contains__, names), key=leaves.flat.__getitem__)
    chosen = np.array([leaves.flat[name] for name in kept], np.int64).reshape(-1, len(Leaf._fields))
    return numbered(kept), chosen[:, 1].astype(np.bool_), chosen[:, 0].copy()


def numbered(names: Collection[str]) -> dict[str, int]:
    return dict(zip(names, range(len(names)), strict=True))


class Located(NamedTuple):
    """All chunks of a file by row group and leaf, as `ChunkOffsets` has some."""

    chunks: NDArray[np.int64]
    few_strings: NDArray[np.bool_]

    @classmethod
    def of(cls, chunk: Chunk, group_rows: Sequence[int], file_bytes: int) -> "Located":
        """A chunk that does not fit its row group or the file gets no bytes and no codec: pyarrow judges it."""
        # Some writers give 0 for a dictionary that is not there.
        start = np.where(chunk.dictionary_at > 0, np.minimum(chunk.dictionary_at, chunk.data_at), chunk.data_at)
        is_inside = (start > 0) & (chunk.stored_bytes > 0) & (chunk.stored_bytes <= file_bytes - start)
        is_whole = (chunk.values == np.array(group_rows, np.int64)[:, None]) & (chunk.size_bytes > 0)
        offsets = np.stack([start, start + chunk.stored_bytes, chunk.size_bytes, chunk.codec], axis=-1)
        offsets[~(is_inside & is_whole)] = 0, 0, 0, -1
        return cls(offsets, has_few_strings(chunk))


class LastFile(threading.local, Generic[T]):
    """What a thread has made of the last footer that it read, in the memory that a task has for a footer.

    It may come back to the file for each row group, and for each block of columns.
    """

    _kept: tuple[tuple[str, Location], T] | None = None

    def recall(self, source: SourceFile) -> T | None:
        """Another file's is dropped, before this one's is made."""
        if self._kept is not None and self._kept[0] != (source.listing, source.location):
            self._kept = None
        return None if self._kept is None else self._kept[1]

    def keep(self, source: SourceFile, value: T) -> T:
        self._kept = (source.listing, source.location), value
        return value


_LAST_CHUNKS = LastFile[Located]()


@dataclass(frozen=True, eq=False)
class FooterIndex:
    """Where a wide file's footer describes each column, so that pyarrow can be given a footer of just a few."""

    numbers: Mapping[str, int]
    """Of the flat columns, in the file's order."""
    fields: Sequence[pa.Field]
    """Those columns, as pyarrow makes them of the whole footer."""
    groups: range
    spans: NDArray[np.int64]
    """By column, for the schema and then each row group: the start and the stop of its struct in the file."""
    writer: str
    """pyarrow makes up for the known faults of some."""

    def only(self, names: Iterable[str], groups: range) -> "FooterIndex | None":
        """Those of the names that it has, in some row groups. None if it lacks one of the groups."""
        if not self.groups.start <= groups.start <= groups.stop <= self.groups.stop:
            return None
        kept = sorted(filter(self.numbers.__contains__, names), key=self.numbers.__getitem__)
        columns = [self.numbers[name] for name in kept]
        rows = [0, *(1 + group - self.groups.start for group in groups)]
        fields = [self.fields[column] for column in columns]
        return FooterIndex(numbered(kept), fields, groups, self.spans[np.ix_(rows, columns)], self.writer)

    def excerpt(self, ranges: Ranges, group_rows: Sequence[int]) -> pq.FileMetaData:
        """A footer of what `only` has left, whose row groups count from 0. `group_rows` has all the file's."""
        wanted = [[range(*span) for span in spans] for spans in self.spans.tolist()]
        ranges.expect([list(chain.from_iterable(wanted))] if ranges.fetches else ())
        elements, *chunks = (ranges.read(each).tobytes() for each in wanted)
        columns, rows = len(self.numbers), group_rows[self.groups.start : self.groups.stop]
        root = thrift.struct({_NAME: thrift.binary(b"schema"), _CHILDREN: thrift.int32(columns)})
        groups = [
            _row_group(thrift.struct_list(columns, [data]), count) for data, count in zip(chunks, rows, strict=True)
        ]
        schema = base64.b64encode(pa.schema(self.fields).serialize())
        note = thrift.struct({_KEY: thrift.binary(b"ARROW:schema"), _VALUE: thrift.binary(schema)})
        own = {
            _VERSION: thrift.int32(1),
            _SCHEMA: thrift.struct_list(1 + columns, [root, elements]),
            _ROWS: thrift.int64(sum(rows)),
            _GROUPS: thrift.struct_list(len(groups), groups),
            _NOTES: thrift.struct_list(1, [note]),
            _WRITER: thrift.binary(self.writer.encode()),
        }
        footer = thrift.struct(own)
        return pq.read_metadata(pa.BufferReader(_MAGIC + footer + len(footer).to_bytes(4, "little") + _MAGIC))

    def describes(self, file: pq.ParquetFile) -> bool:
        """Whether pyarrow makes the same columns of the excerpt as of the whole footer."""
        return bool(file.schema_arrow.equals(pa.schema(self.fields)))


def _row_group(chunks: thrift.Value, rows: int) -> bytes:
    return thrift.struct({_CHUNKS: chunks, _GROUP_BYTES: thrift.int64(0), _GROUP_ROWS: thrift.int64(rows)})


@dataclass(frozen=True)
class ParquetFile:
    """Tasks get this in place of the bulky footer."""

    source: SourceFile
    group_rows: tuple[int, ...]
    keys: Keys
    """The columns that the file does not store, with the one value of each, as of a hive key, or with a range."""
    footer: range
    """Where it lies in the file."""
    leaves: Leaves
    offsets: ChunkOffsets | None = None
    """Of a wide file."""
    footer_index: FooterIndex | None = None
    """Of a file with `offsets`, for the columns that pyarrow decodes."""

    def only(self, names: tuple[str, ...], span: range, decodes: bool) -> "ParquetFile":
        """What a task must know to read some rows of some columns. `decodes` is whether pyarrow takes any."""
        offsets = footer_index = None
        if self.offsets is not None and (groups := self.groups_in(span)):
            reach = range(groups[0], groups[-1] + 1)
            offsets = self.offsets.only(names, reach)
            footer_index = self.footer_index.only(names, reach) if self.footer_index and decodes else None
        leaves = only_leaves(self.leaves, names)
        return ParquetFile(self.source, self.group_rows, self.keys, self.footer, leaves, offsets, footer_index)

    def offsets_of(self, names: Collection[str], groups: range, ranges: Ranges) -> ChunkOffsets:
        """From the open file, unless they have been noted."""
        if noted := self.offsets and self.offsets.only(names, groups):
            return noted
        if (chunks := _LAST_CHUNKS.recall(self.source)) is None:
            table = chunk_table(ranges, ranges.read([self.footer]), len(self.group_rows), self.leaves.total)
            chunks = _LAST_CHUNKS.keep(
                self.source, Located.of(as_arrays(table[1:]), self.group_rows, self.source.size)
            )
        return ChunkOffsets.of(chunks, self.leaves, names, groups)

    @cached_property
    def group_starts(self) -> list[int]:
        return list(accumulate(self.group_rows, initial=0))

    def groups_in(self, span: range) -> list[int]:
        """The row groups that have some of the file's rows in `span`."""
        groups = range(bisect_right(self.group_starts, span.start) - 1, bisect_left(self.group_starts, span.stop))
        return [group for group in groups if span and self.group_rows[group]]


def open_file(handle: Any, local: bool, **options: Any) -> pq.ParquetFile:
    """Its memory does not grow with its row groups. Spark's INT96 times are microseconds."""
    return pq.ParquetFile(
        handle,
        pre_buffer=False,
        buffer_size=READ_BUFFER_BYTES if local else PAGE_BYTES,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
        **options,
    )


@contextmanager
def opened(ranges: Ranges, **options: Any) -> Iterator[pq.ParquetFile]:
    with read_errors(ranges):
        yield open_file(ranges.handle(), ranges.source.location.local, **options)


@contextmanager
def read_errors(ranges: Ranges) -> Iterator[None]:
    """Report what pyarrow refuses with the path."""
    try:
        yield
    except (ColtileError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"cannot read {ranges.source.location} as Parquet: {error}") from error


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
