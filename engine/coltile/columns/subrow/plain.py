"""Copy chosen rows of many columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.jit import Input, Output, unsigned


def gather(sources: Sequence[NDArray[Any]], rows: NDArray[np.int64], outs: Sequence[NDArray[Any]]) -> None:
    for source, out in zip(sources, outs, strict=True):
        _gather(unsigned(source), unsigned(rows), unsigned(out))


@jit.loop
def _gather(source: Input, rows: Input, out: Output) -> None:
    for place in range(len(rows)):
        out[place] = source[rows[place]]
