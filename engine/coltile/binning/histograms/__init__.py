"""The result of `histogram`: counts and weight sums for each code of each feature, their drift, and their plots."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.coercion import narrows
from coltile.binning.histograms.counting import Cells, spans_of
from coltile.binning.merging import Limits, merged
from coltile.binning.names import bin_names, point_at
from coltile.errors import ArgumentError, ColumnNotFoundError, ColumnTypeError, must_be, optional_module
from coltile.limits import whole_number
from coltile.types.bins import Bins, FeatureBins
from coltile.types.display import Displayed, Summary, shown_once, sparkline
from coltile.types.dtypes import TEMPORAL, TICKS_PER_SECOND, kind_of, time_unit
from coltile.types.lineage import ROUNDED, Lineage
from coltile.types.schema import Schema, as_names, require
from coltile.types.text import plural, printable
from tileplan import ceil_div

Floats = NDArray[np.float64]
_HALF_A_ROW = 0.5
_MOST_MERGED_BINS = 128
_TIED_ROWS = 10

_PANELS_ACROSS = 3
_SHOWN_CATEGORIES = 20
_DRAWABLE_SECONDS = np.array(["0002-01-01", "9999-01-01"], "M8[s]").astype(np.float64)


class _CategoryAxis(NamedTuple):
    names: NDArray[Any]


class _EdgeAxis(NamedTuple):
    values: NDArray[np.float64]
    unit: str
    ticks_per_second: float | None
    """Given for instants, which are drawn as dates."""


@dataclass(frozen=True, eq=False)
class FeatureHistogram:
    """Host arrays indexed by code, so that item 0 is for the missing rows."""

    bins: FeatureBins
    counts: NDArray[np.int64]
    sums: Mapping[str, NDArray[np.float64]]

    @property
    def missing_share(self) -> float:
        return float(self.counts[0] / max(self.counts.sum(), 1))


class Histogram(Displayed, Mapping[str, FeatureHistogram]):
    """The histograms of several features, by column name."""

    def __init__(self, schema: Schema, weights: Sequence[str], cells: Cells, labels: Collection[str]) -> None:
        """`schema` has just the features. `labels` are the weights that were 0 or 1 in every row."""
        self._schema, self._weights, self._labels, bins = schema, weights, labels, schema.bins
        counts, sums = cells[:, 0].astype(np.int64), np.ascontiguousarray(cells[:, 1:].T)
        spans = [slice(span.start, span.stop) for span in spans_of([f.num_codes for f in bins.values()])]
        self._features = {
            name: FeatureHistogram(feature, counts[span], dict(zip(weights, sums[:, span], strict=True)))
            for (name, feature), span in zip(bins.items(), spans, strict=True)
        }

    def __getitem__(self, name: str) -> FeatureHistogram:
        require(name, self._features)
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def _summary(self) -> Summary:
        first = next(iter(self._features.values()))
        title = f"Histogram of {plural(len(self), 'column')} over {plural(int(first.counts.sum()), 'row')}"
        rows = (
            (name, len(h.counts) - 1, f"{h.missing_share:.1%}", sparkline(h.counts[1:]), ", ".join(h.sums))
            for name, h in self._features.items()
        )
        return Summary(title, ("column", "bins", "missing", "rows by bin", "weights"), rows, len(self))

    def table(self, name: str) -> pa.Table:
        """A row for each code: its `bin` as text, its `label` or `lower` and `upper` edge, its count and sums."""
        found = self[name]
        bins, codes = found.bins, np.arange(len(found.counts))
        names = ["missing", *bin_names(bins, codes[1:], self._schema.lineage_of(name))]
        if bins.categorical:
            has_one_category = np.bincount(bins.listed.codes, minlength=len(codes)) + (codes == bins.other) == 1
            points = {"label": point_at(bins, bins.points, np.where(has_one_category, codes - 1, -1))}
        else:
            points = {
                end: point_at(bins, bins.points, codes - shift) for end, shift in (("lower", 2), ("upper", 1))
            }
        sums = {f"sum_{weight}": values for weight, values in found.sums.items()}
        return pa.table(
            {"code": codes, "bin": pa.array(names, pa.string()), **points, "count": found.counts, **sums}
        )

    def _check_label(self, label: str) -> None:
        """Refuse a weight whose sums are not counts of events, or that leaves nothing to tell apart."""
        if label not in self._weights:
            raise ColumnNotFoundError(f"this histogram has no sums of {label!r}: make it with weights={label!r}")
        if label not in self._labels:
            raise ArgumentError(
                f"the label {label!r} must be 0 or 1, or a boolean, in every row: filter out its nulls, "
                "or make it with a comparison"
            )
        first = next(iter(self._features.values()))
        if first.sums[label].sum() in (0, first.counts.sum()):
            raise ArgumentError(f"the label {label!r} must have both events and non-events")

    def woe(self, label: str) -> pa.Table:
        """For each code of each feature: its rows, events, weight of evidence and part of the information value.

        `label` is a weight that is 0 or 1. The weight of evidence is ln(share of non-events / share of events).
        A code with only one of the two gets half a row more of each.
        """
        self._check_label(label)
        tables = []
        for name, found in self._features.items():
            rows, events = found.counts, found.sums[label].astype(np.int64)
            woe, iv = weights_of_evidence(rows, events)
            keys = {"feature": pa.repeat(name, len(rows)), "code": np.arange(len(rows))}
            tables.append(pa.table({**keys, "rows": rows, "events": events, "woe": woe, "iv": iv}))
        return pa.concat_tables(tables).combine_chunks()

    def merge_bins(self, label: str, *, max_bins: int = 8, min_share: float = 0.05, monotone: bool = False) -> Bins:
        """For each feature, the unions of its bins that have the greatest information value for a 0/1 weight.

        Each has both outcomes and at least `min_share` of all rows; the missing code stays apart. With `monotone`,
        a numeric feature's event rate only rises or only falls. `bin` recodes binned rows to the result.
        """
        self._check_label(label)
        if not isinstance(min_share, Real) or not 0 <= float(min_share) <= 1:
            raise ArgumentError(must_be("min_share", "a number from 0 to 1", min_share))
        rows = int(next(iter(self._features.values())).counts.sum())
        # The share as it was written: 0.07 of 100 rows is 7, though its float is a little more.
        least_rows = math.ceil(Fraction(str(min_share)) * rows)
        limits = Limits(whole_number("max_bins", max_bins, 2, _MOST_MERGED_BINS), least_rows, bool(monotone))
        return Bins(
            {
                name: merged(found.bins, found.counts, found.sums[label].astype(np.int64), limits)
                for name, found in self._features.items()
            },
            self._schema.recipes,
        )

    def drift(self, other: "Histogram") -> pa.Table:
        """The population stability index of each feature that both have, worst first, and both missing shares.

        `noise` is about what the index would be for two samples of one population, and the order is by what
        is left above it. Values that the bins lack count apart from the others of their code.
        The bins must be the same, or the categories of one must extend the other's.
        """
        if not isinstance(other, Histogram):
            raise ColumnTypeError(f"drift() takes another Histogram, not {type(other).__name__}")
        if not (names := [name for name in self if name in other]):
            raise ArgumentError("the two histograms have no column in common")
        if not self[names[0]].counts.any() or not other[names[0]].counts.any():
            raise ArgumentError("one of the two histograms has no rows")
        records: list[dict[str, Any]] = []
        for name in names:
            psi, noise = stability_index(*self._aligned(other, name))
            shares = {"missing": self[name].missing_share, "other_missing": other[name].missing_share}
            records.append({"feature": name, "psi": psi, **shares, "noise": noise})
        return pa.Table.from_pylist(sorted(records, key=lambda record: record["noise"] - record["psi"]))

    def _aligned(self, other: "Histogram", name: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Both counts over the same cells, in either order: the codes, and what the bins have folded into them."""
        shorter, longer = sorted((self, other), key=lambda each: len(each[name].counts))
        if not longer[name].bins.extends(shorter[name].bins):
            raise ColumnTypeError(f"column {name!r} has other bins in each histogram: bin both with the same Bins")
        few, many = shorter._cells(name), longer._cells(name)
        if shorter._schema.lineage_of(name).covered:
            few = np.pad(few, ((0, 0), (0, many.shape[1] - few.shape[1])))
        else:
            # The shorter bins may have met the later categories, and folded them into the missing code.
            many, later_rows = many[:, : few.shape[1]], many[:, few.shape[1] :].sum()
            many[1, 0] += later_rows
        if any(each._may_be_narrowed(name) for each in (self, other)):
            few, many = (_joined_as_float32(cells, self[name].bins) for cells in (few, many))
        is_counted = all(each._schema.lineage_of(name).folded is not None for each in (self, other))
        is_counted &= shorter[name].bins.fitted_alike(longer[name].bins)
        # Beside a value that few rows have, another sample of the same population has other values.
        is_apart = is_counted & (np.maximum(few[0], many[0]) >= _TIED_ROWS)
        first, second = (np.where(is_apart, each, [each.sum(axis=0), 0 * each[1]]).ravel() for each in (few, many))
        return first, second

    def _may_be_narrowed(self, name: str) -> bool:
        """Whether float32 rows may have met the fitted values of a float64. A store forgets their type."""
        bins, lineage = self[name].bins, self._schema.lineage_of(name)
        return bins.values is not None and lineage.retyped and narrows(bins, lineage.raw_type or pa.float32())

    def _cells(self, name: str) -> NDArray[np.int64]:
        """By code, the rows that the bins have a place for, and those that they have folded away."""
        counts, folded = self[name].counts, np.zeros_like(self[name].counts)
        for code, rows in (self._schema.lineage_of(name).folded or {}).items():
            if code != ROUNDED:
                folded[code] = rows
        return np.stack([counts - folded, folded])

    def plot(self, columns: str | Iterable[str] | None = None, *, weight: str | None = None) -> Any:
        """A Matplotlib figure of the counts, or of a weight's sums, over raw units: by default for 12 columns."""
        features = {name: self[name] for name in (list(self)[:12] if columns is None else as_names(columns))}
        if weight is not None:
            require(weight, next(iter(self._features.values())).sums)
        panels = {
            name: (_axis(h.bins), h.counts if weight is None else h.sums[weight]) for name, h in features.items()
        }
        return plot_histograms(panels, "rows" if weight is None else weight)


def _joined_as_float32(cells: NDArray[np.int64], bins: FeatureBins) -> NDArray[np.int64]:
    """With one cell for the codes of values that are one float32, as 0.3 and 0.1 + 0.2 are."""
    with np.errstate(over="ignore"):
        _, firsts, sizes = np.unique(np.asarray(bins.values, np.float32), return_index=True, return_counts=True)
    joined = np.add.reduceat(cells, np.append(0, firsts + 1), axis=1)
    is_shared = np.append(False, sizes > 1)
    return np.where(is_shared, [joined.sum(axis=0), 0 * joined[1]], joined)


def _axis(bins: FeatureBins) -> _CategoryAxis | _EdgeAxis:
    if bins.categorical:
        return _CategoryAxis(np.array(bin_names(bins, np.arange(1, bins.num_codes), Lineage()), object))
    kind = kind_of(bins.type)
    unit = time_unit(bins.type) if kind in TEMPORAL else "unit"
    return _EdgeAxis(
        bins.points.astype(np.float64), unit, float(TICKS_PER_SECOND[unit]) if kind == "instant" else None
    )


def weights_of_evidence(rows: NDArray[Any], events: NDArray[Any]) -> tuple[Floats, Floats]:
    """Each code's ln(share of non-events / share of events), and its part of the information value.

    A code with only one of the two gets half a row more of each, and one without rows gets 0.
    """
    others = rows - events
    padding = _HALF_A_ROW * ((events == 0) | (others == 0))
    of_others, of_events = (others + padding) / others.sum(), (events + padding) / events.sum()
    woe = np.where(rows > 0, np.log(of_others / of_events), 0.0)
    return woe, np.where(rows > 0, (of_others - of_events) * woe, 0.0)


def stability_index(first: NDArray[Any], second: NDArray[Any]) -> tuple[float, float]:
    """The population stability index of two sets of counts, and about what chance alone would give it.

    Where one side has no row it counts as half a row, but never as a greater share than the other side's:
    a small sample says nothing by lacking a rare code.
    """
    used = (first > 0) | (second > 0)
    rows = first.sum(), second.sum()
    a, b = first[used] / rows[0], second[used] / rows[1]
    a, b = (
        np.where(a, a, np.minimum(_HALF_A_ROW / rows[0], b)),
        np.where(b, b, np.minimum(_HALF_A_ROW / rows[1], a)),
    )
    return float(((a - b) * np.log(a / b)).sum()), float((len(a) - 1) * (1 / rows[0] + 1 / rows[1]))


def plot_histograms(panels: Mapping[str, tuple[_CategoryAxis | _EdgeAxis, NDArray[Any]]], quantity: str) -> Any:
    """A figure with a panel for each feature's totals by code. Users' text is never set as mathematics."""
    if not panels:
        raise ArgumentError("there is no column to plot")
    pyplot = optional_module("matplotlib.pyplot", "plot")
    across, down = min(len(panels), _PANELS_ACROSS), ceil_div(len(panels), _PANELS_ACROSS)
    figure = pyplot.figure(figsize=(4.2 * across, 3 * down), layout="constrained")
    for place, (name, (bins, totals)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place)
        if isinstance(bins, _CategoryAxis):
            note = _draw_categories(axes, bins, totals[1:])
        else:
            note = _draw_numbers(axes, bins, totals[1:])
        missing = f" (missing: {totals[0]:,.10g})" if totals[0] else ""
        axes.set_ylabel(printable(quantity) + note, parse_math=False)
        axes.set_title(printable(name) + missing, parse_math=False)
    return shown_once(figure)


def _draw_categories(axes: Any, bins: _CategoryAxis, totals: NDArray[Any]) -> str:
    shown = np.sort(np.argsort(-np.abs(totals), kind="stable")[:_SHOWN_CATEGORIES])
    axes.bar(np.arange(len(shown)), totals[shown])
    names = [printable(name, 16) for name in bins.names[shown]]
    axes.set_xticks(np.arange(len(shown)), names, rotation=90, parse_math=False)
    return "" if len(shown) == len(totals) else f", largest {len(shown)} of {len(totals):,}"


def _draw_numbers(axes: Any, bins: _EdgeAxis, totals: NDArray[Any]) -> str:
    """Bins hold near-equal rows, so it is the total for each unit of width that shows the shape."""
    edges = bins.values
    drawable = np.abs(edges) < np.finfo(np.float32).max
    finite = edges[drawable] if drawable.any() else np.zeros(1)
    # The outer bins have no end, and are drawn as wide as their neighbours.
    first, last = np.diff(finite)[[0, -1]] if len(finite) > 1 else (1.0, 1.0)
    fences = np.concatenate([[finite[0] - first], finite, [finite[-1] + last]])
    places = np.searchsorted(finite, np.concatenate([[-np.inf], edges]), side="right")
    heights = np.bincount(places, totals, len(finite) + 1) / np.maximum(
        np.diff(fences), np.spacing(np.abs(fences[1:]))
    )
    if bins.ticks_per_second is not None:
        seconds = np.clip(fences / bins.ticks_per_second, *_DRAWABLE_SECONDS)
        fences = (1e6 * seconds).astype(np.int64).astype("M8[us]")
        # A margin would reach past the years that Matplotlib can draw.
        axes.margins(x=0)
        axes.tick_params(axis="x", labelrotation=30)
    axes.fill_between(fences, np.append(heights, heights[-1]), step="post", linewidth=0.5, color="C0")
    return f" per {bins.unit}"
