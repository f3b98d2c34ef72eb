"""Draw histograms over the raw values that their codes stand for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.bins import FeatureBins
from coltile.display import printable
from coltile.dtypes import TEMPORAL, TICKS_PER_SECOND, kind_of, time_unit
from coltile.errors import ArgumentError
from coltile.extras import optional_module
from tileplan import ceil_div

_PANELS_ACROSS = 3
_SHOWN_CATEGORIES = 20
_DRAWABLE_SECONDS = np.array(["0002-01-01", "9999-01-01"], "M8[s]").astype(np.float64)


def plot_histograms(panels: Mapping[str, tuple[FeatureBins, NDArray[Any]]], quantity: str) -> Any:
    """A figure with a panel for each feature's totals by code. Users' text is never set as mathematics."""
    if not panels:
        raise ArgumentError("there is no column to plot")
    pyplot = optional_module("matplotlib.pyplot", "plot")
    across, down = min(len(panels), _PANELS_ACROSS), ceil_div(len(panels), _PANELS_ACROSS)
    figure = pyplot.figure(figsize=(4.2 * across, 3 * down), layout="constrained")
    for place, (name, (bins, totals)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place)
        draw = _draw_categories if bins.categorical else _draw_numbers
        axes.set_ylabel(printable(quantity) + draw(axes, bins, totals[1:]), parse_math=False)
        axes.set_title(printable(name) + f" (missing: {totals[0]:,.10g})" * bool(totals[0]), parse_math=False)
    return figure


def _draw_categories(axes: Any, bins: FeatureBins, totals: NDArray[Any]) -> str:
    shown = np.sort(np.argsort(-np.abs(totals), kind="stable")[:_SHOWN_CATEGORIES])
    axes.bar(np.arange(len(shown)), totals[shown])
    labels = [printable(label, 16) for label in bins.categories[shown]]
    axes.set_xticks(np.arange(len(shown)), labels, rotation=90, parse_math=False)
    return "" if len(shown) == len(totals) else f", largest {len(shown)} of {len(totals):,}"


def _draw_numbers(axes: Any, bins: FeatureBins, totals: NDArray[Any]) -> str:
    """Bins hold near-equal rows, so it is the total for each unit of width that shows the shape."""
    edges = bins.points.astype(np.float64)
    drawable = np.abs(edges) < np.finfo(np.float32).max
    finite = edges[drawable] if drawable.any() else np.zeros(1)
    # The outer bins have no end, and are drawn as wide as their neighbours.
    first, last = np.diff(finite)[[0, -1]] if len(finite) > 1 else (1.0, 1.0)
    fences = np.concatenate([[finite[0] - first], finite, [finite[-1] + last]])
    places = np.searchsorted(finite, np.concatenate([[-np.inf], edges]), side="right")
    heights = np.bincount(places, totals, len(finite) + 1) / np.maximum(
        np.diff(fences), np.spacing(np.abs(fences[1:]))
    )
    unit = time_unit(bins.type) if kind_of(bins.type) in TEMPORAL else "unit"
    if kind_of(bins.type) == "instant":
        seconds = np.clip(fences / float(TICKS_PER_SECOND[unit]), *_DRAWABLE_SECONDS)
        fences = (1e6 * seconds).astype(np.int64).astype("M8[us]")
        # A margin would reach past the years that Matplotlib can draw.
        axes.margins(x=0)
        axes.tick_params(axis="x", labelrotation=30)
    axes.fill_between(fences, np.append(heights, heights[-1]), step="post", linewidth=0.5, color="C0")
    return f" per {unit}"
