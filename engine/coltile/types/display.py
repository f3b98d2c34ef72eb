"""The text and HTML forms of coltile's objects. Users' names and values stay text in both."""

import builtins
import html
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from coltile.types.scalars import texts
from coltile.types.text import plural, printable

_SHOWN_ROWS = 30
_OWN_TABLES: WeakValueDictionary[int, pa.Table] = WeakValueDictionary()
_BARS = " ▁▂▃▄▅▆▇█"


class Summary(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Iterable[Sequence[object]]
    """Only the first few are ever made."""
    row_count: int


def sparkline(counts: Any, width: int = 20) -> str:
    """Counts as at most `width` bars, each the mean of some neighbours. Only a zero is left blank."""
    if not len(counts):
        return ""
    means = np.array([run.mean() for run in np.array_split(counts, min(width, len(counts)))])
    return "".join(_BARS[level] for level in np.ceil(8 * means / (means.max() or 1)).astype(int))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines whose cells stand in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def cell_text(value: object) -> str:
    """A value of a table, as it is shown."""
    return "null" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


class Displayed:
    """Gives a class both forms from one summary, which must start no job."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def _table(self) -> tuple[str, list[list[str]], str]:
        summary = self._summary()
        rows = [list(map(printable, row)) for row in (summary.header, *islice(summary.rows, _SHOWN_ROWS))]
        hidden = summary.row_count - _SHOWN_ROWS
        return summary.title, rows, f"… and {hidden:,} more" if hidden > 0 else ""

    def __repr__(self) -> str:
        title, rows, more = self._table()
        return "\n  ".join(filter(None, [title, *aligned(rows), more]))

    def _repr_html_(self) -> str:
        title, (header, *rows), more = self._table()

        def line(tag: str, cells: Sequence[str]) -> str:
            # The class keeps a notebook from setting text between dollar signs as mathematics.
            opening = f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align: left; white-space: pre">'
            return "<tr>" + "".join(f"{opening}{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        if more:
            rows.append([more])
        body = "".join(line("td", row) for row in rows)
        return (
            f"<div><strong>{html.escape(title)}</strong>"
            f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table></div>"
        )


class _Rows(Displayed):
    def __init__(self, table: pa.Table) -> None:
        self._rows = table

    def _summary(self) -> Summary:
        table = self._rows
        rows = zip(*map(_cells, table.slice(0, _SHOWN_ROWS).columns), strict=True)
        title = f"pyarrow.Table of {plural(table.num_rows, 'row')} and {plural(table.num_columns, 'column')}"
        return Summary(title, table.column_names, rows, table.num_rows)


def _cells(column: pa.ChunkedArray) -> list[str]:
    # Python's times have no nanoseconds, and fewer years.
    values = texts(column.combine_chunks()) if pa.types.is_temporal(column.type) else column.to_pylist()
    return list(map(cell_text, values))


def for_display(table: pa.Table) -> pa.Table:
    """The same table, which Python's prompt, IPython and notebooks then show as rows, and other tables as before.

    pyarrow makes no instance of a subclass, and takes no stand-in, so `print` keeps its own form.
    """
    _OWN_TABLES[id(table)] = table
    if (ipython := sys.modules.get("IPython")) is None or (shell := ipython.get_ipython()) is None:
        if hasattr(sys, "ps1") and sys.displayhook is sys.__displayhook__:
            sys.displayhook = _show_at_prompt
        return table
    for mime_type, function in ("text/plain", _print_table), ("text/html", _table_html):
        formatter = shell.display_formatter.formatters[mime_type]
        if pa.Table not in formatter:
            formatter.for_type(pa.Table, function)
    return table


def _show_at_prompt(value: object) -> None:
    if id(value) in _OWN_TABLES:
        sys.__displayhook__(_Rows(value))
        vars(builtins)["_"] = value
    else:
        sys.__displayhook__(value)


def _print_table(table: pa.Table, printer: Any, _is_cycle: bool) -> None:
    printer.text(repr(_Rows(table) if id(table) in _OWN_TABLES else table))


def _table_html(table: pa.Table) -> str | None:
    return _Rows(table)._repr_html_() if id(table) in _OWN_TABLES else None


def shown_once(figure: Any) -> Any:
    """A notebook shows a cell's value, and then every figure that pyplot still has open."""
    if "inline" in sys.modules["matplotlib.pyplot"].get_backend():
        figure._repr_mimebundle_ = partial(_close, figure)
    return figure


def _close(figure: Any, **_: Any) -> dict[str, Any]:
    sys.modules["matplotlib.pyplot"].close(figure)
    return {}
