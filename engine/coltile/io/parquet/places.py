"""Where some column chunks lie in a file: all that a task needs of a footer.

A footer can only be walked whole. Were each block of a wide table to do that, time would grow with the square of
the columns, so the places of a wide file are noted when it is surveyed, and each task gets those of its own.
"""

import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.io.filesystem.ranges import Ranges
from coltile.io.parquet.metadata import Chunk, as_arrays, chunk_table, has_few_labels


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
class Places:
    numbers: Mapping[str, int]
    """Of the columns, in the file's order. The other fields are indexed by them."""
    groups: range
    optional: NDArray[np.bool_]
    chunks: NDArray[np.int64]
    """By row group and column: the `PLACE_FIELDS`."""
    few_labels: NDArray[np.bool_]
    """Likewise: whether pyarrow may read its strings as a dictionary."""

    @classmethod
    def of(cls, chunks: "Located", leaves: Leaves, names: Iterable[str], groups: range) -> "Places":
        """Of those of the names that are flat."""
        numbers, optional, chosen = _chosen(leaves, tuple(names))
        rows = slice(groups.start, groups.stop)
        places, few_labels = chunks.chunks[rows].take(chosen, axis=1), chunks.few_labels[rows].take(chosen, axis=1)
        return cls(numbers, groups, optional, places, few_labels)

    def only(self, names: Iterable[str], groups: range) -> "Places | None":
        """Those of the names that it has, in some row groups. None if it lacks one of the groups."""
        if not self.groups.start <= groups.start <= groups.stop <= self.groups.stop:
            return None
        kept = sorted(filter(self.numbers.__contains__, names), key=self.numbers.__getitem__)
        columns, first = [self.numbers[name] for name in kept], groups.start - self.groups.start
        rows = slice(first, first + len(groups))
        chunks, few_labels = self.chunks[rows].take(columns, axis=1), self.few_labels[rows].take(columns, axis=1)
        return Places(numbered(kept), groups, self.optional[columns], chunks, few_labels)

    def in_group(self, group: int, columns: slice = slice(None)) -> list[range]:
        """The bytes of some chunks of a row group."""
        return list(starmap(range, self.chunks[group - self.groups.start, columns, :2].tolist()))


@lru_cache(maxsize=16)
def _chosen(leaves: Leaves, names: tuple[str, ...]) -> tuple[dict[str, int], NDArray[np.bool_], NDArray[np.int64]]:
    """The `numbers` and `optional` of some columns' `Places`, and the numbers of their leaves."""
    kept = sorted(filter(leaves.flat.__contains__, names), key=leaves.flat.__getitem__)
    chosen = np.array([leaves.flat[name] for name in kept], np.int64).reshape(-1, len(Leaf._fields))
    return numbered(kept), chosen[:, 1].astype(np.bool_), chosen[:, 0].copy()


def numbered(names: Collection[str]) -> dict[str, int]:
    return dict(zip(names, range(len(names)), strict=True))


class Located(NamedTuple):
    """All chunks of a file by row group and leaf, as `Places` has some."""

    chunks: NDArray[np.int64]
    few_labels: NDArray[np.bool_]

    @classmethod
    def of(cls, chunk: Chunk, group_rows: Sequence[int], file_bytes: int) -> "Located":
        """A chunk that does not fit its row group or the file gets no bytes and no codec: pyarrow judges it."""
        # Some writers give 0 for a dictionary that is not there.
        start = np.where(chunk.dictionary_at > 0, np.minimum(chunk.dictionary_at, chunk.data_at), chunk.data_at)
        is_inside = (start > 0) & (chunk.stored_bytes > 0) & (chunk.stored_bytes <= file_bytes - start)
        is_whole = (chunk.values == np.array(group_rows, np.int64)[:, None]) & (chunk.size_bytes > 0)
        places = np.stack([start, start + chunk.stored_bytes, chunk.size_bytes, chunk.codec], axis=-1)
        places[~(is_inside & is_whole)] = 0, 0, 0, -1
        return cls(places, has_few_labels(chunk))


class _Kept(threading.local):
    """The chunks of the last file that this thread has read, which it may come back to for each row group."""

    key: object = None
    chunks: Located


_KEPT = _Kept()


def all_chunks(ranges: Ranges, footer: range, group_rows: Sequence[int], num_leaves: int) -> Located:
    source = ranges.source
    if (key := (source.listing, source.location)) != _KEPT.key:
        table = chunk_table(ranges, ranges.read([footer]), len(group_rows), num_leaves)
        _KEPT.key, _KEPT.chunks = key, Located.of(as_arrays(table[1:]), group_rows, source.size)
    return _KEPT.chunks
