"""The paged column chunks of a file as the kernels take them, and which of them are read together."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.io.parquet.opening import PAGE_BYTES
from coltile.io.parquet.paths import BAND_BYTES, CODECS, WHOLE_CHUNK_BYTES, IrregularError
from coltile.io.parquet.places import Places
from coltile.io.parquet.room import Room
from coltile.io.ranges import Ranges, joined_runs
from coltile.kernels.cpu.jit import address
from coltile.kernels.cpu.plain.buffers import WORD_BYTES, words_of
from coltile.kernels.cpu.plain.page_table import CHUNK, LEAST_ENTRY_BYTES
from coltile.ops.entries import PagedColumn

_KNOWN_CODECS = frozenset(CODECS.values())
_PLACE, _ROWS = words_of(CHUNK, "position", "codec"), words_of(CHUNK, "rows", "rows")
_CONSTANTS = words_of(CHUNK, "column", "note_bytes")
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
        self, ranges: Ranges, places: Places, columns: Mapping[str, PagedColumn], group_rows: Sequence[int]
    ) -> None:
        """`group_rows` is for all of the file's row groups."""
        self.ranges, self._places = ranges, places
        self._columns = [columns[name] for name in places.numbers]
        rows = group_rows[places.groups.start : places.groups.stop]
        self.pages_per_chunk = min(max(rows), 1 << 20) // _USUAL_PAGE_ROWS + _SPARE_PAGES
        """A guess, which loaders raise."""
        self.spare_room: deque[Room] = deque(maxlen=1)
        """Threads that load side by side take turns with it, or make their own."""

        self._records = words = np.zeros((len(rows), len(self._columns), CHUNK.itemsize // WORD_BYTES), np.int64)
        self._records_at = address(words)
        if self._columns:
            words[:, :, _PLACE] = places.chunks
            words[:, :, _ROWS] = np.array(rows)[:, None, None]
            words[:, :, _CONSTANTS] = list(map(_constants, self._columns, places.optional.tolist()))

    def take_room(self) -> Room:
        try:
            return self.spare_room.pop()
        except IndexError:
            return Room()

    def runs(self, group: int) -> Iterator[Run]:
        """Small chunks share a run, and so Python's cost of each step. Raises `IrregularError`."""
        starts, stops, sizes, codecs = self._places.of_group(group)
        if not _KNOWN_CODECS.issuperset(codecs):
            raise IrregularError
        group_at = self._records_at + (group - self._places.groups.start) * len(codecs) * CHUNK.itemsize
        for first, stop in pairwise(_cuts(starts, stops, sizes, codecs)):
            if starts[first + 1 : stop] == stops[first : stop - 1]:
                places = [range(starts[first], stops[stop - 1])]
            else:
                places = joined_runs(map(range, starts[first:stop], stops[first:stop]))
            whole_bytes, read_bytes = sum(sizes[first:stop]), WHOLE_CHUNK_BYTES
            if sizes[first] > WHOLE_CHUNK_BYTES:
                whole_bytes, read_bytes = 0, PAGE_BYTES * len(places[0]) // sizes[first]
            records = group_at + first * CHUNK.itemsize, stop - first
            yield Run(self._columns[first:stop], records, codecs[first], places, whole_bytes, read_bytes)

    def rests(self, run: Run) -> list[range]:
        """What has not been loaded of each chunk."""
        return [range(*place) for place in self._of(run)[["position", "end"]].tolist()]

    def nullable(self, run: Run) -> list[int]:
        """For each chunk, whether a page so far has had a null."""
        return list(self._of(run)["has_nulls"].tolist())

    def _of(self, run: Run) -> NDArray[Any]:
        records_at, count = run.records
        return self._records.view(CHUNK).ravel()[(records_at - self._records_at) // CHUNK.itemsize :][:count]


def _cuts(starts: list[int], stops: list[int], sizes: list[int], codecs: list[int]) -> Iterator[int]:
    """The first chunk of each run, and then the number of chunks."""
    room_bytes, run_codec = 0, None
    for number, (start, stop, size, codec) in enumerate(zip(starts, stops, sizes, codecs, strict=True)):
        held_bytes = BAND_BYTES if size > WHOLE_CHUNK_BYTES else max(size, stop - start)
        if held_bytes > room_bytes or codec != run_codec:
            room_bytes, run_codec = BAND_BYTES, codec
            yield number
        room_bytes -= held_bytes
    yield len(sizes)


def _constants(column: PagedColumn, is_optional: bool) -> tuple[int, ...]:
    entry_bytes = column.dtype.itemsize if column.label_type is None else 0
    stored_bytes = entry_bytes and max(entry_bytes, LEAST_ENTRY_BYTES)
    return column.number, is_optional, stored_bytes, entry_bytes, column.note_bytes
