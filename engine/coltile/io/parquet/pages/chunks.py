"""The paged column chunks of a file as the kernels take them, and which of them are read together."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices.buffers import WORD_BYTES
from coltile.devices.jit import address
from coltile.io.filesystem.ranges import Ranges, joined_runs
from coltile.io.parquet.opening import PAGE_BYTES
from coltile.io.parquet.pages.entries import PagedColumn
from coltile.io.parquet.pages.room import Room
from coltile.io.parquet.pages.runs import cut_runs
from coltile.io.parquet.pages.table import CHUNK, LEAST_ENTRY_BYTES
from coltile.io.parquet.paths import BAND_BYTES, CODECS, WHOLE_CHUNK_BYTES, IrregularError
from coltile.io.parquet.places import Places

_KNOWN_CODECS = frozenset(CODECS.values())
_CHUNK_BYTES = CHUNK.itemsize
_USUAL_PAGE_ROWS = 1 << 13
_SPARE_PAGES = 4


class Run(NamedTuple):
    """Neighbouring chunks of one row group and one codec."""

    columns: Sequence[PagedColumn]
    records: tuple[int, int]
    """The address and the number of their `CHUNK`s."""
    codec: int
    places: Sequence[range]
    """Their bytes in the file, as the fewest ranges."""
    whole_bytes: int
    """Their size once decompressed, or 0 for a single chunk that is read a window at a time."""
    read_bytes: int
    """How much to read at once, if it is a single chunk."""


class Chunks:
    """For one pass over some row groups of an open file."""

    def __init__(
        self,
        ranges: Ranges,
        places: Places,
        columns: Mapping[str, PagedColumn],
        group_rows: Sequence[int],
        spare_room: deque[Room],
    ) -> None:
        """`group_rows` is for all of the file's row groups."""
        self.ranges, self.spare_room, self._places = ranges, spare_room, places
        self._columns = [columns[name] for name in places.numbers]
        rows = group_rows[places.groups.start : places.groups.stop]
        self.pages_per_chunk = min(max(rows), 1 << 20) // _USUAL_PAGE_ROWS + _SPARE_PAGES
        """A guess, which loaders raise."""

        self._records = np.zeros((len(rows) * len(self._columns), _CHUNK_BYTES // WORD_BYTES), np.int64)
        self._records_at = address(self._records)
        constants = _constants(self._columns, places.optional.tolist())
        self._runs: list[list[list[int]]] = []
        """For each row group, the fields of its `RUN`s."""
        for run in cut_runs(places.chunks, constants, rows, self._records_at, WHOLE_CHUNK_BYTES, BAND_BYTES):
            if run[0] == 0:
                self._runs.append([])
            self._runs[-1].append(run)

    def take_room(self) -> Room:
        try:
            return self.spare_room.pop()
        except IndexError:
            return Room()

    def runs(self, group: int) -> Iterator[Run]:
        """Small chunks share a run, and so Python's cost of each step. Raises `IrregularError`."""
        number = group - self._places.groups.start
        group_at = self._records_at + number * len(self._columns) * _CHUNK_BYTES
        for first, stop, codec, position, end, has_gaps, size in self._runs[number] if self._columns else ():
            if codec not in _KNOWN_CODECS:
                raise IrregularError
            places = (
                joined_runs(self._places.in_group(group, slice(first, stop)))
                if has_gaps
                else [range(position, end)]
            )
            whole_bytes, read_bytes = size, WHOLE_CHUNK_BYTES
            if stop - first == 1 and size > WHOLE_CHUNK_BYTES:
                whole_bytes, read_bytes = 0, PAGE_BYTES * (end - position) // size
            records = group_at + first * _CHUNK_BYTES, stop - first
            yield Run(self._columns[first:stop], records, codec, places, whole_bytes, read_bytes)

    def rests(self, run: Run) -> list[range]:
        """What has not been loaded of each chunk."""
        return [range(*place) for place in self._of(run)[["position", "end"]].tolist()]

    def nullable(self, run: Run) -> list[int]:
        """For each chunk, whether a page so far has had a null."""
        return list(self._of(run)["has_nulls"].tolist())

    def _of(self, run: Run) -> NDArray[Any]:
        records_at, count = run.records
        return self._records.view(CHUNK).ravel()[(records_at - self._records_at) // _CHUNK_BYTES :][:count]


def _constants(columns: Sequence[PagedColumn], optional: Sequence[bool]) -> list[int]:
    """The `CONSTANT_FIELDS` of each."""
    words: list[int] = []
    for column, is_optional in zip(columns, optional, strict=True):
        entry_bytes = column.dtype.itemsize if column.label_type is None else 0
        stored_bytes = entry_bytes and max(entry_bytes, LEAST_ENTRY_BYTES)
        words += column.number, is_optional, stored_bytes, entry_bytes, column.note_bytes
    return words
