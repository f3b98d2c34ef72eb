"""The CUDA backend. CuPy is imported only when a GPU is opened."""

from coltile.kernels.cuda.backend import CudaBackend
from coltile.kernels.cuda.cupy_runtime import open_runtime

__all__ = ["CudaBackend", "open_runtime"]
