"""Hand a checked CSV file to DuckDB, whose sniffer finds the header and proposes the types."""

import glob
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from coltile.errors import DataError, warn
from coltile.errors.extras import optional_module
from coltile.errors.remedies import Message, Remedy
from coltile.io.csv.column_types import Reading, proposed
from coltile.io.csv.options import CsvOptions
from coltile.io.csv.scanning import Table
from coltile.types.limits import MAX_COLUMNS, check_limit

_MOST_SNIFFER_BYTES = 2 << 30
_TEXT = re.compile(r"'(?:[^']|'')*'|\bv\b")
_LIKE_A_VALUE = re.compile(r"[-+]?\.?\d[-+\d.,:/ eTZ]*")
_NEW_LINES = {"\n": r"\n", "\r\n": r"\r\n", "\r": r"\r"}


class CsvFile(NamedTuple):
    """A file whose dialect is known."""

    shown: str
    arguments: dict[str, Any]
    """With these, DuckDB's `read_csv` gives the text of columns c0, c1 and so on."""
    readings: dict[str, list[Reading]]
    rows: int
    header_doubt: Message | None
    """What to warn of unless something else shows that the first line has the names."""

    def query(self, name_sql: Iterable[tuple[str, str]]) -> str:
        """A query over the file from SQL in terms of `v`, so that no column's name is ever part of one."""
        places = {name: f"c{place}" for place, name in enumerate(self.readings)}
        select = ", ".join(_of_column(sql, places[name]) for name, sql in name_sql)
        return f"SELECT {select} FROM {_call('read_csv', self.arguments)}"


def _of_column(sql: str, column: str) -> str:
    return _TEXT.sub(lambda match: column if match[0] == "v" else match[0], sql)


@contextmanager
def csv_errors(shown: str) -> Iterator[None]:
    """Give DuckDB's finding, but not its advice, which names options of its own."""
    try:
        yield
    except (optional_module("duckdb", "csv").Error, pa.ArrowException) as error:
        lines = re.split("Possible|The search space|\n\n", str(error))[0].splitlines()
        finding = " ".join(line.strip()[: 100 if line.startswith("Original") else 300] for line in lines[:6])
        if "Out of Memory" in finding:
            remedy = Message("Pass a larger ", Remedy("memory"))
        else:
            options = Message(Remedy("separator"), ", ", Remedy("quote"), " or ", Remedy("skip_rows"))
            remedy = Message("Check its quotes, or pass ", options)
        raise DataError(Message(f"cannot read {shown} as CSV: {finding.rstrip('.')}. ", remedy)) from error


def _call(function: str, arguments: Mapping[str, Any]) -> str:
    return f"{function}($path, {', '.join(f'{key} = ${key}' for key in arguments if key != 'path')})"


def _run_sniffer(connection: Any, arguments: dict[str, Any], limit: int) -> Any:
    fields = "HasHeader, Columns, DateFormat, TimestampFormat"
    connection.execute(f"SET memory_limit = '{limit}B'")
    try:
        return connection.execute(f"SELECT {fields} FROM {_call('sniff_csv', arguments)}", arguments).fetchall()[0]
    except optional_module("duckdb", "csv").OutOfMemoryException:
        # Each column needs its share, and DuckDB does not say how much.
        if limit >= _MOST_SNIFFER_BYTES:
            raise
        return _run_sniffer(connection, arguments, 2 * limit)


def sniff(connection: Any, table: Table, shown: str, options: CsvOptions, limit: int) -> CsvFile:
    """Find the header and propose the types, and warn of all that is in doubt about the file's lines."""
    syntax, width = table.guess.syntax, table.guess.width
    check_limit(f"columns in {shown}", width, MAX_COLUMNS)
    fixed = {
        "path": glob.escape(table.path),
        "delim": syntax.separator,
        "quote": syntax.quote,
        "escape": syntax.escape,
        "new_line": _NEW_LINES[table.ending],
        "skip": 0,
        # A row that begins with "#" is data: DuckDB could take it for a comment and drop it.
        "comment": "",
        "nullstr": list({"", *options.null_values}),
        "hive_partitioning": False,
    }
    given = {} if options.header is None else {"header": options.header}
    with csv_errors(shown):
        arguments = fixed | given | {"decimal_separator": options.decimal, "sample_size": -1}
        header, columns, *formats = _run_sniffer(connection, arguments, limit)
    if len(columns) != width:
        raise DataError(f"cannot read {shown} as CSV: DuckDB finds {len(columns):,} of its {width:,} columns")
    for doubt in (*table.doubts, *_header_doubts(table, shown, options, header)):
        warn(doubt)
    text = {f"c{place}": "VARCHAR" for place in range(width)}
    guessed = header and options.header is None and table.records > 1
    return CsvFile(
        shown,
        fixed | {"header": header, "columns": text, "auto_detect": False},
        {c["name"]: proposed(c["type"], [f for f in formats if f], options.decimal) for c in columns},
        table.records - header,
        _unproven_header(table, shown, columns) if guessed else None,
    )


def _header_doubts(table: Table, shown: str, options: CsvOptions, header: bool) -> Iterator[Message]:
    if not header and options.header is None:
        found = (
            f"no header was found in {shown}, so {table.first.shown} is its first row and the columns are numbered"
        )
        yield Message(
            found, ". Pass ", Remedy("header", True), " if that line has the names, or ", Remedy("header", False)
        )
    if header and table.repeats:
        found = f"the header of {shown} comes again ({table.repeats}), and was kept as a row there"
        yield Message(found, ". If it was joined from several files, import those instead")


def _unproven_header(table: Table, shown: str, columns: list[dict[str, str]]) -> Message | None:
    """A header shows by having words above numbers or times. Without that, DuckDB assumes one."""
    typed = [column["name"] for column in columns if column["type"] != "VARCHAR"]
    if 2 * sum(bool(_LIKE_A_VALUE.fullmatch(name)) for name in typed) < len(typed):
        return None
    found = f"{table.first.shown} was taken for the header of {shown}, though it looks like the rows"
    as_names, as_data = Remedy("header", True), Remedy("header", False)
    lower = Message(Remedy("skip_rows"), " if the names are further down")
    return Message(found, ". Pass ", as_names, " if it has the names, ", as_data, " if it is a row, or ", lower)
