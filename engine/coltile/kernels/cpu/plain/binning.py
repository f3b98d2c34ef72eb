"""Turn values into codes by a binary search of the edges."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Input, Output
from coltile.kernels.protocol import BinJob


class Search(NamedTuple):
    edges: NDArray[Any]

    @property
    def nbytes(self) -> int:
        return self.edges.nbytes


def prepare_search(edges: NDArray[Any]) -> Search:
    return Search(edges.copy())


def bin_columns(jobs: Sequence[BinJob]) -> None:
    for values, valid, search, zero_as_missing, out in jobs:
        _bin(values, search.edges, zero_as_missing, out)
        if valid is not None:
            out[~valid] = 0


@jit.loop
def _bin(values: Input, edges: Input, zero_as_missing: bool, out: Output) -> None:
    for row in range(len(values)):
        value = values[row]
        low, high = 0, len(edges)
        while low < high:
            middle = (low + high) // 2
            if value < edges[middle]:
                high = middle
            else:
                low = middle + 1
        is_nan = value != value
        out[row] = 0 if is_nan or (zero_as_missing and value == 0) else low + 1
