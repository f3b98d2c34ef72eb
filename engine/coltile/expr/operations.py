"""The table `OPERATIONS` of what each operation accepts and the term that computes it, and its literals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from coltile.columns.arrow import decoded, single_column
from coltile.columns.batch import Batch
from coltile.errors import ColumnTypeError
from coltile.expr import calendar, elementwise, rolling
from coltile.expr.terms import Term
from coltile.types.dtypes import (
    NUMBERS,
    STRINGS,
    TEMPORAL,
    Kind,
    arrow_type,
    common_type,
    is_ordered,
    kind_of,
    storage_dtype,
    value_type,
)
from coltile.types.scalars import as_scalar, ceiling, compared_as, equal_value, exact_literal, narrowed
from tileplan import input_rows

_PLAIN: tuple[Kind, ...] = ("bool", *NUMBERS)
_ORDERED: tuple[Kind, ...] = (*_PLAIN, *TEMPORAL)
_ANY: tuple[Kind, ...] = (*_ORDERED, *STRINGS, "null")
MIRRORED = {"less": "greater", "less_equal": "greater_equal", "greater": "less", "greater_equal": "less_equal"}


class Literal(NamedTuple):
    value: Any

    @property
    def type(self) -> pa.DataType:
        """A Python integer of any size can be compared with a column, or take a float column's type."""
        return pa.int64() if type(self.value) is int else as_scalar(self.value).type


Operand = Term | Literal


def literal_term(value: Any, beside: pa.DataType | None) -> Term:
    """A constant column. As in NumPy, a Python number takes the type of the column beside it where it fits."""
    kinds = kind_of(Literal(value).type), None if beside is None else kind_of(beside)
    if kinds[0] == "nested":
        raise ColumnTypeError(f"{value!r} is neither an expression nor a single value")
    if beside is not None and not isinstance(value, np.number):
        if kinds in (("int", "float"), ("float", "float")):
            value = narrowed(value, beside)
        elif kinds == ("int", "int") or (kinds[0] in TEMPORAL and kinds[0] == kinds[1]):
            stored = equal_value(exact_literal(value, beside), beside)
            value = value if stored is None else pa.scalar(stored, beside)
    scalar = as_scalar(value)
    return Term(scalar.type, Batch.repeated, (), (single_column(scalar, scalar.type),))


def without_dictionary(term: Term) -> Term:
    """A dictionary of numbers or times as plain ones."""
    if pa.types.is_dictionary(term.type) and kind_of(term.type) not in STRINGS:
        return Term(value_type(term.type), decoded, (term,))
    return term


def comparison_with(term: Term, ufunc: str, value: Any) -> Term:
    """Compare in the column's own type, whatever the literal's range, fraction or time unit."""
    if ufunc == "equal" and kind_of(term.type) in STRINGS:
        return membership(term, [value])
    if kind_of(term.type) in STRINGS:
        _as_strings(term, [value])
        return Term(pa.bool_(), elementwise.compare_ranks, (term,), (ufunc, value))
    number = compared_as(value, value_type(term.type))
    if pa.types.is_dictionary(term.type):
        by_value = comparison_with(without_dictionary(term), ufunc, value)
        if ufunc == "equal" or not is_ordered(term.type):
            return by_value
        options = ufunc, equal_value(number, by_value.args[0].type)
        return Term(pa.bool_(), elementwise.compare_ordered_numbers, (term, by_value), options)
    stored = ceiling(number, term.type)
    if stored is None:
        return Term(pa.bool_(), elementwise.always, (term,), (number == number and "less" in ufunc,))
    if equal_value(number, term.type) is None:
        if ufunc == "equal":
            return Term(pa.bool_(), elementwise.always, (term,), (False,))
        ufunc = "less" if "less" in ufunc else "greater_equal"
    return Term(pa.bool_(), elementwise.compare_to, (term,), (ufunc, stored))


def membership(term: Term, values: Sequence[Any]) -> Term:
    if kind_of(term.type) in STRINGS:
        return Term(pa.bool_(), elementwise.in_strings, (term,), (_as_strings(term, values),))
    stored = {equal_value(compared_as(value, term.type), term.type) for value in values} - {None}
    if not stored:
        return Term(pa.bool_(), elementwise.always, (term,), (False,))
    return Term(pa.bool_(), elementwise.in_numbers, (term,), (np.array(sorted(stored), storage_dtype(term.type)),))


def _as_strings(term: Term, values: Sequence[Any]) -> pa.Array:
    for value in values:
        if not isinstance(value, str | bytes):
            raise ColumnTypeError(f"{value!r} cannot be compared with values of type {term.type}")
    return pa.array(values, pa.large_binary())


def terms_of(*operands: Operand) -> list[Term]:
    """The operands, with each literal in the type that suits the other one."""
    other = next((operand.type for operand in operands if isinstance(operand, Term)), None)
    return [each if isinstance(each, Term) else literal_term(each.value, other) for each in operands]


def _as(term: Term, type: pa.DataType) -> Term:
    return term if term.type == type else Term(type, elementwise.cast, (term,), (type,))


def _alike(operands: Sequence[Operand], floats: bool = False) -> tuple[Term, ...]:
    """The operands in one type, by NumPy's promotion. With `floats`, integers become float64."""
    terms = terms_of(*operands)
    if not floats and all(kind_of(term.type) == "int" for term in terms):
        common = common_type(terms[0].type, terms[-1].type)
    elif all(kind_of(term.type) in _PLAIN for term in terms):
        common = arrow_type(np.result_type(*(storage_dtype(term.type) for term in terms)))
        common = pa.float64() if floats and kind_of(common) != "float" else common
    elif (common := common_type(terms[0].type, terms[-1].type)) is None:
        raise ColumnTypeError(f"{terms[0].type} and {terms[-1].type} have no common type")
    return tuple(_as(term, common) for term in terms)


def _arithmetic(ufunc: str, floats: bool = False) -> Callable[..., Term]:
    def build(left: Operand, right: Operand) -> Term:
        terms = _alike((left, right), floats)
        return Term(terms[0].type, elementwise.binary, terms, (ufunc, terms[0].type))

    return build


def _exact(ufunc: str, function: Any = elementwise.binary) -> Callable[..., Term]:
    """Arithmetic that is done in 64 bits for integers and durations, and in which overflow is an error."""

    def build(*operands: Operand) -> Term:
        terms = terms_of(*operands)
        kinds = {kind_of(term.type) for term in terms}
        if kinds <= {"int", "bool"} and ("int" in kinds or ufunc != "multiply"):
            type = _integer_type(ufunc, terms)
            alike = tuple(_as(term, type) for term in terms)
        else:
            alike = _alike(terms)
        type = alike[0].type
        options = (ufunc,) if len(terms) == 1 else (ufunc, type)
        result = Term(type, elementwise.unary if len(terms) == 1 else function, alike, options)
        return _checked(result, ufunc) if "float" not in kinds and _may_overflow(ufunc, terms) else result

    return build


def _integer_type(ufunc: str, terms: Sequence[Term]) -> pa.DataType:
    """int64, but for uint64 operands where the result cannot be negative."""
    types = [term.type for term in terms]
    stays_unsigned = ufunc not in ("subtract", "negative") and not any(map(pa.types.is_signed_integer, types))
    return pa.uint64() if stays_unsigned and pa.uint64() in types else pa.int64()


def _may_overflow(ufunc: str, terms: Sequence[Term]) -> bool:
    if ufunc == "multiply" and all(term.type == pa.uint32() for term in terms):
        return True
    return ufunc != "remainder" and any(term.type.bit_width == 64 for term in terms)


def _checked(result: Term, ufunc: str) -> Term:
    return Term(result.type, elementwise.checked, (result, *result.args), (ufunc,))


def _sum(ufunc: str) -> Callable[..., Term]:
    """Addition or subtraction, which instants and durations have too."""

    def build(*operands: Operand) -> Term:
        left, right = terms_of(*operands)
        kinds = kind_of(left.type), kind_of(right.type)
        if set(kinds) <= set(_PLAIN) or kinds == ("duration", "duration"):
            return _exact(ufunc)(left, right)
        if kinds == ("duration", "instant") and ufunc == "add":
            return build(right, left)
        if kinds == ("instant", "duration"):
            zone = getattr(left.type, "tz", None)
            result = common_type(left.type, pa.timestamp(right.type.unit, zone))
            assert result is not None
            result = result if pa.types.is_timestamp(result) else pa.timestamp("ms")
            terms = _as(left, result), _as(right, pa.duration(result.unit))
        elif kinds == ("instant", "instant") and ufunc == "subtract":
            common = _alike((left, right))[0].type
            common = common if pa.types.is_timestamp(common) else pa.timestamp("s")
            terms, result = (_as(left, common), _as(right, common)), pa.duration(common.unit)
        else:
            raise ColumnTypeError(f"cannot {ufunc} {left.type} and {right.type}")
        return _checked(Term(result, elementwise.binary, terms, (ufunc, result)), ufunc)

    return build


def _comparison(ufunc: str) -> Callable[..., Term]:
    def build(left: Operand, right: Operand) -> Term:
        if isinstance(left, Term) and isinstance(right, Literal):
            return comparison_with(left, ufunc, right.value)
        if isinstance(right, Term) and isinstance(left, Literal):
            return comparison_with(right, MIRRORED.get(ufunc, ufunc), left.value)
        terms = tuple(terms_of(left, right))
        if all(kind_of(term.type) in STRINGS for term in terms):
            return Term(pa.bool_(), elementwise.strings_equal, terms)
        if all(kind_of(term.type) == "int" for term in terms):
            return Term(pa.bool_(), elementwise.compare_integers, terms, (ufunc,))
        for (first, second), test in (terms, ufunc), (terms[::-1], MIRRORED.get(ufunc, ufunc)):
            if first.type in (pa.int64(), pa.uint64()) and kind_of(second.type) == "float":
                return Term(pa.bool_(), elementwise.compare_with_floats, (first, second), (test,))
        return Term(pa.bool_(), elementwise.binary, _alike(terms), (ufunc, pa.bool_()))

    return build


def _different(left: Operand, right: Operand) -> Term:
    return Term(pa.bool_(), elementwise.unary, (_comparison("equal")(left, right),), ("logical_not",))


def _unary(ufunc: str, floats: bool = False, leaves_integers: bool = False) -> Callable[..., Term]:
    def build(operand: Operand) -> Term:
        (term,) = _alike([operand], floats)
        if leaves_integers and kind_of(term.type) == "int":
            return term
        return Term(term.type, elementwise.unary, (term,), (ufunc,))

    return build


def _logic(deciding: bool) -> Callable[..., Term]:
    return lambda *operands: Term(pa.bool_(), elementwise.logic, tuple(terms_of(*operands)), (deciding,))


def _round(term: Term, decimals: int) -> Term:
    return term if kind_of(term.type) == "int" else Term(term.type, elementwise.rounded, (term,), (decimals,))


def _cast(term: Term, type: pa.DataType) -> Term:
    if kind_of(term.type) == "text" and kind_of(type) in (*_PLAIN, "instant") and not pa.types.is_dictionary(type):
        return Term(type, elementwise.parsed, (term,), (type,))
    kinds = {kind_of(term.type), kind_of(type)} - {"null"}
    allowed = kinds <= set(_PLAIN) or (kinds <= set(_ORDERED) and len(kinds - {"int"}) == 1)
    if not allowed or pa.types.is_dictionary(type) or pa.types.is_null(type):
        raise ColumnTypeError(f"cannot cast {term.type} to {type}")
    if pa.types.is_date(type) and calendar.zone_of(term.type) is not None:
        term = Term(calendar.WALL_CLOCK, calendar.wall_clock, (term,))
    return _as(term, type)


def _fill_null(term: Term, filler: Operand) -> Term:
    terms = tuple(terms_of(term, filler))
    if kind_of(term.type) == "null":
        return terms[1]
    if kind_of(term.type) not in STRINGS or kind_of(term.type) != kind_of(terms[1].type):
        if {kind_of(each.type) for each in terms} & set(STRINGS):
            raise ColumnTypeError(f"cannot fill a column of {term.type} with {terms[1].type}")
        terms = _alike(terms)
    type = common_type(*(each.type for each in terms)) if is_ordered(terms[0].type) else terms[0].type
    if pa.types.is_fixed_size_binary(value_type(type)) and value_type(type) != value_type(terms[1].type):
        type = pa.large_binary()
    return Term(type, elementwise.fill_null, terms, (type,))


def _when(test: Operand, *choices: Operand) -> Term:
    terms: Sequence[Term] = terms_of(*choices)
    if typed := [term.type for term in terms if kind_of(term.type) != "null"]:
        terms = [_as(term, typed[0]) if kind_of(term.type) == "null" else term for term in terms]
    first, second = (kind_of(term.type) for term in terms)
    if first not in STRINGS and second not in STRINGS:
        terms = _alike(terms)
    elif first != second:
        raise ColumnTypeError(f"{terms[0].type} and {terms[1].type} have no common type")
    type = common_type(terms[0].type, terms[1].type)
    return Term(type, elementwise.choose, (*terms_of(test), *terms), (type,))


def _calendar(term: Term, part: str) -> Term:
    of_the_clock = part in ("hour", "minute")
    if pa.types.is_date(term.type) if of_the_clock else kind_of(term.type) == "time":
        raise ColumnTypeError(f"{term.type} has no {part}")
    calendar.zone_of(term.type)
    return Term(pa.int32(), calendar.part, (term,), (part,))


def _rolling(term: Term, statistic: str, window: int, dilation: int, least: int) -> Term:
    halo = input_rows(1, window, dilation=dilation) - 1
    return Term(pa.float64(), rolling.rolling, (term,), (statistic, window, dilation, least), halo)


class Operation(NamedTuple):
    operands: int
    accepts: tuple[Kind, ...]
    build: Callable[..., Term]
    nan_is_a_value: bool = False
    """Whether the term would give a value for NaN, which therefore has to be made null first."""


OPERATIONS = {
    "+": Operation(2, (*_PLAIN, "instant", "duration"), _sum("add")),
    "-": Operation(2, (*_PLAIN, "instant", "duration"), _sum("subtract")),
    "*": Operation(2, _PLAIN, _exact("multiply")),
    "/": Operation(2, NUMBERS, _arithmetic("true_divide", floats=True)),
    "//": Operation(2, NUMBERS, _exact("floor_divide", elementwise.whole_division)),
    "%": Operation(2, NUMBERS, _exact("remainder", elementwise.whole_division)),
    "**": Operation(2, NUMBERS, _arithmetic("power", floats=True), nan_is_a_value=True),
    "negate": Operation(1, (*NUMBERS, "duration"), _exact("negative")),
    "abs": Operation(1, (*NUMBERS, "duration"), _exact("absolute")),
    "ceil": Operation(1, NUMBERS, _unary("ceil", leaves_integers=True)),
    "floor": Operation(1, NUMBERS, _unary("floor", leaves_integers=True)),
    "round": Operation(1, NUMBERS, _round),
    "log": Operation(1, NUMBERS, _unary("log", floats=True)),
    "log1p": Operation(1, NUMBERS, _unary("log1p", floats=True)),
    "exp": Operation(1, NUMBERS, _unary("exp", floats=True)),
    "sqrt": Operation(1, NUMBERS, _unary("sqrt", floats=True)),
    "clip below": Operation(2, (*NUMBERS, *TEMPORAL), _arithmetic("maximum")),
    "clip above": Operation(2, (*NUMBERS, *TEMPORAL), _arithmetic("minimum")),
    "==": Operation(2, (*_ORDERED, *STRINGS), _comparison("equal"), nan_is_a_value=True),
    "!=": Operation(2, (*_ORDERED, *STRINGS), _different, nan_is_a_value=True),
    "<": Operation(2, _ORDERED, _comparison("less"), nan_is_a_value=True),
    "<=": Operation(2, _ORDERED, _comparison("less_equal"), nan_is_a_value=True),
    ">": Operation(2, _ORDERED, _comparison("greater"), nan_is_a_value=True),
    ">=": Operation(2, _ORDERED, _comparison("greater_equal"), nan_is_a_value=True),
    "is_in": Operation(1, (*_ORDERED, *STRINGS), membership, nan_is_a_value=True),
    "&": Operation(2, ("bool",), _logic(False)),
    "|": Operation(2, ("bool",), _logic(True)),
    "^": Operation(2, ("bool",), _arithmetic("logical_xor")),
    "not": Operation(1, ("bool",), _unary("logical_not")),
    "cast": Operation(1, (*_ORDERED, "text", "null"), _cast, nan_is_a_value=True),
    "is_null": Operation(1, _ANY, lambda term: Term(pa.bool_(), elementwise.is_null, (term,)), nan_is_a_value=True),
    "fill_null": Operation(2, _ANY, _fill_null, nan_is_a_value=True),
    "when": Operation(3, _ANY, _when),
    "dt": Operation(1, ("instant", "time"), _calendar),
    "shift": Operation(1, _ANY, lambda term, rows: Term(term.type, rolling.shift, (term,), (rows,), rows)),
    "rolling": Operation(1, _PLAIN, _rolling),
}
