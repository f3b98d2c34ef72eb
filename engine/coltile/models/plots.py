"""Draw a model's importances and its learning curve. Users' text is never set as mathematics."""

from typing import Any

import pyarrow as pa

from coltile.errors import ArgumentError, optional_module
from coltile.models.file import History
from coltile.types.display import shown_once
from coltile.types.text import printable

_SHOWN_FEATURES = 20


def plot_importance(table: pa.Table, quantity: str) -> Any:
    shown = table.slice(0, _SHOWN_FEATURES).to_pydict()
    places = range(len(shown["feature"]))
    pyplot = optional_module("matplotlib.pyplot", "plot")
    figure, axes = pyplot.subplots(figsize=(6, 1 + 0.3 * len(places)), layout="constrained")
    axes.barh(places, shown["importance"])
    axes.set_yticks(places, [printable(name, 30) for name in shown["feature"]], parse_math=False)
    axes.set_ylim(len(places) - 0.5, -0.5)
    note = "" if len(places) == len(table) else f", largest {len(places)} of {len(table):,}"
    axes.set_xlabel(quantity + note, parse_math=False)
    return shown_once(figure)


def plot_learning_curve(history: History) -> Any:
    """A panel for each metric, with a line for each evaluation set."""
    if not (metrics := list(dict.fromkeys(name for curves in history.values() for name in curves))):
        raise ArgumentError("this model has no learning curve: train it with evals")
    pyplot = optional_module("matplotlib.pyplot", "plot")
    size = 4.6 * len(metrics), 3.2
    figure, (panels,) = pyplot.subplots(1, len(metrics), figsize=size, layout="constrained", squeeze=False)
    for axes, metric in zip(panels, metrics, strict=True):
        curves = {name: each[metric] for name, each in history.items() if metric in each}
        lines = [axes.plot(range(1, len(values) + 1), values)[0] for values in curves.values()]
        for text in axes.legend(lines, [printable(name, 30) for name in curves]).get_texts():
            text.set_parse_math(False)
        axes.locator_params(axis="x", integer=True)
        axes.set_xlabel("round")
        axes.set_ylabel(printable(metric), parse_math=False)
    return shown_once(figure)
