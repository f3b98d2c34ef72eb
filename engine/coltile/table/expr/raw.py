"""A binned column in raw units: what its codes can tell, and what they cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.errors import ArgumentError, warn
from coltile.ops import elementwise
from coltile.ops.deciding import Flags, answers_by_edges, inside_a_bin
from coltile.ops.splitting import answers_by_groups, is_listed, warn_of_other_values
from coltile.table.batch import Batch
from coltile.table.expr.literals import comparison_with, membership
from coltile.table.expr.terms import Term
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import arrow_type, kind_of
from coltile.types.lineage import Lineage
from coltile.types.scalars import compared_as, exact, exact_literal

_RAW_FIRST = "do this before bin(), or keep an unbinned copy of the column"


@dataclass(frozen=True)
class Binned:
    """An operand that is a binned column. The operation that takes it decides what it needs of the values.

    Code 0 reads as null, though it can also hide zeros, NaN and labels that the bins lack. That is harmless
    for a test that is false for them in a place where `null_is_false`, and is told anywhere else.
    """

    name: str
    feature: FeatureBins
    lineage: Lineage
    bare: bool = False
    """Whether the user left out both `.raw()` and `.codes()`."""

    @property
    def type(self) -> pa.DataType:
        return self.feature.type

    def codes(self) -> Term:
        if self.bare:
            spelled = f"col({self.name!r})"
            warn(
                f"column {self.name!r} is binned, so {spelled} stands for its codes and not for its values: "
                f"write {spelled}.raw() for raw units, or {spelled}.codes() if the codes are meant"
            )
        return Term(arrow_type(self.feature.dtype), Batch.column, (), (self.name,))

    def _stored(self) -> Term:
        return replace(self, bare=False).codes()

    def is_null(self) -> Term:
        self._check_missing_is_null()
        return Term(pa.bool_(), elementwise.is_missing_code, (self._stored(),))

    def values(self) -> Term:
        """The labels of a categorical feature, or the fitted values of a discrete one."""
        values = self._uncoded()
        self._check_missing_is_null()
        return values

    def compared(self, ufunc: str, value: Any, null_is_false: bool) -> Term:
        """``ufunc(column, value)``."""
        if ufunc == "equal":
            return self.is_in([value], null_is_false)
        if (answers := self._by_edges(ufunc, value)) is not None:
            term = Term(pa.bool_(), elementwise.by_code, (self._stored(),), (answers,))
        else:
            term = comparison_with(self._uncoded(value), ufunc, value)
        if not null_is_false or self._true_of_zero(ufunc, value) or self.feature.categorical:
            self._check_missing_is_null(nan_matters=not null_is_false)
        return term

    def is_in(self, values: Sequence[Any], null_is_false: bool) -> Term:
        each = [self._by_edges("equal", value) for value in values]
        undecided = [value for value, answers in zip(values, each, strict=True) if answers is None]
        decided = [answers for answers in each if answers is not None]
        if self.feature.merges_labels:
            term = self._in_groups(values)
        elif undecided or self.feature.categorical:
            term = membership(self._uncoded(*undecided[:1]), values)
        else:
            answers = np.logical_or.reduce([np.zeros(self.feature.num_codes, np.bool_), *decided])
            term = Term(pa.bool_(), elementwise.by_code, (self._stored(),), (answers,))
        lacks_one = self.feature.categorical and not all(is_listed(self.feature, value) for value in values)
        if not null_is_false or lacks_one or any(self._true_of_zero("equal", value) for value in values):
            self._check_missing_is_null(nan_matters=not null_is_false)
        return term

    def _in_groups(self, labels: Sequence[Any]) -> Term:
        # This refuses labels of the wrong type.
        membership(Term(self.type, Batch.column), labels)
        if (answers := answers_by_groups(self.feature, labels, self.lineage.covered)) is None:
            raise self._shared_code()
        return Term(pa.bool_(), elementwise.by_code, (self._stored(),), (answers,))

    def _shared_code(self) -> ArgumentError:
        return ArgumentError(
            f"several labels share a code of column {self.name!r}, so in raw units it has only is_null() and tests "
            f"for all the listed labels of a code: {_RAW_FIRST}"
        )

    def _by_edges(self, ufunc: str, value: Any) -> Flags | None:
        if self.feature.categorical or kind_of(self.type) == "null":
            return None
        if self.lineage.retyped:
            # Nothing is known of the values between two of the bins' own, so only an edge itself decides.
            is_edge = (answers := answers_by_edges(self.feature, ufunc, value)) is not None and self._is_edge(value)
            return answers if is_edge and ufunc in ("less", "greater_equal") else None
        return answers_by_edges(self.feature, ufunc, value)

    def _is_edge(self, value: Any) -> bool:
        number = exact_literal(value, self.type)
        return any(exact(edge, self.type) == number for edge in self.feature.points.tolist())

    def _true_of_zero(self, ufunc: str, value: Any) -> bool:
        """Whether the test holds for a zero that hides among the missing values."""
        if not self.feature.zero_as_missing:
            return False
        return bool(getattr(np, ufunc)(0.0, float(compared_as(value, self.type))))

    def _uncoded(self, *threshold: Any) -> Term:
        """`threshold` is the value that the edges did not decide, if that is why the values are needed."""
        feature = self.feature
        if feature.shared is not None or (feature.other and not self.lineage.covered):
            raise self._shared_code()
        points = feature.points if feature.categorical else feature.values
        if points is None and threshold:
            # Python's floats print with all their digits, so an edge that is named can be typed.
            edges = feature.edges.astype(np.float64) if kind_of(self.type) == "float" else feature.edges
            raise inside_a_bin(self.name, feature, threshold[0], edges, ", to compare with by < or >=")
        if points is None:
            raise ArgumentError(
                f"the bins of column {self.name!r} each hold a range of values, so in raw units it has only "
                f"is_null() and comparisons with its edges: {_RAW_FIRST}"
            )
        if not feature.categorical and not self.lineage.covered:
            warn_of_other_values(self.name)
        return Term(self.type, elementwise.uncoded, (self._stored(),), (points, self.type))

    def _check_missing_is_null(self, nan_matters: bool = True) -> None:
        """Tell of what else the missing code stands for, in an operation whose result depends on that."""
        if self.feature.zero_as_missing:
            raise ArgumentError(
                f"column {self.name!r} was binned with zero_as_missing, so its zeros cannot be told from its "
                f"nulls: use col({self.name!r}).codes() == 0 for both, or {_RAW_FIRST}"
            )
        loses_labels = (self.feature.categorical and not self.feature.other) or kind_of(self.type) == "null"
        if loses_labels and not self.lineage.covered:
            warn(
                f"column {self.name!r} may have had labels that its bins lack, and those count as null here: "
                f"{_RAW_FIRST}"
            )
        elif self.lineage.had_nan and nan_matters:
            warn(f"column {self.name!r} had NaN before it was binned, and those count as null here: {_RAW_FIRST}")
