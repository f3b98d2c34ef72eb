"""The expression tree that users build. Nothing here knows a column's type."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.errors import ArgumentError, ColumnTypeError
from coltile.limits import MAX_ROWS, whole_number
from coltile.types.dtypes import arrow_type
from coltile.types.scalars import plain_value
from coltile.types.schema import as_names

_SHOWN_LEVELS = 8
_TIME_NAMES = {"date": "date32", "datetime": "timestamp[us]", "timestamp": "timestamp[us]"}


def as_expr(value: Any) -> "Expr":
    """An expression as it is, and anything else as a literal."""
    if isinstance(value, Rolling):
        raise ColumnTypeError("a rolling window needs a statistic: add .sum(), .mean(), .min() or .max()")
    if isinstance(value, When):
        raise ColumnTypeError("when() needs a value: add .then(value)")
    return value if isinstance(value, Expr) else Expr("literal", (), (plain_value(value),))


def _as_type(given: Any) -> pa.DataType:
    if isinstance(given, pa.DataType):
        return given
    # NumPy's names come first: its "float" has 64 bits, and Arrow's has 32.
    with suppress(TypeError, ValueError, SyntaxError, pa.ArrowException):
        return arrow_type(np.dtype(given))
    with suppress(TypeError, ValueError, AttributeError):
        return pa.type_for_alias(_TIME_NAMES.get(given, given))
    raise ColumnTypeError(f"cast() takes an Arrow type, a NumPy dtype or the name of one, not {given!r}")


def _binary(op: str, reflected: bool = False) -> Any:
    def method(self: "Expr", other: Any) -> "Expr":
        return Expr(op, (as_expr(other), self) if reflected else (self, as_expr(other)))

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A column that is yet to be computed. Start from `col`, and combine with operators and methods."""

    op: str
    args: tuple["Expr", ...]
    options: tuple[Any, ...] = ()

    __array_ufunc__ = None
    __add__, __radd__ = _binary("+"), _binary("+", True)
    __sub__, __rsub__ = _binary("-"), _binary("-", True)
    __mul__, __rmul__ = _binary("*"), _binary("*", True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", True)
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", True)
    __mod__, __rmod__ = _binary("%"), _binary("%", True)
    __pow__, __rpow__ = _binary("**"), _binary("**", True)
    __and__, __rand__ = _binary("&"), _binary("&", True)
    __or__, __ror__ = _binary("|"), _binary("|", True)
    __xor__, __rxor__ = _binary("^"), _binary("^", True)
    __eq__, __ne__ = _binary("=="), _binary("!=")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")

    def __neg__(self) -> "Expr":
        return Expr("negate", (self,))

    def __invert__(self) -> "Expr":
        return Expr("not", (self,))

    def __bool__(self) -> bool:
        raise ColumnTypeError("an expression has no truth value: use &, | and ~, with each comparison in brackets")

    def abs(self) -> "Expr":
        return Expr("abs", (self,))

    __abs__ = abs

    def ceil(self) -> "Expr":
        return Expr("ceil", (self,))

    def floor(self) -> "Expr":
        return Expr("floor", (self,))

    def round(self, decimals: int = 0) -> "Expr":
        """Halves go to the even neighbour."""
        return Expr("round", (self,), (whole_number("decimals", decimals, 0, 300),))

    def log(self) -> "Expr":
        """The natural logarithm."""
        return Expr("log", (self,))

    def log1p(self) -> "Expr":
        """The natural logarithm of one more, which keeps the digits of a small value."""
        return Expr("log1p", (self,))

    def exp(self) -> "Expr":
        return Expr("exp", (self,))

    def sqrt(self) -> "Expr":
        return Expr("sqrt", (self,))

    def clip(self, lower: Any = None, upper: Any = None) -> "Expr":
        """Hold values between two numbers or expressions, of which one may be left out."""
        if lower is None and upper is None:
            raise ArgumentError("clip() needs a lower bound, an upper bound or both")
        raised = self if lower is None else Expr("clip below", (self, as_expr(lower)))
        return raised if upper is None else Expr("clip above", (raised, as_expr(upper)))

    def cast(self, type: Any) -> "Expr":
        """Convert to an Arrow type or NumPy dtype, or to one by its name, such as "int32" or "date".

        Floats become integers by dropping the fraction, and NaN becomes null. Text is read as numbers or as
        ISO 8601 times. A value out of range, or text that is no such value, is an error.
        """
        return Expr("cast", (self,), (_as_type(type),))

    def codes(self) -> "Expr":
        """The codes of a binned column."""
        return Expr("codes", (), self._column_name("codes"))

    def raw(self) -> "Expr":
        """A column's values, which is what its name alone means too."""
        return Expr("col", (), self._column_name("raw"))

    def _column_name(self, method: str) -> tuple[Any, ...]:
        if self.op != "col":
            raise ColumnTypeError(f"{method}() must follow col(name) directly, not {self!r}")
        return self.options

    def is_null(self) -> "Expr":
        """True for null and NaN."""
        return Expr("is_null", (self,))

    def is_not_null(self) -> "Expr":
        return ~self.is_null()

    def fill_null(self, value: Any) -> "Expr":
        return Expr("fill_null", (self, as_expr(value)))

    def is_in(self, values: Iterable[Any]) -> "Expr":
        """Whether each value is one of some literals. A null stays null."""
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise ColumnTypeError(f"is_in() takes a collection of values, not {values!r}")
        return Expr("is_in", (self,), (tuple(map(plain_value, values)),))

    def shift(self, n: int = 1) -> "Expr":
        """The value `n` rows earlier, or null."""
        return Expr("shift", (self,), (whole_number("the rows of a trailing shift", n, 0, MAX_ROWS),))

    def rolling(self, window: int, dilation: int = 1, min_periods: int | None = None) -> "Rolling":
        """The row itself and the `window` - 1 before it, `dilation` rows apart.

        The result is null unless `min_periods` of them, by default all, are neither null nor NaN.
        """
        window = whole_number("window", window, 1, MAX_ROWS)
        least = window if min_periods is None else whole_number("min_periods", min_periods, 0)
        if least > window:
            raise ArgumentError(f"min_periods ({least}) cannot be more than window ({window})")
        return Rolling(self, (window, whole_number("dilation", dilation, 1, MAX_ROWS), least))

    @property
    def dt(self) -> "Calendar":
        """The calendar parts of a time, as in ``col("t").dt.weekday()``."""
        return Calendar(self)

    def __repr__(self) -> str:
        return self._spelled(_SHOWN_LEVELS)

    def _spelled(self, levels: int) -> str:
        if self.args and not levels:
            return "…"
        parts = [*(arg._spelled(levels - 1) for arg in self.args), *map(repr, self.options)]
        if self.op == "literal":
            return parts[0]
        if self.op == "codes":
            return f"col({parts[0]}).codes()"
        return f"{self.op}({', '.join(parts)})" if self.op[0].isalpha() else f"({f' {self.op} '.join(parts)})"


@dataclass(frozen=True, eq=False)
class Rolling:
    """A trailing window that awaits its statistic. Each gives float64."""

    _input: Expr
    _options: tuple[int, int, int]

    def sum(self) -> Expr:
        return Expr("rolling", (self._input,), ("sum", *self._options))

    def mean(self) -> Expr:
        return Expr("rolling", (self._input,), ("mean", *self._options))

    def min(self) -> Expr:
        return Expr("rolling", (self._input,), ("min", *self._options))

    def max(self) -> Expr:
        return Expr("rolling", (self._input,), ("max", *self._options))


@dataclass(frozen=True, eq=False)
class Calendar:
    """A time that awaits the part to take. Each gives int32, as a clock in the column's time zone shows it."""

    _input: Expr

    def year(self) -> Expr:
        return Expr("dt", (self._input,), ("year",))

    def month(self) -> Expr:
        return Expr("dt", (self._input,), ("month",))

    def day(self) -> Expr:
        return Expr("dt", (self._input,), ("day",))

    def weekday(self) -> Expr:
        """Monday is 0."""
        return Expr("dt", (self._input,), ("weekday",))

    def hour(self) -> Expr:
        return Expr("dt", (self._input,), ("hour",))

    def minute(self) -> Expr:
        return Expr("dt", (self._input,), ("minute",))


_Branches = tuple[tuple[Expr, Expr], ...]


@dataclass(frozen=True, eq=False)
class When:
    """A test that awaits its value."""

    _earlier: _Branches
    _test: Expr

    def then(self, value: Any) -> "Then":
        branches = (*self._earlier, (self._test, as_expr(value)))
        return Then("when", _chosen(branches, None).args, (), branches)


@dataclass(frozen=True, eq=False, repr=False)
class Then(Expr):
    """The value of the first test that is true, and otherwise null."""

    _branches: _Branches = ()

    def when(self, test: Any) -> When:
        return When(self._branches, as_expr(test))

    def otherwise(self, value: Any) -> Expr:
        return _chosen(self._branches, value)


def _chosen(branches: _Branches, otherwise: Any) -> Expr:
    result = as_expr(otherwise)
    for test, value in reversed(branches):
        result = Expr("when", (test, value, result))
    return result


def when(test: Any) -> When:
    """Begin ``when(test).then(a).otherwise(b)``. A null test counts as false, and text is a literal."""
    return When((), as_expr(test))


def col(name: str) -> Expr:
    """The values of the column of that name. What the codes of a binned one cannot tell is refused."""
    return Expr("col", (), as_names([name]))
