"""The C library's functions of floats. NumPy has its own, which differ in the last bit."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.backend import Function
from coltile.devices.jit import Input, Output

_NUMBERS = {"exp": 0, "log": 1, "log1p": 2}


def apply(function: Function, values: NDArray[Any]) -> NDArray[Any]:
    out = np.empty_like(values)
    _apply(_NUMBERS[function], values.reshape(-1), out.reshape(-1))
    return out


@jit.loop
def _apply(number: int, values: Input, out: Output) -> None:
    for place in range(len(values)):
        value = values[place]
        out[place] = math.exp(value) if number == 0 else math.log(value) if number == 1 else math.log1p(value)
