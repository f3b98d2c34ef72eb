"""Run the CUDA kernels on the host, through the product's own launch code."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest


@contextmanager
def installed() -> Iterator[None]:
    """Make "cuda:0" mean the shim in this process."""
    pytest.skip("the shim has no runtime yet")
    yield
