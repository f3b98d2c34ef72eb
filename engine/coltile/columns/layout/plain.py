"""Move a matrix between orders, a column at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.jit import Input, Output, unsigned
from coltile.types.layouts import GROUP_COLUMNS, Layout, tile_offsets


def pack(columns: Sequence[NDArray[Any]], layout: Layout, out: NDArray[Any]) -> None:
    out[:] = 0
    alone = _places(Layout("col", layout.rows, 1), 0)
    for number, column in enumerate(columns):
        _move(layout.rows, unsigned(column), *alone, unsigned(out), *_places(layout, number))


def relayout(data: NDArray[Any], source: Layout, target: Layout, out: NDArray[Any]) -> None:
    out[:] = 0
    for number in range(source.columns):
        _move(source.rows, unsigned(data), *_places(source, number), unsigned(out), *_places(target, number))


def _places(layout: Layout, column: int) -> tuple[NDArray[np.int64], int]:
    """Where a column's rows are in its first tile, and how far it is to the next. Untiled, a row is a tile."""
    if layout.order == "row":
        return np.array([column], np.int64), layout.columns
    if layout.order == "col":
        return np.array([column * layout.rows], np.int64), 1
    tile = tile_offsets(layout.order).astype(np.int64)
    group, inside = divmod(column, GROUP_COLUMNS)
    return group * layout.ld + tile[:, inside], tile.size


@jit.loop
def _move(
    rows: int, data: Input, data_places: Input, data_step: int, out: Output, out_places: Input, out_step: int
) -> None:
    for row in range(rows):
        out[_place(row, out_places, out_step)] = data[_place(row, data_places, data_step)]


@jit.subroutine
def _place(row: int, places: Input, step: int) -> Any:
    return row // len(places) * step + places[row % len(places)]
