"""Functions and sums whose bits are the same on every machine and device, and in any order of the rows.

The libraries' `exp` and `log` differ in the last bit, and one differing gradient can change every later tree. These
use only operations that IEEE 754 defines exactly. `exp_of` in arithmetic.cu is the twin of the one here.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array, Backend, jit
from coltile.devices.cuda import BLOCK_THREADS, CudaBackend, Kernel
from coltile.devices.jit import Input, Output
from tileplan import ceil_div

Floats = NDArray[np.float64]
Exact = Fraction | float
"""A sum without rounding. It is a float only if it is not finite."""

_LOG2_E = 1.4426950408889634
# The first has so few bits that its multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
_ROUNDER = 1.5 * 2.0**52
"""Adding it rounds a float to a whole number, which then stands in the lowest bits."""
_LARGEST_POWER = 700.0
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_LOG_SERIES = tuple(2 / power for power in range(21, 0, -2))
_HALF_ROOT_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_HIGH_HALF = -(1 << 27)
_EXACT_ROWS = 1 << 26

_MACROS = {"LOG2_E": [_LOG2_E], "LN2_HIGH": [_LN2_HIGH], "LN2_LOW": [_LN2_LOW], "EXP_SERIES": _EXP_SERIES}
EXP = Kernel.of("models/arithmetic.cu", "exp_values", **{name: str(each)[1:-1] for name, each in _MACROS.items()})


@jit.inlined
def exp_of(power: float) -> Any:
    """Within 4e-16 of the true value. A power beyond 700, either way, is taken for 700."""
    power = _LARGEST_POWER if power > _LARGEST_POWER else power
    power = -_LARGEST_POWER if power < -_LARGEST_POWER else power
    rounded = np.float64(power * _LOG2_E + _ROUNDER)
    doublings = rounded - _ROUNDER
    rest = power - doublings * _LN2_HIGH - doublings * _LN2_LOW
    series = 0.0
    for coefficient in _EXP_SERIES:
        series = series * rest + coefficient
    return series * np.int64((rounded.view(np.int64) + 1023) << 52).view(np.float64)


@jit.loop
def _exp(powers: Input, out: Output) -> None:
    for row in range(len(powers)):
        out[row] = exp_of(powers[row])


@jit.loop
def _log(values: Input, out: Output) -> None:
    for row in range(len(values)):
        bits = np.float64(values[row]).view(np.int64)
        doublings = (bits - _HALF_ROOT_BITS) >> 52
        near_one = np.int64(bits - (doublings << 52)).view(np.float64)
        ratio = (near_one - 1) / (near_one + 1)
        series = 0.0
        for coefficient in _LOG_SERIES:
            series = series * (ratio * ratio) + coefficient
        # The last term is 0, or NaN for a value that is not finite.
        out[row] = doublings * _LN2_HIGH + (series * ratio + doublings * _LN2_LOW) + values[row] * 0


def exp(powers: Array, backend: Backend | None = None) -> Array:
    """Of a C-ordered float64 array, which is on the host unless it is on the backend's GPU."""
    if not isinstance(backend, CudaBackend):
        _exp(powers.reshape(-1), (out := np.empty(powers.shape)).reshape(-1))
        return out
    on_gpu = backend.xp.empty(powers.shape, np.float64)
    backend.launch(EXP, ceil_div(powers.size, BLOCK_THREADS), 0, powers, powers.size, on_gpu)
    return on_gpu


def log(values: Any) -> Floats:
    """Of host values that are at least 1e-308."""
    out = np.empty(np.shape(values))
    _log(np.ascontiguousarray(values, np.float64).reshape(-1), out.reshape(-1))
    return out


def exact_sum(values: NDArray[Any]) -> Exact:
    """Floats that have one sign and exponent, and only half their bits, add up without rounding."""
    if len(values) > _EXACT_ROWS:
        return exact_sum(values[:_EXACT_ROWS]) + exact_sum(values[_EXACT_ROWS:])
    floats = values.astype(np.float64, copy=False)
    exponents = (floats.view(np.uint64) >> np.uint64(52)).view(np.int64)
    high = (floats.view(np.int64) & _HIGH_HALF).view(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        parts = np.concatenate([np.bincount(exponents, high), np.bincount(exponents, floats - high)])
        if not np.isfinite(parts).all():
            return float(floats.sum())
    return sum(map(Fraction, parts[parts != 0].tolist()), Fraction())


def weight_unit(total: Exact) -> float:
    """The least power of two in whose multiples weights with this total add up without rounding."""
    return math.ldexp(1, math.frexp(total)[1] - 52)
