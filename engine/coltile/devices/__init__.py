"""Find the backend for a device. Numba and CuPy are imported only when one is asked for."""

import re
from functools import cache

from coltile.devices.backend import Array, Backend, BinJob, Reduction
from coltile.errors import ArgumentError, DeviceError

__all__ = ["Array", "Backend", "BinJob", "Reduction", "backend_for", "check_device", "gpu_bytes", "has_gpu"]


def check_device(device: str) -> str:
    """Return a well-formed device name, whether or not the device is there."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ArgumentError(f"unknown device {device!r}: use 'auto', 'cpu', 'cuda' or 'cuda:N'")
    return device


def has_gpu(device: str = "cuda") -> bool:
    """Whether this process can use a CUDA device."""
    try:
        backend_for(device)
    except DeviceError:
        return False
    return True


def backend_for(device: str) -> Backend:
    """The one backend of a device in this process. "cuda" is the first visible GPU."""
    if device != "cpu" and check_device(device) == "auto":
        device = "cuda" if has_gpu() else "cpu"
    return _open("cuda:0" if device == "cuda" else device)


@cache
def _open(device: str) -> Backend:
    if device == "cpu":
        from coltile.devices.cpu import CpuBackend

        return CpuBackend()
    from coltile.devices import cuda

    return cuda.CudaBackend(cuda.open_runtime(int(device.removeprefix("cuda:"))))


def gpu_bytes(device: str) -> int | None:
    """The memory of the card that a device name stands for here, or None for the CPU."""
    if (backend := backend_for(device)).device == "cpu":
        return None
    from coltile.devices.cuda import CudaBackend

    return backend.memory_bytes() if isinstance(backend, CudaBackend) else None
