"""The array interfaces through which other libraries read a buffer without copying it."""

import json
from typing import Any

import numpy as np

from coltile.devices import Array, Backend
from coltile.errors import ExportError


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
