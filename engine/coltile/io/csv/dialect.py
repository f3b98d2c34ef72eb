"""How a CSV file is cut into rows and fields: what the user says of it, and what DuckDB's sniffer finds."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from coltile.errors import ArgumentError, DataError, warn
from coltile.errors.extras import optional_module
from coltile.errors.remedies import Message, Remedy, must_be
from coltile.io.csv.column_types import Reading, proposed
from coltile.types.limits import MAX_COLUMNS, check_limit, whole_number

_LOG = logging.getLogger("coltile")
_MOST_SNIFFER_BYTES = 2 << 30
_TEXT = re.compile(r"'(?:[^']|'')*'|\bv\b")


@dataclass(frozen=True)
class CsvOptions:
    """The options of `import_csv`. None leaves the choice to DuckDB."""

    separator: str | None
    decimal: str
    header: bool | None
    skip_rows: int | None
    encoding: str
    null_values: tuple[str, ...]
    types: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            raise ArgumentError(must_be("separator", "text such as ';'", self.separator))
        if self.decimal not in (".", ","):
            raise ArgumentError(must_be("decimal", "'.' or ','", self.decimal))
        if self.header is not None and not isinstance(self.header, bool):
            raise ArgumentError(f"header must be True, False or None, not {self.header!r}")
        if self.skip_rows is not None:
            whole_number("skip_rows", self.skip_rows, 0)
        if not all(isinstance(value, str) for value in self.null_values):
            raise ArgumentError(f"null_values must be strings, not {self.null_values!r}")
        if not isinstance(self.types, Mapping):
            raise ArgumentError(f"types must map column names to types, not {self.types!r}")
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError) as error:
            raise ArgumentError(must_be("encoding", "a name such as 'cp1252'", self.encoding)) from error


class CsvFile(NamedTuple):
    """A file whose dialect is known."""

    shown: str
    arguments: dict[str, Any]
    """With these, DuckDB's `read_csv` gives the text of columns c0, c1 and so on."""
    readings: dict[str, list[Reading]]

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
        if "unicode" in finding:
            remedy = Message("Pass ", Remedy("encoding"), ", such as 'cp1252' or 'utf-16'")
        elif "Out of Memory" in finding:
            remedy = Message("Pass a larger ", Remedy("memory"))
        else:
            options = Message(Remedy("separator"), ", ", Remedy("header"), " or ", Remedy("skip_rows"))
            remedy = Message("Check its quotes and that all lines end alike, or pass ", options)
        raise DataError(Message(f"cannot read {shown} as CSV: {finding.rstrip('.')}. ", remedy)) from error


def _call(function: str, arguments: Mapping[str, Any]) -> str:
    return f"{function}($path, {', '.join(f'{key} = ${key}' for key in arguments if key != 'path')})"


def _run_sniffer(connection: Any, arguments: dict[str, Any], limit: int) -> Any:
    duckdb = optional_module("duckdb", "csv")
    fields = "Delimiter, Quote, Escape, SkipRows, HasHeader, Columns, DateFormat, TimestampFormat"
    connection.execute(f"SET memory_limit = '{limit}B'")
    try:
        return connection.execute(f"SELECT {fields} FROM {_call('sniff_csv', arguments)}", arguments).fetchall()[0]
    except duckdb.OutOfMemoryException:
        # Each column needs its share, and how many there are is not known yet.
        if limit >= _MOST_SNIFFER_BYTES:
            raise
        return _run_sniffer(connection, arguments, 2 * limit)
    except duckdb.InvalidInputException as error:
        if "unicode" in str(error) or "ignore_errors" in arguments:
            raise
        # The sniffer does not say which line is at fault. The strict read that follows does.
        return _run_sniffer(connection, arguments | {"ignore_errors": True}, limit)


def sniff(connection: Any, path: str, shown: str, options: CsvOptions, limit: int) -> CsvFile:
    # A row that begins with "#" is data: DuckDB could take it for a comment and drop it.
    fixed = {"path": glob.escape(path), "comment": "", "nullstr": list({"", *options.null_values})}
    given = {"delim": options.separator, "header": options.header, "skip": options.skip_rows}
    arguments = fixed | {key: value for key, value in given.items() if value is not None}
    arguments |= {"decimal_separator": options.decimal, "sample_size": -1, "hive_partitioning": False}
    if not os.path.getsize(path):
        raise DataError(f"{shown} is empty")
    with csv_errors(shown):
        found = _run_sniffer(connection, arguments, limit)
    separator, quote, escape = ("" if text == "(empty)" else text for text in found[:3])
    skipped, header, columns, *formats = found[3:]
    check_limit(f"columns in {shown}", len(columns), MAX_COLUMNS)
    _check_dialect(path, shown, options, separator, skipped, header, len(columns))
    dialect = {"delim": separator, "quote": quote, "escape": escape, "skip": skipped, "header": header}
    text = {f"c{place}": "VARCHAR" for place in range(len(columns))}
    return CsvFile(
        shown,
        fixed | dialect | {"columns": text, "auto_detect": False, "hive_partitioning": False},
        {c["name"]: proposed(c["type"], [f for f in formats if f], options.decimal) for c in columns},
    )


def _check_dialect(
    path: str, shown: str, options: CsvOptions, separator: str, skipped: int, header: bool, columns: int
) -> None:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = (line.strip()[:80] for line in file)
        notes = {line for line in islice(lines, skipped) if separator in line.strip(separator)}
        first = next(lines, "")
    if skipped and options.skip_rows is None:
        _LOG.info("Skipped the first %d lines of %s", skipped, shown)
        if notes:
            found = f"the first {skipped:,} lines of {shown}, such as {min(notes)!r}, were skipped as notes"
            as_notes, as_data = Remedy("skip_rows", skipped), Remedy("skip_rows", 0)
            warn(Message(found, ". Pass ", as_notes, " if they are, or ", as_data, " if they are data"))
    if columns == 1 and options.separator is None:
        found = f"{shown} was read as one column, from {first!r} on"
        effect = "a row with too few or too many fields is then reported"
        warn(Message(found, ". Pass ", Remedy("separator"), f", such as ',' or ';': {effect}"))
    if not header and options.header is None:
        found = f"no header was found in {shown}, so {first!r} is its first row and the columns are numbered"
        as_names, as_data = Remedy("header", True), Remedy("header", False)
        warn(Message(found, ". Pass ", as_names, " if that line has the names, or ", as_data))
