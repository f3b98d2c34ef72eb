"""The paged column chunks of a file as the kernels take them, and which of them are read together."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.io.parquet.opening import PAGE_BYTES
from coltile.io.parquet.paths import BAND_BYTES, WHOLE_CHUNK_BYTES, IrregularError
from coltile.io.parquet.places import IRREGULAR, Places
from coltile.io.parquet.room import Room
from coltile.io.ranges import Ranges, joined_runs
from coltile.kernels.cpu.jit import address
from coltile.kernels.cpu.plain.page_table import CHUNK, LEAST_ENTRY_BYTES
from coltile.ops.entries import PagedColumn

_PLAUSIBLE_PAGE_BYTES = 1 << 26
"""Not all writers get the size of a chunk right, so only a page above this size is held to it."""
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

        self._records = records = np.zeros(places.chunks.shape, CHUNK)
        self._records_at = address(records)
        records["position"], records["end"] = places.chunks["start"], places.chunks["stop"]
        records["most_page_bytes"] = np.maximum(places.chunks["size"], _PLAUSIBLE_PAGE_BYTES)
        records["rows"] = np.array(rows, np.int64)[:, None]
        records["codec"], records["optional"] = places.chunks["codec"], places.optional
        constants = np.array(list(map(_constants, self._columns)), np.int64).reshape(-1, 4)
        records["column"], records["entry_bytes"], records["stored_bytes"], records["note_bytes"] = constants.T

    def take_room(self) -> Room:
        try:
            return self.spare_room.pop()
        except IndexError:
            return Room()

    def runs(self, group: int) -> Iterator[Run]:
        """Small chunks share a run, and so Python's cost of each step. Raises `IrregularError`."""
        chunks = self._places.of_group(group)
        first, run_bytes = 0, 0
        for number, (start, stop, size, codec) in enumerate(chunks):
            if codec == IRREGULAR:
                raise IrregularError
            held_bytes = BAND_BYTES if size > WHOLE_CHUNK_BYTES else max(size, stop - start)
            if run_bytes and (run_bytes + held_bytes > BAND_BYTES or codec != chunks[first][3]):
                yield self._run(group, first, chunks[first:number])
                first, run_bytes = number, 0
            run_bytes += held_bytes
        if chunks:
            yield self._run(group, first, chunks[first:])

    def _run(self, group: int, first: int, chunks: Sequence[tuple[int, int, int, int]]) -> Run:
        starts, stops, sizes, codecs = zip(*chunks, strict=True)
        places = joined_runs(map(range, starts, stops))
        whole_bytes, read_bytes = sum(sizes), WHOLE_CHUNK_BYTES
        if sizes[0] > WHOLE_CHUNK_BYTES:
            whole_bytes, read_bytes = 0, PAGE_BYTES * len(places[0]) // sizes[0]
        place = (group - self._places.groups.start) * len(self._columns) + first
        records = self._records_at + place * CHUNK.itemsize, len(chunks)
        return Run(self._columns[first : first + len(chunks)], records, codecs[0], places, whole_bytes, read_bytes)

    def rests(self, run: Run) -> list[range]:
        """What has not been loaded of each chunk."""
        return [range(*place) for place in self._of(run)[["position", "end"]].tolist()]

    def nullable(self, run: Run) -> list[int]:
        """For each chunk, whether a page so far has had a null."""
        return list(self._of(run)["has_nulls"].tolist())

    def _of(self, run: Run) -> NDArray[Any]:
        records_at, count = run.records
        return self._records.reshape(-1)[(records_at - self._records_at) // CHUNK.itemsize :][:count]


def _constants(column: PagedColumn) -> tuple[int, int, int, int]:
    entry_bytes = column.dtype.itemsize if column.label_type is None else 0
    return column.number, entry_bytes, entry_bytes and max(entry_bytes, LEAST_ENTRY_BYTES), column.note_bytes
