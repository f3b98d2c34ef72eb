"""The C library's `exp`, `log` and `log1p`, which the trainers use. NumPy's own differ in the last bit."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.jit import Input, Output

_FUNCTIONS = {"exp": 0, "log": 1, "log1p": 2}


def apply_on_cpu(function: str, values: NDArray[Any]) -> NDArray[Any]:
    out = np.empty_like(values)
    _apply(_FUNCTIONS[function], values.reshape(-1), out.reshape(-1))
    return out


@jit.loop
def _apply(number: int, values: Input, out: Output) -> None:
    for place in range(len(values)):
        value = values[place]
        out[place] = math.exp(value) if number == 0 else math.log(value) if number == 1 else math.log1p(value)
