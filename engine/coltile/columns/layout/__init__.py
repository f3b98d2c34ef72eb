"""Columns as one matrix in a flat buffer, in one of the six orders.

A GPU moves tile columns, 32 wide, made of quads: four neighbours in a row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.arrow import decoded
from coltile.columns.column import ArrayExports, Column, arrival_backend, move
from coltile.devices import Array, Backend, backend_for
from coltile.devices.cuda import UNSIGNED_NAMES, CudaBackend, Kernel
from coltile.devices.forms import Kernels
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.types.dtypes import STRINGS, kind_of, storage_dtype, value_type
from coltile.types.layouts import GROUP_COLUMNS, Layout, tile_offsets
from coltile.types.schema import Schema
from tileplan import ceil_div

_KERNELS = Kernels("coltile.columns.layout.kernels", compile_seconds=2)

_BAND_ROWS = 32
"""Every tile's height divides this, so a band of 32 x 32 cells is contiguous in each tiled order."""
_KINDS = {"POINTERS": 0, "COLUMNS": 1, "ROWS": 2, "TILES": 3}
"""How a matrix is addressed."""


@dataclass(frozen=True, eq=False, repr=False)
class Matrix(ArrayExports):
    """Array consumers see two dimensions in the orders "row" and "col", and the flat buffer in the others."""

    backend: Backend
    layout: Layout
    data: Array
    """A flat NumPy or CuPy array whose padding is zero."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.rows, self.layout.columns

    @property
    def order(self) -> str:
        return self.layout.order

    @property
    def ld(self) -> int:
        """The leading dimension, in elements."""
        return self.layout.ld

    @property
    def device(self) -> str:
        return self.backend.device

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes)

    def to_layout(self, order: str) -> "Matrix":
        """The same elements in a new buffer of another order."""
        target = Layout(order, *self.shape)
        with self.backend.activate():
            out = self.backend.xp.empty(target.size, self.data.dtype)
            relayout(self.backend, self.data, self.layout, target, out)
        return Matrix(self.backend, target, out)

    def _exported(self) -> Array:
        if self.layout.tiled:
            return self.data
        return self.data.reshape(self.shape) if self.order == "row" else self.data.reshape(self.shape[::-1]).T

    def __repr__(self) -> str:
        rows, columns = self.shape
        return f"<Matrix of {rows:,} x {columns:,} {self.data.dtype}, {self.order}, on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        with self.backend.task():
            return _restore, (self.device, self.layout, move(self.data, self.backend, backend_for("cpu")))


def _restore(device: str, layout: Layout, data: Array) -> Matrix:
    backend = arrival_backend(device)
    with backend.task(), backend.keeping():
        return Matrix(backend, layout, move(data, backend_for("cpu"), backend))


def _holds(target: np.dtype[Any], source: np.dtype[Any]) -> bool:
    # NumPy calls int64 to float64 safe, though it rounds.
    rounds = source.kind in "iu" and target.kind == "f" and source.itemsize >= target.itemsize
    return bool(np.can_cast(source, target)) and not rounds


def matrix_dtype(schema: Schema, dtype: Any) -> np.dtype[Any]:
    """The dtype of a matrix of these columns: the one asked for, or else the narrowest that loses nothing."""
    if not schema.types:
        raise ArgumentError("a matrix needs at least one column")
    for name in schema.types:
        if kind_of(type := schema.type_of(name)) in (*STRINGS, "null"):
            raise ColumnTypeError(f"column {name!r} has type {type}: bin it, or leave it out with select()")
    dtypes = {name: storage_dtype(value_type(type)) for name, type in schema.types.items()}
    try:
        target: np.dtype[Any] = np.result_type(*set(dtypes.values())) if dtype is None else np.dtype(dtype)
    except TypeError as error:
        raise ColumnTypeError(f"{dtype!r} is not a NumPy dtype") from error
    if target.kind not in "biuf" or target.itemsize > 8 or not target.isnative:
        raise ColumnTypeError(f"a matrix holds booleans, integers or floats of up to 8 bytes, not {target}")
    for name, source in dtypes.items():
        shifted = target == np.int8 and source == np.uint8 and name in schema.bins
        if not shifted and not _holds(target, source):
            raise ColumnTypeError(
                f"{target} cannot hold every value of column {name!r} ({source}): "
                "ask for a wider dtype, cast() the column, or leave the column out with select()"
            )
    return target


def to_matrix(backend: Backend, columns: Mapping[str, Column], layout: Layout, dtype: np.dtype[Any]) -> Matrix:
    """Pack columns that `matrix_dtype` has accepted. Nulls become NaN in a float matrix."""
    arrays = []
    for name, column in columns.items():
        values = (column := decoded(column)).values
        if dtype == np.int8 and values.dtype == np.uint8:
            values = (values ^ np.uint8(128)).view(np.int8)
        values = values.astype(dtype, copy=False)
        if column.null_count:
            if dtype.kind != "f":
                raise ColumnTypeError(
                    f"column {name!r} has nulls, which a {dtype} matrix cannot hold: bin it or use fill_null()"
                )
            values = backend.xp.where(column.valid, values, dtype.type(np.nan))
        arrays.append(values)
    out = backend.xp.empty(layout.size, dtype)
    pack(backend, arrays, layout, out)
    return Matrix(backend, layout, out)


def pack(backend: Backend, columns: Sequence[Array], layout: Layout, out: Array) -> None:
    """Write columns of one item size (1, 2, 4 or 8 bytes) to `out` in a layout, padding as zero."""
    if layout.size and isinstance(backend, CudaBackend):
        _pack_on_gpu(backend, columns, layout, out)
    elif layout.size:
        _pack_on_cpu(columns, layout, out)


def relayout(backend: Backend, data: Array, source: Layout, target: Layout, out: Array) -> None:
    """Write a matrix to `out` in another order, padding as zero."""
    if target.size and isinstance(backend, CudaBackend):
        _relayout_on_gpu(backend, data, source, target, out)
    elif target.size:
        _relayout_on_cpu(data, source, target, out)


@_KERNELS.plain_form
def _pack_on_cpu(columns: Sequence[Array], layout: Layout, out: Array) -> None:
    out[:] = 0
    for number, column in enumerate(columns):
        _write_column(column.view(out.dtype), number, layout, out)


@_KERNELS.plain_form
def _relayout_on_cpu(data: Array, source: Layout, target: Layout, out: Array) -> None:
    out[:] = 0
    for number in range(source.columns):
        tiles, places = _tiles_of(data, source, number)
        _write_column(tiles[:, places].ravel()[: source.rows], number, target, out)


def _write_column(column: Array, number: int, layout: Layout, out: Array) -> None:
    tiles, places = _tiles_of(out, layout, number)
    for row, place in enumerate(places):
        cells = column[row :: len(places)]
        tiles[: len(cells), place] = cells


def _tiles_of(data: Array, layout: Layout, column: int) -> tuple[Array, Sequence[int]]:
    """A view of the tiles that hold a column, and where its rows are in each. Untiled, a row is a tile."""
    if layout.order == "row":
        return data.reshape(layout.rows, layout.columns), [column]
    if layout.order == "col":
        return data.reshape(layout.columns, layout.rows).T, [column]
    offsets, (group, inside) = tile_offsets(layout.order), divmod(column, GROUP_COLUMNS)
    return data[group * layout.ld :][: layout.ld].reshape(-1, offsets.size), offsets[:, inside].tolist()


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


def _pack_on_gpu(gpu: CudaBackend, columns: Sequence[Array], layout: Layout, out: Array) -> None:
    pointers = gpu.table([gpu.address(column) for column in columns])
    _lay_out(gpu, (pointers, _KINDS["POINTERS"], 0, 0), layout, out)


def _relayout_on_gpu(gpu: CudaBackend, data: Array, source: Layout, target: Layout, out: Array) -> None:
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
