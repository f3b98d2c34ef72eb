"""Where some column chunks lie in a file: all that the page reader needs of a footer.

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

from coltile.io.parquet.paths import IrregularError
from coltile.io.ranges import Ranges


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

    @classmethod
    def of(cls, chunks: NDArray[np.int64], leaves: Leaves, names: Iterable[str], groups: range) -> "Places":
        """Of those of the names that are flat, from `all_chunks`."""
        numbers, optional, chosen = _chosen(leaves, tuple(names))
        return cls(numbers, groups, optional, chunks[groups.start : groups.stop].take(chosen, axis=1))

    def only(self, names: Iterable[str], groups: range) -> "Places | None":
        """Those of the names that it has, in some row groups. None if it lacks one of the groups."""
        if not self.groups.start <= groups.start <= groups.stop <= self.groups.stop:
            return None
        kept = sorted(filter(self.numbers.__contains__, names), key=self.numbers.__getitem__)
        columns, first = [self.numbers[name] for name in kept], groups.start - self.groups.start
        chunks = self.chunks[first:][: len(groups)].take(columns, axis=1)
        return Places(numbered(kept), groups, self.optional[columns], chunks)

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


class _Kept(threading.local):
    """The chunks of the last file that this thread has read, which it may come back to for each row group."""

    key: object = None
    chunks: NDArray[np.int64]


_KEPT = _Kept()


def all_chunks(ranges: Ranges, footer: range, group_rows: Sequence[int], num_leaves: int) -> NDArray[np.int64]:
    """By row group and leaf, from a footer that pyarrow has accepted. Raises `IrregularError`."""
    # They import Numba.
    from coltile.kernels.cpu.plain.footer import find_chunks
    from coltile.kernels.cpu.plain.page_table import PLACE_FIELDS

    source = ranges.source
    if (key := (source.listing, source.location)) != _KEPT.key:
        chunks = np.empty((len(group_rows), num_leaves, len(PLACE_FIELDS)), np.int64)
        if not find_chunks(ranges.read([footer]), np.array(group_rows, np.int64), source.size, chunks):
            raise IrregularError
        _KEPT.key, _KEPT.chunks = key, chunks
    return _KEPT.chunks
