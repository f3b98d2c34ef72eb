"""Run the CUDA kernels on the host, through the product's own launch code.

Only the launch is replaced: arrays are NumPy's, and nothing here imitates CuPy. The shim shows logic,
indexing, alignment and the placing of barriers. It shows neither speed, warps nor streams.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import pytest

from coltile import kernels
from coltile.kernels import cuda
from tests.support.shim.compiler import find_compiler
from tests.support.shim.runtime import LaunchError, ShimRuntime

__all__ = ["LaunchError", "ShimRuntime", "installed", "require_compiler"]


def require_compiler() -> None:
    """Skip the test where there is no C++ compiler, or fail it in CI."""
    if find_compiler() is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("the CUDA shim needs g++ 11 or later, on PATH or named by CXX")


@contextmanager
def installed() -> Iterator[None]:
    """Make "cuda:N", and so "auto", mean the shim in this process."""
    require_compiler()
    kernels._open.cache_clear()
    try:
        with mock.patch.object(cuda, "open_runtime", ShimRuntime):
            yield
    finally:
        kernels._open.cache_clear()
