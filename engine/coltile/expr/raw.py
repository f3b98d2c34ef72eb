"""The values of a binned column whose raw form is gone: what its codes can tell, and what they cannot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.errors import ArgumentError
from coltile.expr import elementwise
from coltile.expr.operations import comparison_with, membership
from coltile.expr.terms import Term
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import STRINGS, arrow_type, kind_of, storage_dtype
from coltile.types.lineage import Lineage
from coltile.types.scalars import ceiling, compared_as, equal_value, exact, exact_literal

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Binned:
    """An operand that is a binned column. The operation that takes it decides what it needs of the values.

    Code 0 reads as null, though it can also hide zeros, and categories that the bins lack. That is harmless
    for a test that is false for them in a place where `null_is_false`, and is refused anywhere else.
    """

    name: str
    feature: FeatureBins
    lineage: Lineage

    @property
    def type(self) -> pa.DataType:
        return self.feature.value_type

    def codes(self) -> Term:
        return Term(arrow_type(self.feature.dtype), Batch.column, (), (self.name,))

    def is_null(self) -> Term:
        return Term(pa.bool_(), elementwise.is_missing_code, (self._codes(missing_matters=True),))

    def values(self, missing_matters: bool = True) -> Term:
        """The categories of a categorical feature, or the fitted values of a discrete one."""
        if not self.feature.tells_values(self.lineage):
            raise self._untold()
        options = self.feature.points if self.feature.categorical else self.feature.values, self.type
        return Term(self.type, elementwise.uncoded, (self._codes(missing_matters),), options)

    def compared(self, ufunc: str, value: Any, null_is_false: bool) -> Term:
        """``ufunc(column, value)``."""
        if ufunc == "equal":
            return self.is_in([value], null_is_false)
        missing_matters = not null_is_false or self.feature.categorical or self._true_of_zero(ufunc, value)
        if (answers := self._by_edges(ufunc, value)) is not None:
            return self._by_code(answers, missing_matters)
        self._check_decided(value)
        return comparison_with(self.values(missing_matters), ufunc, value)

    def is_in(self, values: Sequence[Any], null_is_false: bool) -> Term:
        # This refuses values of the wrong type.
        membership(Term(self.type, Batch.column), values)
        missing_matters = not null_is_false or self._may_be_hidden(values)
        if self.feature.categorical:
            if (answers := _answers_by_groups(self.feature, values, self.lineage.covered)) is None:
                raise self._untold()
            return self._by_code(answers, missing_matters)
        answers = np.zeros(self.feature.num_codes, np.bool_)
        for value in values:
            if (equal := self._by_edges("equal", value)) is None:
                self._check_decided(value)
                return membership(self.values(missing_matters), values)
            answers |= equal
        return self._by_code(answers, missing_matters)

    def _by_code(self, answers: Flags, missing_matters: bool) -> Term:
        return Term(pa.bool_(), elementwise.by_code, (self._codes(missing_matters),), (answers,))

    def _by_edges(self, ufunc: str, value: Any) -> Flags | None:
        if self.feature.categorical or kind_of(self.type) == "null":
            return None
        answers = _answers_by_edges(self.feature, ufunc, value)
        if self.lineage.retyped:
            # Nothing is known of the values between two of the bins' own, so only an edge itself decides.
            return answers if ufunc in ("less", "greater_equal") and self._is_edge(value) else None
        return answers

    def _is_edge(self, value: Any) -> bool:
        number = exact_literal(value, self.type)
        return any(exact(edge, self.type) == number for edge in self.feature.points.tolist())

    def _true_of_zero(self, ufunc: str, value: Any) -> bool:
        """Whether the test holds for a zero that hides among the missing values."""
        if not self.feature.zero_as_missing:
            return False
        return bool(getattr(np, ufunc)(0.0, float(compared_as(value, self.type))))

    def _may_be_hidden(self, values: Sequence[Any]) -> bool:
        """Whether a row with one of these values may have the missing code."""
        if any(self._true_of_zero("equal", value) for value in values):
            return True
        return self._hides_categories and _may_be_unlisted(self.feature, values, self.lineage.late_from)

    @property
    def _hides_categories(self) -> bool:
        return self.feature.unlisted_are_missing and not self.lineage.covered

    def _codes(self, missing_matters: bool) -> Term:
        """`missing_matters` if the result would be wrong for a value that hides in the missing code."""
        if missing_matters and self.feature.zero_as_missing:
            raise self._refusal("was binned with zero_as_missing, so its zeros cannot be told from its nulls")
        codes = self.codes()
        if missing_matters and self._hides_categories:
            refusal = self._refusal("has rows with the missing code, which may stand for values that its bins lack")
            return Term(codes.type, elementwise.never_missing, (codes,), (str(refusal),))
        return codes

    def _check_decided(self, threshold: Any) -> None:
        """Of a comparison that the edges do not decide."""
        if not self.feature.categorical and not self.feature.tells_values(self.lineage):
            edges = " and ".join(map(str, _nearest_edges(self.feature, threshold)))
            nearest = f"the nearest edges are {edges}, to compare with by < or >=" if edges else "it has no edges"
            raise self._refusal(f"is binned, and threshold {threshold} lies inside a bin ({nearest})")

    def _untold(self) -> ArgumentError:
        if self.feature.categorical:
            told = "is_null() and tests for all the listed categories of a code"
            return self._refusal(f"is binned, and several categories share a code, so it has only {told}")
        told = "is_null() and comparisons with its edges"
        if self.feature.values is None:
            return self._refusal(f"is binned, and its bins each hold a range of values, so it has only {told}")
        return self._refusal(f"is binned, and may have values that its bins lack, so it has only {told}")

    def _refusal(self, cause: str) -> ArgumentError:
        return ArgumentError(
            f"column {self.name!r} {cause}: keep an unbinned copy of it when you save, "
            f"or use col({self.name!r}).codes() if the codes are meant"
        )


def _answers_by_edges(feature: FeatureBins, ufunc: str, value: Any) -> Flags | None:
    """The result of ``ufunc(x, value)`` for each code of a numeric feature, or None if it differs inside a bin.

    The answer for code 0 is False.
    """
    number = compared_as(value, feature.type)
    if number != number:
        return np.zeros(feature.num_codes, np.bool_)
    least_reaching = ceiling(number, feature.type)
    attainable = equal_value(number, feature.type) is not None
    least_above = _following(least_reaching, feature.type) if attainable else least_reaching
    reaching, above = _first_code(feature, least_reaching), _first_code(feature, least_above)
    if ufunc == "equal" and not attainable:
        reaching = above = 1
    end = feature.num_codes
    start, stop = {
        "less": (1, reaching),
        "less_equal": (1, above),
        "equal": (reaching, above),
        "greater_equal": (reaching, end),
        "greater": (above, end),
    }[ufunc]
    if start is None or stop is None:
        return None
    answers = np.zeros(end, np.bool_)
    answers[start:stop] = True
    return answers


def _following(stored: Any, type: pa.DataType) -> Any:
    """The next stored value of a type, or None after the last."""
    dtype = storage_dtype(type)
    if dtype.kind != "f":
        return ceiling(exact(stored, type) + Fraction(exact(1, type)), type)
    with np.errstate(over="ignore"):
        return None if stored == math.inf else float(np.nextafter(dtype.type(stored), dtype.type(math.inf)))


def _first_code(feature: FeatureBins, stored: Any) -> int | None:
    """The code at which the values from `stored` on begin, or None if that is inside a bin."""
    if stored is None:
        return feature.num_codes
    if stored == ceiling(-math.inf, feature.type):
        return 1
    matches = np.flatnonzero(feature.points == feature.points.dtype.type(stored))
    return int(matches[0]) + 2 if len(matches) else None


def _nearest_edges(feature: FeatureBins, value: Any) -> NDArray[Any]:
    """The two edges around a value, or the last two on its side. Floats have all their digits, to be typed."""
    edges = feature.edges.astype(np.float64) if kind_of(feature.type) == "float" else feature.edges
    stored = ceiling(compared_as(value, feature.type), feature.type)
    place = (
        len(edges) if stored is None else int(np.searchsorted(feature.points, feature.points.dtype.type(stored)))
    )
    return np.asarray(edges[max(min(place - 1, len(edges) - 2), 0) :][:2])


def _positions(feature: FeatureBins, values: Sequence[Any]) -> list[int | None]:
    points = feature.listed.points
    if kind_of(feature.type) in STRINGS:
        return list(pc.index_in(pa.array(values, pa.large_binary()), points.view(pa.large_binary())).to_pylist())
    known = {point: place for place, point in enumerate(points.tolist())}
    return [known.get(equal_value(compared_as(value, feature.type), feature.type)) for value in values]


def _may_be_unlisted(feature: FeatureBins, values: Sequence[Any], late_from: int | None) -> bool:
    """Whether some rows with one of these values may have been binned as unseen. `late_from` is as in `Lineage`."""
    sure = math.inf if late_from is None else late_from
    return any(place is None or place >= sure for place in _positions(feature, values))


def _answers_by_groups(feature: FeatureBins, values: Sequence[Any], covered: bool) -> Flags | None:
    """For each code, whether its categories are among the values, or None if that differs within a code."""
    codes, found = feature.listed.codes, set(_positions(feature, values))
    positions = [place for place in found if place is not None]
    answers = np.zeros(feature.num_codes, np.bool_)
    answers[codes[positions]] = True
    divides_other = feature.other and not covered and (answers[feature.other] or None in found)
    return None if divides_other or answers[codes].sum() > len(positions) else answers
