"""Run the CUDA path on the host: the product's own runtime and kernels, over a strict stand-in for CuPy.

The shim shows logic, indexing, alignment, barriers, what CuPy would refuse, and arrays that cross streams or
threads without a wait. It shows neither speed nor warps. It also counts (see `Counts` for the fields):

    with shim.installed(), shim.counting() as counts:
        ...
    assert counts.uploads <= 4 and counts.waits <= 2 and counts.kernels["bin_columns"] == 1
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import pytest

from coltile import devices
from coltile.devices import cuda
from tests.support.shim.card import CARD_BYTES, Counts, StreamError, card, counting
from tests.support.shim.compiler import find_compiler
from tests.support.shim.consumers import xgboost_on_the_shim
from tests.support.shim.driver import LaunchError, xp
from tests.support.shim.runtime import ShimRuntime

__all__ = ["Counts", "LaunchError", "ShimRuntime", "StreamError", "counting", "installed", "require_compiler", "xp"]


def require_compiler() -> None:
    """Skip the test where there is no C++ compiler, or fail it in CI."""
    if find_compiler() is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("the CUDA shim needs g++ 11 or later, on PATH or named by CXX")


@contextmanager
def installed(card_bytes: int = CARD_BYTES) -> Iterator[None]:
    """Make "cuda:N", and so "auto", mean the shim in this process."""
    require_compiler()
    devices._open.cache_clear()
    card.reset(card_bytes)
    try:
        with mock.patch.object(cuda, "open_runtime", ShimRuntime), xgboost_on_the_shim():
            yield
        card.check_frees()
    finally:
        card.reset()
        devices._open.cache_clear()
