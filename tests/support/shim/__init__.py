"""Run the CUDA path on the host: the product's own backend and kernels, over a strict stand-in for CuPy.

The shim shows logic, indexing, alignment, barriers, what CuPy would refuse, and arrays that cross streams or
threads without a wait. It shows neither speed nor warps. It also counts (see `Counts` for the fields):

    with shim.installed(), shim.counting() as counts:
        ...
    assert counts.uploads <= 4 and counts.waits <= 2 and counts.kernels["bin_columns"] == 1
"""

import gc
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
from tests.support.shim.driver import LaunchError, address, xp

__all__ = ["Counts", "LaunchError", "ShimBackend", "StreamError", "counting", "installed", "require_compiler", "xp"]


class ShimBackend(cuda.CudaBackend):
    """By default blocks and grids are tiny: that is quick, and makes every striding loop go round."""

    def __init__(self, index: int = 0, *, block_threads: int = 3, max_blocks: int = 2) -> None:
        super().__init__(index, xp)
        self.block_threads = block_threads
        self.max_blocks = max_blocks

    def address(self, array: object) -> int:
        return address(array)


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
    if card_bytes < CARD_BYTES:
        # The garbage of earlier tests is not to fill a small card.
        gc.collect()
    card.reset(card_bytes)
    try:
        with (
            mock.patch.multiple(cuda, open_gpu=ShimBackend, check_visible=lambda index: None),
            xgboost_on_the_shim(),
        ):
            yield
        card.check_frees()
    finally:
        card.reset()
        devices._open.cache_clear()
