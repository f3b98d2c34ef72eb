"""The six matrix orders, each defined by where it puts element (r, c)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.errors import ArgumentError
from tileplan import align_up, ceil_div

GROUP_COLUMNS = 32

# For each tiled order: the rows in a tile, and the offset inside it of row r and column k of the group.
_TILES: dict[str, tuple[int, Callable[[Any, Any], Any]]] = {
    "col32": (1, lambda r, k: 32 * r + k),
    "col4_4r2_8c_cann": (8, lambda r, k: 64 * (r // 2) + 8 * (k // 4) + 4 * (r % 2) + k % 4),
    "col4_4r2_8c_cublas": (8, lambda r, k: 128 * (r % 2) + 16 * (k // 4) + 4 * (r // 2) + k % 4),
    "col32_2r_4r4": (32, lambda r, k: 256 * (r % 8 // 2) + 64 * (r // 8) + 32 * (r % 2) + k),
}
ORDERS = ("row", "col", *_TILES)


def check_order(order: str) -> None:
    """Refuse a name that is not one of the six orders."""
    if order == "col4_4r2_8c":
        raise ArgumentError(
            "'col4_4r2_8c' names two different orders: use 'col4_4r2_8c_cann' for Huawei's CANN "
            "or 'col4_4r2_8c_cublas' for NVIDIA's cuBLASLt"
        )
    if order not in ORDERS:
        raise ArgumentError(f"unknown order {order!r}: use one of {', '.join(ORDERS)}")


@cache
def tile_offsets(order: str) -> NDArray[np.int32]:
    """The table that defines a tiled order: entry [r, k] is that cell's offset inside its tile."""
    height, offset = _TILES[order]
    table: NDArray[np.int32] = offset(*np.indices((height, GROUP_COLUMNS), dtype=np.int32))
    return table


@dataclass(frozen=True)
class Layout:
    """An order applied to a shape. All sizes are in elements.

    In a tiled order with tiles of h rows, element (r, c) is at
    ``(c // 32) * ld + (r // h) * 32 * h + tile_offsets(order)[r % h, c % 32]``.
    """

    order: str
    rows: int
    columns: int

    def __post_init__(self) -> None:
        check_order(self.order)

    @property
    def tiled(self) -> bool:
        return self.order in _TILES

    @property
    def ld(self) -> int:
        """The distance between two rows ("row"), two columns ("col") or two groups of 32 columns."""
        if self.tiled:
            return GROUP_COLUMNS * align_up(self.rows, _TILES[self.order][0])
        return self.columns if self.order == "row" else self.rows

    @property
    def size(self) -> int:
        """The length of the buffer, padding included."""
        if self.tiled:
            return ceil_div(self.columns, GROUP_COLUMNS) * self.ld
        return self.rows * self.columns
