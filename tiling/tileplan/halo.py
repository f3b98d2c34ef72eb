"""How many input rows a sliding window needs."""

from tileplan.errors import require_int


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
