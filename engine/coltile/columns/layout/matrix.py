"""A matrix in one flat buffer, in one of the six orders."""

from dataclasses import dataclass
from typing import Any

from coltile.columns.column import arrival_backend, move
from coltile.columns.exports import ArrayExports
from coltile.devices import Array, Backend, backend_for
from coltile.types.layouts import Layout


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
            self.backend.relayout(self.data, self.layout, target, out)
        return Matrix(self.backend, target, out)

    def _exported(self) -> Array:
        if self.layout.tiled:
            return self.data
        return self.data.reshape(self.shape) if self.order == "row" else self.data.reshape(self.shape[::-1]).T

    def __repr__(self) -> str:
        rows, columns = self.shape
        return f"<Matrix of {rows:,} x {columns:,} {self.data.dtype}, {self.order}, on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.device, self.layout, move(self.data, self.backend, backend_for("cpu")))


def _restore(device: str, layout: Layout, data: Array) -> Matrix:
    backend = arrival_backend(device)
    return Matrix(backend, layout, move(data, backend_for("cpu"), backend))
