"""Columns as one matrix in a flat buffer, in one of the six orders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coltile.columns.arrow import decoded
from coltile.columns.column import Column, arrival_backend, move
from coltile.columns.exports import ArrayExports
from coltile.columns.layout import cuda
from coltile.devices import Array, Backend, backend_for
from coltile.devices.cuda import CudaBackend
from coltile.devices.forms import Kernels
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.types.dtypes import STRINGS, kind_of, storage_dtype, value_type
from coltile.types.layouts import GROUP_COLUMNS, Layout, tile_offsets
from coltile.types.schema import Schema

_KERNELS = Kernels("coltile.columns.layout.kernels", compile_seconds=2)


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
        cuda.pack(backend, columns, layout, out)
    elif layout.size:
        _pack_on_cpu(columns, layout, out)


def relayout(backend: Backend, data: Array, source: Layout, target: Layout, out: Array) -> None:
    """Write a matrix to `out` in another order, padding as zero."""
    if target.size and isinstance(backend, CudaBackend):
        cuda.relayout(backend, data, source, target, out)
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
