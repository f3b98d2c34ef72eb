"""Read rectangles of a NumPy, CuPy or SciPy matrix, of which no whole dense copy is ever made."""

import mmap
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xxhash
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from coltile.devices import Array, Backend, backend_for
from coltile.errors import ArgumentError, ColumnTypeError, DataError

STEP_BYTES = 1 << 21
"""How much of an array is turned into columns at a time, and so how much of a memory map is resident."""
_LEAST_STEP_ROWS = 16
_PROBE_ROWS = 16


def default_names(count: int) -> tuple[str, ...]:
    return tuple(f"column_{place}" for place in range(count))


def is_sparse(data: object) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(data))


def is_on_card(data: object) -> bool:
    return type(data).__module__.partition(".")[0] == "cupy"


def is_matrix(data: object) -> bool:
    return isinstance(data, np.ndarray) or is_on_card(data) or is_sparse(data)


def on_host(values: Any) -> Any:
    """A copy of a CuPy array, or anything else as it is."""
    if not is_on_card(values):
        return values
    with (backend := _finished_card(values)).activate():
        return backend.download(values)


def _finished_card(array: Array) -> Backend:
    """coltile has streams of its own, which would not wait for the work that fills a user's array."""
    with (backend := backend_for(f"cuda:{array.device.id}")).activate():
        backend.synchronize()
    return backend


@dataclass(frozen=True, eq=False)
class Rectangle(ABC):
    """Some rows and columns of a matrix. Pickled, it takes along no others."""

    matrix: Any
    dtype: np.dtype[Any]
    rows: range
    places: NDArray[np.intp]
    """The numbers of the columns."""

    @staticmethod
    def of(matrix: Any) -> "Rectangle":
        _check(matrix)
        kind: type[Rectangle] = Sparse if is_sparse(matrix) else _OnCard if is_on_card(matrix) else _Dense
        rows, columns = matrix.shape
        return kind(kind._readable(matrix), matrix.dtype.newbyteorder("="), range(rows), np.arange(columns))

    @staticmethod
    def _readable(matrix: Any) -> Any:
        return np.asarray(matrix)

    @property
    def backend(self) -> Backend:
        return backend_for("cpu")

    def only(self, columns: Sequence[int]) -> Self:
        return replace(self, places=self.places[np.array(columns, np.intp)])

    def cut(self, span: range) -> Self:
        return replace(self, rows=self.rows[span.start : span.stop])

    @abstractmethod
    def columns(self) -> Array:
        """A new array of columns by rows, on `backend`, which the caller has activated."""


def _check(matrix: Any) -> None:
    if not is_matrix(matrix):
        raise ColumnTypeError(
            f"a matrix must be a NumPy or CuPy array or a SciPy sparse matrix, not {type(matrix).__name__}: "
            "for a table, see from_arrow()"
        )
    if isinstance(matrix, np.ma.MaskedArray):
        raise ColumnTypeError("a matrix cannot have a mask: pass matrix.astype(float).filled(np.nan)")
    if matrix.dtype.kind not in "biuf" or matrix.dtype.itemsize > 8:
        raise ColumnTypeError(
            f"a matrix must hold booleans or real numbers of at most 64 bits, not {matrix.dtype}: "
            "cast it, or give its columns to from_arrow()"
        )
    if matrix.ndim != 2:
        raise ArgumentError(
            f"a matrix must be rows by columns, not of shape {matrix.shape}: "
            "reshape(1, -1) makes one row, and reshape(-1, 1) one column"
        )


class _Dense(Rectangle):
    def columns(self) -> Array:
        columns = np.empty((len(self.places), len(self.rows)), self.dtype)
        if not columns.size:
            return columns
        mapped, rows = _mapped_file(self.matrix), self.matrix[self.rows.start : self.rows.stop]
        if abs(rows.strides[0]) < abs(rows.strides[1]):
            for column, place in zip(columns, self.places, strict=True):
                column[:] = rows[:, place]
                _release(mapped, rows[:, place])
            return columns
        step = max(STEP_BYTES // max(abs(rows.strides[0]), 1), _LEAST_STEP_ROWS)
        for start in range(0, len(rows), step):
            columns[:, start : start + step] = rows[start : start + step, self.places].T
            _release(mapped, rows[start : start + step])
        return columns

    def __reduce__(self) -> tuple[Any, ...]:
        mapped, rows = _mapped_file(self.matrix), self.matrix[self.rows.start : self.rows.stop]
        if mapped is None or not rows.size or mapped.filename is None or not os.path.exists(mapped.filename):
            return Rectangle.of, (self.columns().T,)
        offset = mapped.offset + rows.ctypes.data - mapped.ctypes.data
        view = _FileView(os.fspath(mapped.filename), rows.shape, rows.dtype, offset, rows.strides, _probe(rows))
        return _InFile, (view, self.dtype, range(len(rows)), self.places)


def _mapped_file(array: Any) -> Any:
    """The `np.memmap` that an array is a view of. None also for one whose changes do not reach its file."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return (
        array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c" else None
    )


def _release(mapped: Any, view: NDArray[Any]) -> None:
    """Leave pages that have been read to the file cache. They would count as this process's memory."""
    if mapped is not None and hasattr(mmap, "MADV_DONTNEED"):
        origin = mapped.ctypes.data - mapped.offset % mmap.ALLOCATIONGRANULARITY
        start, stop = (address - origin for address in byte_bounds(view))
        start -= start % mmap.PAGESIZE
        mapped.base.madvise(mmap.MADV_DONTNEED, start, stop - start)


def _probe(rows: NDArray[Any]) -> int:
    """A hash of a few values, by which a worker can tell another file of the same name."""
    row_step, column_step = (max(size // _PROBE_ROWS, 1) for size in rows.shape)
    digest, mapped = xxhash.xxh3_64(), _mapped_file(rows)
    for row in rows[::row_step, ::column_step]:
        digest.update(row.tobytes())
        _release(mapped, row)
    return digest.intdigest()


@dataclass(frozen=True)
class _FileView:
    """Where the rows of a memory map lie in its file."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...]
    probe: int

    def opened(self) -> NDArray[Any]:
        remedy = "put it where all workers see it, or save() the Dataset before starting the cluster"
        try:
            rows: NDArray[Any] = np.ndarray(
                self.shape, self.dtype, np.memmap(self.path, mode="r"), self.offset, self.strides
            )
        except (OSError, TypeError, ValueError) as error:
            raise DataError(f"a worker cannot map the matrix in {self.path} ({error}): {remedy}") from error
        if _probe(rows) != self.probe:
            raise DataError(f"a worker finds other values in {self.path} than the memory map has: {remedy}")
        return rows


class _InFile(Rectangle):
    """A memory map in another process."""

    def columns(self) -> Array:
        return _Dense(self.matrix.opened(), self.dtype, self.rows, self.places).columns()


class _OnCard(Rectangle):
    @staticmethod
    def _readable(matrix: Any) -> Any:
        _finished_card(matrix)
        return matrix

    @property
    def backend(self) -> Backend:
        return backend_for(f"cuda:{self.matrix.device.id}")

    def columns(self) -> Array:
        rows = self.matrix[self.rows.start : self.rows.stop]
        return self.backend.xp.ascontiguousarray(rows.T[self.backend.upload(self.places)])

    def __reduce__(self) -> tuple[Any, ...]:
        with self.backend.task():
            return Rectangle.of, (self.backend.download(self.columns()).T,)


class Sparse(Rectangle):
    """Its matrix is by columns, with rising row numbers. An entry that it lacks is 0."""

    @staticmethod
    def _readable(matrix: Any) -> Any:
        by_columns = matrix.tocsc()
        if not by_columns.has_canonical_format:
            by_columns = by_columns.copy() if by_columns is matrix else by_columns
            by_columns.sum_duplicates()
        return by_columns

    def _first_entries(self, row: int) -> NDArray[np.int64]:
        """For each column, the place of its first entry at or after a row. All are bisected at once."""
        low, high = (self.matrix.indptr[self.places + end].astype(np.int64) for end in (0, 1))
        while (is_open := low < high).any():
            middle = (low + high) // 2
            is_before = self.matrix.indices[np.where(is_open, middle, 0)] < row
            low, high = np.where(is_open & is_before, middle + 1, low), np.where(is_before, high, middle)
        return np.asarray(low)

    def entries(self) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """For each column, views of the matrix's row numbers and values."""
        starts, stops = self._first_entries(self.rows.start), self._first_entries(self.rows.stop)
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            yield self.matrix.indices[start:stop], self.matrix.data[start:stop]

    def columns(self) -> Array:
        columns = np.zeros((len(self.places), len(self.rows)), self.dtype)
        for column, (rows, values) in zip(columns, self.entries(), strict=True):
            column[rows - self.rows.start] = values
        return columns

    def __reduce__(self) -> tuple[Any, ...]:
        return Rectangle.of, (self.matrix[:, self.places][self.rows.start : self.rows.stop],)
