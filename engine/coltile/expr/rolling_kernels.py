"""Reduce sliding windows in two passes, whatever their length (van Herk, Gil and Werman).

Cut the values into blocks as long as a window. Any window is then the end of one block and the start of the
next, so its result combines a running reduction from the right with one from the left.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.jit import Loop, address, least, pointer

_SUM, _MIN, _MAX = range(3)
_REDUCTIONS = {"sum": _SUM, "min": _MIN, "max": _MAX}


def reduce_on_cpu(values: NDArray[Any], window: int, dilation: int, reduction: str, out: NDArray[Any]) -> None:
    _kernel(_REDUCTIONS[reduction])(address(values), len(values), window * dilation, dilation, address(out))


@jit.kernel
def _kernel(reduction: int) -> Loop:
    # Pointers, since Numba's check of arrays for negative indices would add half to the time.
    def slide(values_at: int, rows: int, block_rows: int, dilation: int, out_at: int) -> None:
        values, out = pointer(values_at, np.float64), pointer(out_at, np.float64)
        reach = block_rows - dilation
        for block in range(0, rows, block_rows):
            stop = least(block + block_rows, rows)
            for first in range(block, least(block + dilation, rows)):
                # From the left: the part of each window that lies in this block.
                running = out[first] = values[first]
                row = first + dilation
                while row < stop:
                    running = out[row] = _combine(reduction, running, values[row])
                    row += dilation
                if block == 0:
                    continue
                # From the right: the part that lies in the block before.
                row = first - dilation
                running = values[row]
                while row + reach >= first:
                    if row + reach < rows:
                        out[row + reach] = _combine(reduction, running, out[row + reach])
                    row -= dilation
                    running = _combine(reduction, running, values[row])

    return slide


@jit.subroutine
def _combine(reduction: int, first: float, second: float) -> float:
    if reduction == _SUM:
        return first + second
    if reduction == _MIN:
        return first if first < second else second
    return first if first > second else second
