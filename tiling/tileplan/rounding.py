"""Arithmetic on sizes that stays exact at any size: division, alignment, and the rows behind a window."""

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


def input_rows(out: int, window: int, stride: int = 1, dilation: int = 1, length: int | None = None) -> int:
    """Return the span of input rows behind `out` consecutive outputs, clamped to `length` if given.

    With a window of 3, stride 2 and dilation 2, output 0 reads rows 0, 2, 4 and output 3 reads rows
    6, 8, 10, so four outputs span 11 rows. At stride 1, the halo for `plan` is `input_rows(1, ...) - 1`.

    >>> input_rows(4, 3, stride=2, dilation=2)
    11
    >>> input_rows(4, 3, stride=2, dilation=2, length=9)
    9
    """
    out = require_int("out", out)
    window = require_int("window", window, 1)
    stride = require_int("stride", stride, 1)
    dilation = require_int("dilation", dilation, 1)
    span = (out - 1) * stride + (window - 1) * dilation + 1 if out else 0
    return span if length is None else min(span, require_int("length", length))
