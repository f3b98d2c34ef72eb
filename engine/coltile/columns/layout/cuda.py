"""Launch the layout kernel. It moves tile columns, 32 wide, made of quads: four neighbours in a row."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array
from coltile.devices.cuda import UNSIGNED_NAMES, CudaBackend, Kernel
from coltile.types.layouts import GROUP_COLUMNS, Layout, tile_offsets
from tileplan import ceil_div

_BAND_ROWS = 32
"""Every tile's height divides this, so a band of 32 x 32 cells is contiguous in each tiled order."""
_KINDS = {"POINTERS": 0, "COLUMNS": 1, "ROWS": 2, "TILES": 3}
"""How a matrix is addressed."""


def _height(item_bytes: int) -> int:
    """The rows of a tile column, which give each lane of a warp 16 bytes of a column."""
    return 32 * 16 // item_bytes


def _pitch(item_bytes: int) -> int:
    """The quads of shared memory for four columns, with the gaps that spread them over the banks."""
    return _height(item_bytes) + 32 + max(1, 4 // item_bytes)


LAY_OUT = {
    size: Kernel.of(
        "columns/layout/layout.cu", "lay_out", ITEM=item, HEIGHT=_height(size), PITCH=_pitch(size), **_KINDS
    )
    for size, item in UNSIGNED_NAMES.items()
}


def pack(gpu: CudaBackend, columns: Sequence[Array], layout: Layout, out: Array) -> None:
    pointers = gpu.table([gpu.address(column) for column in columns])
    _lay_out(gpu, (pointers, _KINDS["POINTERS"], 0, 0), layout, out)


def relayout(gpu: CudaBackend, data: Array, source: Layout, target: Layout, out: Array) -> None:
    _lay_out(gpu, _matrix_args(gpu, data, source), target, out)


def _lay_out(gpu: CudaBackend, source_args: Sequence[Array | int], target: Layout, out: Array) -> None:
    size = out.itemsize
    work = ceil_div(target.rows, _height(size)) * ceil_div(target.columns, GROUP_COLUMNS)
    args = (*source_args, *_matrix_args(gpu, out, target), target.rows, target.columns)
    gpu.launch(LAY_OUT[size], work, GROUP_COLUMNS * _pitch(size) * size, *args)


def _matrix_args(gpu: CudaBackend, data: Array, layout: Layout) -> tuple[Array, int, int, Array | int]:
    if layout.tiled:
        return data, _KINDS["TILES"], layout.ld, gpu.upload(_band_quads(layout.order))
    return data, _KINDS["ROWS" if layout.order == "row" else "COLUMNS"], layout.ld, 0


@cache
def _band_quads(order: str) -> NDArray[np.uint8]:
    """For each quad of a band, in the order's own sequence: ``8 * row + column // 4``."""
    offsets = tile_offsets(order)
    band = np.concatenate([offsets + tile * offsets.size for tile in range(_BAND_ROWS // len(offsets))])
    cells = np.argsort(band, axis=None).reshape(-1, 4)
    quads = cells[:, 0] // 4
    if band.shape[0] != _BAND_ROWS or (cells != 4 * quads[:, None] + np.arange(4)).any():
        raise NotImplementedError(f"the tiles of {order!r} are not made of quads")
    return quads.astype(np.uint8)
