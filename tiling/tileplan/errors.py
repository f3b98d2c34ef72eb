"""The planner's errors, and the argument checks that raise them."""

import operator
from typing import SupportsIndex


class TilingError(ValueError):
    """The arguments describe no tiling."""


class BudgetError(TilingError):
    """The budget is too small for the work. The message has the numbers."""


class ZeroDivisorError(TilingError, ZeroDivisionError):
    """A number that the planner divides by is zero."""


def require_int(name: str, value: SupportsIndex, minimum: int = 0) -> int:
    """Return `value` as a Python int of at least `minimum`.

    NumPy integers are converted, so that products of sizes cannot overflow. Booleans are refused.
    """
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TilingError(f"{name} must be an integer, got {value!r}")
    if number < minimum:
        raise TilingError(f"{name} must be at least {minimum}, got {number}")
    return number


def require_divisor(name: str, value: SupportsIndex, dividend: int) -> int:
    """Return `value` as a positive Python int, for dividing `dividend` by."""
    if value == 0:
        raise ZeroDivisorError(f"cannot divide {dividend} by 0: {name} must be at least 1")
    return require_int(name, value, 1)
