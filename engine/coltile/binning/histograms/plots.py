"""Draw histograms over the raw values that their codes stand for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.errors import ArgumentError, optional_module
from coltile.types.display import shown_once
from coltile.types.text import printable
from tileplan import ceil_div

_PANELS_ACROSS = 3
_SHOWN_CATEGORIES = 20
_DRAWABLE_SECONDS = np.array(["0002-01-01", "9999-01-01"], "M8[s]").astype(np.float64)


class Categories(NamedTuple):
    labels: NDArray[Any]


class Edges(NamedTuple):
    values: NDArray[np.float64]
    unit: str
    ticks_per_second: float | None
    """Given for instants, which are drawn as dates."""


def plot_histograms(panels: Mapping[str, tuple[Categories | Edges, NDArray[Any]]], quantity: str) -> Any:
    """A figure with a panel for each feature's totals by code. Users' text is never set as mathematics."""
    if not panels:
        raise ArgumentError("there is no column to plot")
    pyplot = optional_module("matplotlib.pyplot", "plot")
    across, down = min(len(panels), _PANELS_ACROSS), ceil_div(len(panels), _PANELS_ACROSS)
    figure = pyplot.figure(figsize=(4.2 * across, 3 * down), layout="constrained")
    for place, (name, (bins, totals)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place)
        if isinstance(bins, Categories):
            note = _draw_categories(axes, bins, totals[1:])
        else:
            note = _draw_numbers(axes, bins, totals[1:])
        missing = f" (missing: {totals[0]:,.10g})" if totals[0] else ""
        axes.set_ylabel(printable(quantity) + note, parse_math=False)
        axes.set_title(printable(name) + missing, parse_math=False)
    return shown_once(figure)


def _draw_categories(axes: Any, bins: Categories, totals: NDArray[Any]) -> str:
    shown = np.sort(np.argsort(-np.abs(totals), kind="stable")[:_SHOWN_CATEGORIES])
    axes.bar(np.arange(len(shown)), totals[shown])
    labels = [printable(label, 16) for label in bins.labels[shown]]
    axes.set_xticks(np.arange(len(shown)), labels, rotation=90, parse_math=False)
    return "" if len(shown) == len(totals) else f", largest {len(shown)} of {len(totals):,}"


def _draw_numbers(axes: Any, bins: Edges, totals: NDArray[Any]) -> str:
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
