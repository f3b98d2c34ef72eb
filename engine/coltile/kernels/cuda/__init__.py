"""The CUDA backend. CuPy is imported only when a GPU is opened."""

from typing import Any

from coltile.errors import DeviceError

CudaBackend: Any = object


def open_runtime(index: int) -> Any:
    raise DeviceError("the CUDA backend has no runtime yet")
