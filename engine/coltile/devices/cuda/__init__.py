"""The CUDA backend. CuPy is imported only when a GPU is opened."""

from coltile.devices.cuda.backend import CudaBackend
from coltile.devices.cuda.cupy_runtime import open_runtime

__all__ = ["CudaBackend", "open_runtime"]
