"""Translate a threshold in raw units into the codes on its left, and find the rows that have them."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.columns.bundles import Member
from coltile.columns.column import Column
from coltile.errors import ArgumentError, ColumnTypeError, warn
from coltile.kernels import Array
from coltile.ops.deciding import inside_a_bin, value_codes_below
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import LABELS, kind_of
from coltile.types.scalars import ceiling, compared_as, equal_value, plain_value


def is_label_set(threshold: Any) -> bool:
    return isinstance(threshold, Iterable) and not isinstance(threshold, str | bytes)


def left_codes(
    name: str, feature: FeatureBins, threshold: Any, missing_left: bool, covered: bool
) -> NDArray[np.bool_]:
    """For each code, whether its rows go left. `covered` is as in `Lineage`."""
    if is_label_set(threshold) != feature.categorical:
        wanted = "categorical: split it by a set of labels" if feature.categorical else "numeric: give one value"
        raise ColumnTypeError(f"column {name!r} is {wanted}, not {threshold!r}")
    left = np.zeros(feature.num_codes, np.bool_)
    if feature.categorical:
        labels = [plain_value(label) for label in threshold]
        if unknown := [label for label in labels if not is_listed(feature, label)]:
            raise ArgumentError(f"{unknown[0]!r} is not among the categories of column {name!r}")
        if (whole := answers_by_groups(feature, labels, covered)) is None:
            raise ArgumentError(
                f"some of these labels share a code of column {name!r} with labels that are not among them: "
                f"see bins[{name!r}].groups"
            )
        left |= whole
    else:
        left[: _first_right_code(name, feature, plain_value(threshold), covered)] = True
    left[0] = missing_left
    _tell_of_hidden_values(name, feature, threshold, missing_left, covered)
    return left


def _tell_of_hidden_values(
    name: str, feature: FeatureBins, threshold: Any, missing_left: bool, covered: bool
) -> None:
    """Warn where code 0 takes values to the side on which they do not belong."""
    if feature.zero_as_missing:
        zeros_belong_left = not feature.categorical and compared_as(plain_value(threshold), feature.type) > 0
        if zeros_belong_left != missing_left:
            side = "left" if missing_left else "right"
            warn(f"column {name!r} was binned with zero_as_missing, so its zeros go {side} with its nulls")
    if feature.categorical and missing_left and not covered and not feature.other:
        warn(
            f"column {name!r} may have had labels that its bins lack, and those go left with its nulls: "
            "pass missing='right', or split before bin()"
        )


def _place(feature: FeatureBins, label: Any) -> int | None:
    """Among the listed labels."""
    points = feature.listed.points
    if kind_of(feature.type) not in LABELS:
        stored = equal_value(compared_as(label, feature.type), feature.type)
        places = [] if stored is None else np.flatnonzero(points == stored).tolist()
    elif isinstance(label, str | bytes):
        places = [pc.index(points.view(pa.large_binary()), pa.scalar(label, pa.large_binary())).as_py()]
    else:
        places = []
    return int(places[0]) if places and places[0] >= 0 else None


def is_listed(feature: FeatureBins, label: Any) -> bool:
    return _place(feature, label) is not None


def answers_by_groups(feature: FeatureBins, labels: Iterable[Any], covered: bool) -> NDArray[np.bool_] | None:
    """For each code, whether its labels are among these, or None if that differs within a code."""
    codes = feature.listed.codes
    found = {_place(feature, label) for label in labels}
    places = [place for place in found if place is not None]
    answers = np.zeros(feature.num_codes, np.bool_)
    answers[codes[places]] = True
    divides_other = feature.other and not covered and (answers[feature.other] or None in found)
    return None if divides_other or answers[codes].sum() > len(places) else answers


def _first_right_code(name: str, feature: FeatureBins, threshold: Any, covered: bool) -> int:
    number = compared_as(threshold, feature.type)
    if number != number:
        raise ArgumentError(f"the threshold for column {name!r} is NaN")
    if (stored := ceiling(number, feature.type)) is None:
        return feature.num_codes
    if stored == ceiling(-math.inf, feature.type):
        return 1
    for candidates, value in _spellings(feature, stored):
        if len(matches := np.flatnonzero(candidates == value)):
            return int(matches[0]) + 2
    if feature.values is None:
        raise inside_a_bin(name, feature, threshold, feature.shown_edges())
    if not covered:
        warn_of_other_values(name)
    return 1 + value_codes_below(feature, threshold)


def warn_of_other_values(name: str) -> None:
    warn(
        f"the bins of column {name!r} are not known to have been fitted on these rows, so a value that they have "
        "not seen is taken for the fitted one in its bin: do this before bin(), or compare with an edge"
    )


def _spellings(feature: FeatureBins, stored: Any) -> Collection[tuple[NDArray[Any], Any]]:
    """The ways in which a threshold can name an edge: exactly, as displayed, or as the float32 it rounds to."""
    points = feature.points
    spellings = [(points, stored)]
    with np.errstate(over="ignore"):
        if points.dtype.kind == "f":
            spellings.append((feature.shown_edges(), stored))
        if not np.can_cast(points.dtype, np.float32):
            before = np.nextafter(points, -np.inf) if points.dtype.kind == "f" else points - 1
            narrow = points.astype(np.float32)
            on_boundary = before.astype(np.float32) < narrow
            if float(stored) == stored:
                spellings.append((np.where(on_boundary, narrow.astype(np.float64), np.nan), float(stored)))
    return spellings


def rows_with_codes(name: str, entry: Column | Member, wanted: NDArray[np.bool_]) -> Array:
    """A mask of the rows whose code is wanted. A bundled feature is looked up by its stored values."""
    if isinstance(entry, Column):
        return entry.look_up(wanted, False)
    low, high, offset, commonest = entry.bundle.slots[name]
    table = np.full(entry.bundle.num_values, wanted[commonest])
    table[low : high + 1] = wanted[offset : offset + high + 1 - low]
    return entry.column.look_up(table, False)
