"""Integer division and rounding that stay exact at any size."""

from tileplan.errors import require_divisor, require_int


def ceil_div(a: int, b: int) -> int:
    """Return how many pieces of `b` cover `a`: 10 rows in fours are 4 + 4 + 2.

    >>> ceil_div(10, 4)
    3
    """
    a = require_int("the dividend", a)
    return -(-a // require_divisor("the divisor", b, a))


def align_up(x: int, m: int) -> int:
    """Return the least multiple of `m` that is at least `x`.

    >>> align_up(33, 32)
    64
    """
    x = require_int("the size", x)
    m = require_divisor("the alignment", m, x)
    return x + -x % m
