"""Literals in expressions: the type that one takes, and exact comparisons with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from coltile.columns.arrow import decoded, single_column
from coltile.columns.batch import Batch
from coltile.errors import ColumnTypeError
from coltile.expr import elementwise
from coltile.expr.terms import Term
from coltile.types.dtypes import LABELS, TEMPORAL, is_ordered, kind_of, storage_dtype, value_type
from coltile.types.scalars import as_scalar, ceiling, compared_as, equal_value, exact_literal, narrowed


class Literal(NamedTuple):
    value: Any

    @property
    def type(self) -> pa.DataType:
        """A Python integer of any size can be compared with a column, or take a float column's type."""
        return pa.int64() if type(self.value) is int else as_scalar(self.value).type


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
    if pa.types.is_dictionary(term.type) and kind_of(term.type) not in LABELS:
        return Term(value_type(term.type), decoded, (term,))
    return term


def comparison_with(term: Term, ufunc: str, value: Any) -> Term:
    """Compare in the column's own type, whatever the literal's range, fraction or time unit."""
    if ufunc == "equal" and kind_of(term.type) in LABELS:
        return membership(term, [value])
    if kind_of(term.type) in LABELS:
        _as_labels(term, [value])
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
    if kind_of(term.type) in LABELS:
        return Term(pa.bool_(), elementwise.in_labels, (term,), (_as_labels(term, values),))
    stored = {equal_value(compared_as(value, term.type), term.type) for value in values} - {None}
    if not stored:
        return Term(pa.bool_(), elementwise.always, (term,), (False,))
    return Term(pa.bool_(), elementwise.in_numbers, (term,), (np.array(sorted(stored), storage_dtype(term.type)),))


def _as_labels(term: Term, values: Sequence[Any]) -> pa.Array:
    for value in values:
        if not isinstance(value, str | bytes):
            raise ColumnTypeError(f"{value!r} cannot be compared with values of type {term.type}")
    return pa.array(values, pa.large_binary())
