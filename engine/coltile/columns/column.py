"""One array of values on one device, with its nulls, and the interfaces through which other libraries read it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.devices import Array, Backend, backend_for, has_gpu
from coltile.errors import ExportError
from coltile.types.dtypes import NUMBERS, arrow_type, dictionary_type, kind_of, storage_dtype


class ArrayExports:
    """NumPy's interface on the host, CUDA's on a GPU, and DLPack on both.

    A consumer of the first two keeps the exporter alive, and a DLPack capsule owns the array itself.
    """

    backend: Backend

    def _exported(self) -> Array:
        raise NotImplementedError

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self.backend.device != "cpu":
            raise AttributeError("__array_interface__")
        return dict(self._exported().__array_interface__)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        # Without this, NumPy would wrap device data in an array of one object.
        if self.backend.device != "cpu":
            raise ExportError(f"this data is on {self.backend.device}: move its store with to_device('cpu')")
        return np.array(self._exported(), dtype=dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.backend.device == "cpu":
            raise AttributeError("__cuda_array_interface__")
        return array_interface(self.backend, self._exported())

    def __dlpack__(self, **options: Any) -> Any:
        with self.backend.activate():
            return self._exported().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._exported().__dlpack_device__()


def array_interface(backend: Backend, array: Array) -> dict[str, Any]:
    """Version 3 of the interface of the array's own device."""
    with backend.activate():
        # PyTorch ignores the interface's stream, so the work that fills the array has to be over already.
        backend.synchronize()
        return dict(array.__array_interface__ if backend.device == "cpu" else array.__cuda_array_interface__)


def columnar_json(backend: Backend, values: Array, valid: Array | None) -> tuple[str, object]:
    """A column in XGBoost's dialect of the interface, and the arrays that must outlive the text."""
    with backend.activate():
        values = backend.xp.ascontiguousarray(values)
        interface = array_interface(backend, values.view(np.int8) if values.dtype == np.bool_ else values)
        interface["typestr"] = interface["typestr"].replace("|", "<")
        interface = {key: interface[key] for key in interface if key not in ("descr", "strides")}
        bitmap = None
        if valid is not None:
            bitmap = backend.upload(np.packbits(backend.download(valid), bitorder="little"))
            interface["mask"] = {**interface, "data": array_interface(backend, bitmap)["data"], "typestr": "<t1"}
    return json.dumps(interface), (values, bitmap)


def arrival_backend(device: str) -> Backend:
    """Where data that left `device` lands in this process, which may have no GPU."""
    return backend_for(device if has_gpu(device) else "cpu")


def move(array: Array, source: Backend, target: Backend) -> Array:
    if source is target:
        return array
    with source.activate():
        host = source.download(array)
    with target.activate():
        return target.upload(host)


def both_valid(masks: Iterable[Array | None]) -> Array | None:
    """The rows that no mask marks as null."""
    present = [mask for mask in masks if mask is not None]
    return reduce(lambda first, second: first & second, present) if present else None


@dataclass(frozen=True, eq=False, repr=False)
class Column(ArrayExports):
    """A column. It may share its arrays with other columns, so nobody writes to them."""

    backend: Backend
    type: pa.DataType
    values: Array
    """Times are integers, and strings and dictionaries are positions in `labels`. Arbitrary where null."""
    valid: Array | None = None
    """One bool per row, or None when no row is null."""
    labels: pa.Array | None = None
    """On the host, without nulls, and not always distinct."""

    @classmethod
    def of(cls, backend: Backend, values: Array, valid: Array | None = None) -> "Column":
        """A column of the plain numbers in `values`."""
        return cls(backend, arrow_type(values.dtype), values, valid)

    @classmethod
    def nulls(cls, backend: Backend, type: pa.DataType, rows: int) -> "Column":
        labels = None if (held := dictionary_type(type)) is None else pa.nulls(0, held)
        with backend.activate():
            values, valid = backend.xp.zeros(rows, storage_dtype(type)), backend.xp.zeros(rows, np.bool_)
        return cls(backend, type, values, valid, labels)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"<Column of {len(self):,} {self.type} on {self.device}>"

    @property
    def device(self) -> str:
        return self.backend.device

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.values, self.valid, self.labels) if array is not None)

    @cached_property
    def null_count(self) -> int:
        if self.valid is None:
            return 0
        with self.backend.activate():
            return len(self) - int(self.backend.xp.count_nonzero(self.valid))

    def arrays(self) -> list[Array]:
        """The arrays that have one item a row."""
        return [self.values] if self.valid is None else [self.values, self.valid]

    def with_arrays(self, arrays: Sequence[Array], backend: Backend | None = None) -> "Column":
        """The same kind of column over other rows, given in the order of `arrays()`."""
        valid = arrays[1] if len(arrays) > 1 else None
        return Column(backend or self.backend, self.type, arrays[0], valid, self.labels)

    def to_backend(self, backend: Backend) -> "Column":
        return moved([self], backend)[0]

    def look_up(self, table: Any, null: Any) -> Array:
        """For each row, the item of a host array that its value numbers, or `null`."""
        backend, xp = self.backend, self.backend.xp
        rows = self.values.astype(np.int64)
        if self.valid is not None:
            rows = xp.where(self.valid, rows, len(table))
        return backend.upload(np.append(table, np.array(null, table.dtype))).take(rows)

    def interface_json(self) -> str:
        """The JSON array interface that XGBoost's columnar C API takes, with nulls as a bitmap in `mask`.

        It holds addresses, which stay good for as long as this Column lives.
        """
        return self._interface[0]

    @cached_property
    def _interface(self) -> tuple[str, object]:
        values = self._numbers
        if values.dtype == np.float16:
            raise ExportError("XGBoost's columnar interface has no float16: cast the column to float32")
        return columnar_json(self.backend, values, self.valid if self.null_count else None)

    @cached_property
    def _numbers(self) -> Array:
        """The values, of which a dictionary of numbers needs a copy."""
        if self.labels is not None and kind_of(self.type) in (*NUMBERS, "bool"):
            with self.backend.activate():
                return self.look_up(self.labels.to_numpy(zero_copy_only=False), 0)
        if self.labels is not None or kind_of(self.type) == "null":
            raise ExportError(f"a column of type {self.type} is no array of numbers: bin it or use to_arrow()")
        return self.values

    def _exported(self) -> Array:
        values = self._numbers
        if self.null_count:
            raise ExportError(
                f"this column has {self.null_count:,} nulls, which an array would lose: use .values and .valid"
            )
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        with self.backend.task():
            host = self.to_backend(backend_for("cpu"))
        return _restore, (self.device, host.type, host.values, host.valid, host.labels)


def moved(columns: Sequence[Column], target: Backend) -> list[Column]:
    """Columns of one device on another, all in one transfer."""
    if not columns or (source := columns[0].backend) is target:
        return list(columns)
    with source.activate():
        host = source.download_all([array for column in columns for array in column.arrays()])
    with target.activate():
        arrays = iter(target.upload_all(host))
    return [column.with_arrays([next(arrays) for _ in column.arrays()], target) for column in columns]


def _restore(device: str, *fields: Any) -> Column:
    backend = arrival_backend(device)
    with backend.task(), backend.keeping():
        return Column(backend_for("cpu"), *fields).to_backend(backend)
