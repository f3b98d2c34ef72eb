"""How the layout kernel sees a matrix: panels of 32 columns, made of quads of four neighbours in a row."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from coltile.types.layouts import GROUP_COLUMNS, tile_offsets

BAND_ROWS = 32
"""Every tile's height divides this, so a band of 32 x 32 cells is contiguous in each tiled order."""


def panel_rows(item_bytes: int) -> int:
    """The height that gives each lane of a warp 16 bytes of a column."""
    return 32 * 16 // item_bytes


def panel_pitch(item_bytes: int) -> int:
    """The quads of shared memory for four columns, with the gaps that spread them over the banks."""
    return panel_rows(item_bytes) + 32 + max(1, 4 // item_bytes)


def panel_bytes(item_bytes: int) -> int:
    """The shared memory of one block."""
    return GROUP_COLUMNS * panel_pitch(item_bytes) * item_bytes


@cache
def band_quads(order: str) -> NDArray[np.uint8]:
    """For each quad of a band, in the order's own sequence: ``8 * row + column // 4``."""
    offsets = tile_offsets(order)
    band = np.concatenate([offsets + tile * offsets.size for tile in range(BAND_ROWS // len(offsets))])
    cells = np.argsort(band, axis=None).reshape(-1, 4)
    quads = cells[:, 0] // 4
    if band.shape[0] != BAND_ROWS or (cells != 4 * quads[:, None] + np.arange(4)).any():
        raise NotImplementedError(f"the tiles of {order!r} are not made of quads")
    return quads.astype(np.uint8)
