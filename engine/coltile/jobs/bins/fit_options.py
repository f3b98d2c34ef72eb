"""Check the arguments of `fit_bins` against a schema."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from coltile.binning.fitting.edges import stored_edges
from coltile.errors import ArgumentError, must_be
from coltile.limits import MAX_BINS, whole_number
from coltile.types.dtypes import STRINGS, kind_of, label_type, value_type
from coltile.types.schema import Schema, as_names

DEFAULT_BINS = 255


def chosen_edges(schema: Schema, edges: Any, categorical: Collection[str]) -> dict[str, NDArray[Any]]:
    if edges is None:
        return {}
    if not isinstance(edges, Mapping):
        raise ArgumentError(must_be("edges", "a dict from columns to their edges", edges))
    for name in as_names(edges):
        schema.type_of(name)
        if name in categorical:
            raise ArgumentError(f"{name!r} is in both `categorical` and `edges`")
    return {name: stored_edges(name, given, value_type(schema.types[name])) for name, given in edges.items()}


def columns_to_fit(
    schema: Schema, columns: str | Iterable[str] | None, categorical: Collection[str], with_edges: Collection[str]
) -> Sequence[str]:
    """Those that are named or have edges, or else all that are not binned yet."""
    names = [name for name in schema.types if name not in schema.bins] if columns is None else as_names(columns)
    names = list(dict.fromkeys([*names, *with_edges]))
    for name in (*names, *categorical):
        schema.type_of(name)
    if strays := set(categorical).difference(names):
        raise ArgumentError(f"{min(strays)!r} is in `categorical` but not among the columns to fit")
    if not names:
        raise ArgumentError("there is no column to fit bins for")
    return names


def numeric_limits(
    schema: Schema, names: Sequence[str], max_bins: Any, categorical: Collection[str], with_edges: Collection[str]
) -> dict[str, int]:
    """The most bins for each numeric feature. Those with edges are fitted only to learn their range."""
    numeric = [name for name in names if name not in categorical and label_type(schema.types[name]) is None]
    if not isinstance(max_bins, Mapping):
        limits = dict.fromkeys(numeric, whole_number("max_bins", max_bins, 2, MAX_BINS))
        return limits | dict.fromkeys(with_edges, DEFAULT_BINS)
    limits = dict.fromkeys([*numeric, *with_edges], DEFAULT_BINS)
    for name in as_names(max_bins):
        schema.type_of(name)
        if name in with_edges or name not in limits:
            reason = "has edges" if name in with_edges else "is categorical" if name in names else "is not fitted"
            raise ArgumentError(f"{name!r} is in `max_bins`, but {reason}")
        limits[name] = whole_number("max_bins", max_bins[name], 2, MAX_BINS)
    return limits


def check_options_apply(
    schema: Schema, names: Sequence[str], numeric: Collection[str], other: bool, zeros: bool
) -> None:
    """Refuse an option that none of the columns has a use for."""
    if other and len(numeric) == len(names):
        raise ArgumentError("other=True is for categorical features, and there is none: name some in `categorical`")
    if zeros and all(kind_of(schema.types[name]) in STRINGS for name in names):
        raise ArgumentError("zero_as_missing=True is for numbers and times, and all these columns are text")
