"""Describe a file's chunks to the other loops, and find the runs of them that are read together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.buffers import WORD_BYTES, record, view, word_table
from coltile.devices.jit import Loop, address
from coltile.io.parquet.pages.table import CHUNK, CONSTANT_FIELDS, PLACE_FIELDS

RUN = record(
    "first",  # Its first column,
    "stop",  # and the one after its last.
    "codec",
    "position",  # In the file: where its first chunk begins,
    "end",  # and where its last one ends.
    "has_gaps",  # Whether any of its chunks does not begin where the one before it ends.
    "size_bytes",  # Once decompressed.
)
_PLACE, _CONSTANTS = record(*PLACE_FIELDS), record(*CONSTANT_FIELDS)


def cut_runs(
    places: NDArray[np.int64],
    constants: Sequence[int],
    group_rows: Sequence[int],
    chunks_at: int,
    most_chunk_bytes: int,
    most_run_bytes: int,
) -> list[list[int]]:
    """Fill in zeroed `CHUNK`s by row group and column. Returns the fields of each `RUN`, in the chunks' order.

    `places` has their `PLACE_FIELDS`, and `constants` the `CONSTANT_FIELDS` of one column after another. A run has
    neighbouring columns of one row group and one codec. A chunk above `most_chunk_bytes` is alone in its run.
    """
    groups, columns, _ = places.shape
    runs = np.empty((groups * columns, RUN.itemsize // WORD_BYTES), np.int64)
    given, rows_at = word_table([*group_rows, *constants])
    constants_at, limits = rows_at + groups * given.itemsize, (most_chunk_bytes, most_run_bytes)
    count = _cutting()(address(places), constants_at, rows_at, groups, columns, *limits, chunks_at, address(runs))
    found: list[list[int]] = runs[:count].tolist()
    return found


@jit.subroutine
def _describe(chunk: Any, place: Any, constants: Any, rows: int) -> None:
    chunk.position, chunk.end, chunk.size_bytes, chunk.codec = (
        place.position,
        place.end,
        place.size_bytes,
        place.codec,
    )
    chunk.rows, chunk.column, chunk.optional = rows, constants.column, constants.optional
    chunk.stored_bytes, chunk.entry_bytes = constants.stored_bytes, constants.entry_bytes
    chunk.note_bytes = constants.note_bytes


@jit.kernel
def _cutting() -> Loop:
    def cut(
        places_at: int,
        constants_at: int,
        rows_at: int,
        groups: int,
        columns: int,
        most_chunk_bytes: int,
        most_run_bytes: int,
        chunks_at: int,
        runs_at: int,
    ) -> int:
        places, constants = view(places_at, groups * columns, _PLACE), view(constants_at, columns, _CONSTANTS)
        chunks, runs = view(chunks_at, groups * columns, CHUNK), view(runs_at, groups * columns, RUN)
        group_rows, count, room_bytes = view(rows_at, groups, np.int64), 0, 0
        for number in range(groups * columns):
            chunk, column = chunks[number], number % columns
            _describe(chunk, places[number], constants[column], group_rows[number // columns])
            stored_bytes = chunk.end - chunk.position
            held_bytes = stored_bytes if stored_bytes > chunk.size_bytes else chunk.size_bytes
            if chunk.size_bytes > most_chunk_bytes:
                held_bytes = most_run_bytes + 1
            if column == 0 or held_bytes > room_bytes or chunk.codec != runs[count - 1].codec:
                run, count, room_bytes = runs[count], count + 1, most_run_bytes
                run.first, run.codec, run.position, run.end = column, chunk.codec, chunk.position, chunk.position
                run.has_gaps = run.size_bytes = 0
            run = runs[count - 1]
            run.has_gaps |= chunk.position != run.end
            run.stop, run.end, run.size_bytes = column + 1, chunk.end, run.size_bytes + chunk.size_bytes
            room_bytes -= held_bytes
        return count

    return cut
