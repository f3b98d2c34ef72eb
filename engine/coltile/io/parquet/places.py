"""Where some column chunks lie in a file: all that the page reader needs of a footer.

A footer can only be parsed whole. Were each block of a wide table to do that, time would grow with the square of
the columns, so the places of a wide file are noted when it is surveyed, and each task gets those of its own.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from coltile.io.parquet.opening import OpenFile, chunk_range
from coltile.io.parquet.paths import CODECS

IRREGULAR = -1
"""In place of the codec of a chunk that only pyarrow can read or judge."""
_CHUNK = np.dtype([("start", "i8"), ("stop", "i8"), ("size", "i8"), ("codec", "i1")])


@dataclass(frozen=True, eq=False)
class Places:
    numbers: Mapping[str, int]
    """Of the columns, in the file's order. The other fields are indexed by them."""
    groups: range
    optional: NDArray[np.bool_]
    chunks: NDArray[Any]
    """By row group and column: the start, the stop, the size once decompressed, and a place in `CODECS`."""

    @classmethod
    def of(cls, file: OpenFile, numbers: Mapping[str, int], groups: range, file_bytes: int) -> "Places":
        leaves, schema = [file.leaves[name] for name in numbers], file.schema
        optional = np.array([schema.column(leaf).max_definition_level > 0 for leaf in leaves], np.bool_)
        chunks = np.empty((len(groups), len(leaves)), _CHUNK)
        for row, group in zip(chunks, map(file.metadata.row_group, groups), strict=True):
            rows = group.num_rows
            row[:] = [_record(group.column(leaf), rows, file_bytes) for leaf in leaves]
        return cls(numbers, groups, optional, chunks)

    def only(self, names: Iterable[str], groups: range) -> "Places | None":
        """Those of the names that it has, in some row groups. None if it lacks one of the groups."""
        if not self.groups.start <= groups.start <= groups.stop <= self.groups.stop:
            return None
        kept = sorted(filter(self.numbers.__contains__, names), key=self.numbers.__getitem__)
        columns, first = [self.numbers[name] for name in kept], groups.start - self.groups.start
        return Places(numbered(kept), groups, self.optional[columns], self.chunks[first:][: len(groups), columns])

    def of_group(self, group: int) -> list[tuple[int, int, int, int]]:
        return list(self.chunks[group - self.groups.start].tolist())

    def ranges(self, groups: Sequence[int]) -> list[list[range]]:
        return [[range(start, stop) for start, stop, _, _ in self.of_group(group)] for group in groups]


def numbered(names: Collection[str]) -> dict[str, int]:
    return dict(zip(names, range(len(names)), strict=True))


def _record(chunk: pq.ColumnChunkMetaData, rows: int, file_bytes: int) -> tuple[int, int, int, int]:
    place, size, codec = chunk_range(chunk), chunk.total_uncompressed_size, chunk.compression
    if (
        codec not in CODECS
        or chunk.num_values != rows
        or size <= 0
        or not 0 < place.start < place.stop <= file_bytes
    ):
        return 0, 0, 0, IRREGULAR
    return place.start, place.stop, size, CODECS.index(codec)
