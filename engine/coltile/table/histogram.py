"""The result of `histogram`: counts and weight sums for each code of each feature."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.errors import ColumnTypeError
from coltile.ops.histogram import Cells, spans_of
from coltile.present.display import Displayed, Summary, sparkline
from coltile.present.plots import Categories, Edges, plot_histograms
from coltile.present.text import plural
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import TEMPORAL, TICKS_PER_SECOND, kind_of, time_unit
from coltile.types.schema import Schema, as_names, require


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

    def __init__(self, bins: Mapping[str, FeatureBins], weights: Sequence[str], cells: Cells) -> None:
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

    def plot(self, columns: str | Iterable[str] | None = None, *, weight: str | None = None) -> Any:
        """A Matplotlib figure of the counts, or of a weight's sums, over raw units: by default for 12 columns."""
        features = {name: self[name] for name in (list(self)[:12] if columns is None else as_names(columns))}
        if weight is not None:
            require(weight, next(iter(self._features.values())).sums)
        panels = {
            name: (_axis(h.bins), h.counts if weight is None else h.sums[weight]) for name, h in features.items()
        }
        return plot_histograms(panels, "rows" if weight is None else weight)


def _axis(bins: FeatureBins) -> Categories | Edges:
    if bins.categorical:
        return Categories(bins.categories)
    kind = kind_of(bins.type)
    unit = time_unit(bins.type) if kind in TEMPORAL else "unit"
    return Edges(bins.points.astype(np.float64), unit, float(TICKS_PER_SECOND[unit]) if kind == "instant" else None)


def histogram_inputs(
    schema: Schema, columns: str | Iterable[str] | None, weights: str | Iterable[str]
) -> tuple[dict[str, FeatureBins], tuple[str, ...]]:
    """The features and the weight columns that the arguments of `histogram` name."""
    names, weights = tuple(schema.bins) if columns is None else as_names(columns), as_names(weights)
    if not names:
        raise ColumnTypeError("a histogram needs a binned column: call bin() first")
    for name in weights:
        if kind_of(schema.type_of(name)) not in ("bool", "int", "float") or name in schema.bins:
            held = "codes" if name in schema.bins else schema.types[name]
            raise ColumnTypeError(f"weight column {name!r} holds {held}: a weight must be a column of raw numbers")
    return {name: schema.bins_of(name) for name in names}, weights
