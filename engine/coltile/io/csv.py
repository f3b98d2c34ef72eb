"""Convert CSV files to Parquet through DuckDB, in file order and in bounded memory."""

import glob
import logging
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from coltile.errors import ArgumentError, ColtileWarning, ColumnNotFoundError, DataError
from coltile.extras import optional_module
from coltile.io.csv_types import Reading, audit_of, proposed
from coltile.io.files import Location, SourceFile, find_files, storage_errors
from coltile.io.parquet import Survey, survey
from coltile.io.text import plain_text
from coltile.limits import MAX_COLUMNS, check_limit, whole_number
from coltile.schema import Schema, require

_LOG = logging.getLogger("coltile")
_THREAD_BYTES = 128 << 20
"""What one of DuckDB's threads needs for its read buffers."""
_COLUMN_BYTES = 1 << 18
"""What DuckDB needs for each column's vectors, whatever the budget."""
_MOST_SNIFFER_BYTES = 2 << 30
_AUDIT_COLUMNS = 250
"""How many columns one query checks. DuckDB takes minutes to plan one over thousands."""
_BATCH_CELLS = 1 << 20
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
            raise ArgumentError(f"separator must be text such as ';', not {self.separator!r}")
        if self.decimal not in (".", ","):
            raise ArgumentError(f"decimal must be '.' or ',', not {self.decimal!r}")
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
            raise ArgumentError(f"encoding must be a name such as 'cp1252', not {self.encoding!r}") from error


class _File(NamedTuple):
    """A file whose dialect is known."""

    shown: str
    arguments: dict[str, Any]
    """With these, DuckDB's `read_csv` gives the text of columns c0, c1 and so on."""
    readings: dict[str, list[Reading]]

    def on(self, name_sql: Iterable[tuple[str, str]]) -> str:
        """A select list from SQL in terms of `v`, so that no column's name is ever part of a query."""
        places = {name: f"c{place}" for place, name in enumerate(self.readings)}
        return ", ".join(_of_column(sql, places[name]) for name, sql in name_sql)


def _of_column(sql: str, column: str) -> str:
    return _TEXT.sub(lambda match: column if match[0] == "v" else match[0], sql)


def csv_to_parquet(
    sources: Sequence[SourceFile], options: CsvOptions, kept: Schema, scratch: str, budget: int
) -> Survey:
    """Write all rows to one file in the folder `scratch`.

    `kept` is the schema of a store that the rows are to extend. Its types stand in for missing `options.types`.
    """
    duckdb = optional_module("duckdb", "csv")
    limit = max(budget, 2 * _THREAD_BYTES)
    config = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": os.path.join(scratch, "spill"),
        "memory_limit": f"{limit}B",
        "threads": min(limit // _THREAD_BYTES, os.cpu_count() or 1),
    }
    with duckdb.connect(config=config) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        files = []
        for number, source in enumerate([source for source in sources if source.size] or sources):
            text = plain_text(source.location, options.encoding, os.path.join(scratch, f"{number}.csv"))
            files.append(_sniff(connection, text, str(source.location), options, limit))
        connection.execute(f"SET memory_limit = '{limit + _COLUMN_BYTES * len(files[0].readings)}B'")
        readings = _choose(connection, files, options, kept)
        _LOG.info("CSV types: %s", ", ".join(f"{name!r} {reading.type}" for name, reading in readings.items()))
        path = os.path.join(scratch, "rows.parquet")
        with storage_errors("write", Location.of(path)):
            _write(connection, files, readings, path)
    for source in sources:
        source.check_unchanged()
    # Parquet has no unit of seconds, so the file does not have every type as it was asked for.
    return replace(survey(find_files(path)), types={name: reading.type for name, reading in readings.items()})


@contextmanager
def _csv_errors(shown: str) -> Iterator[None]:
    """Give DuckDB's finding, but not its advice, which names options of its own."""
    try:
        yield
    except (optional_module("duckdb", "csv").Error, pa.ArrowException) as error:
        lines = re.split("Possible|The search space|\n\n", str(error))[0].splitlines()
        finding = " ".join(line.strip()[: 100 if line.startswith("Original") else 300] for line in lines[:6])
        if "unicode" in finding:
            remedy = "Pass encoding=, such as 'cp1252' or 'utf-16'"
        elif "Out of Memory" in finding:
            remedy = "Pass a larger memory="
        else:
            remedy = "Check its quotes and that all lines end alike, or pass separator=, header= or skip_rows="
        raise DataError(f"cannot read {shown} as CSV: {finding.rstrip('.')}. {remedy}") from error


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


def _sniff(connection: Any, path: str, shown: str, options: CsvOptions, limit: int) -> _File:
    # A row that begins with "#" is data: DuckDB could take it for a comment and drop it.
    fixed = {"path": glob.escape(path), "comment": "", "nullstr": list({"", *options.null_values})}
    given = {"delim": options.separator, "header": options.header, "skip": options.skip_rows}
    arguments = fixed | {key: value for key, value in given.items() if value is not None}
    arguments |= {"decimal_separator": options.decimal, "sample_size": -1, "hive_partitioning": False}
    if not os.path.getsize(path):
        raise DataError(f"{shown} is empty")
    with _csv_errors(shown):
        found = _run_sniffer(connection, arguments, limit)
    separator, quote, escape = ("" if text == "(empty)" else text for text in found[:3])
    skipped, header, columns, *formats = found[3:]
    check_limit(f"columns in {shown}", len(columns), MAX_COLUMNS)
    _check_dialect(path, shown, options, separator, skipped, header, len(columns))
    dialect = {"delim": separator, "quote": quote, "escape": escape, "skip": skipped, "header": header}
    text = {f"c{place}": "VARCHAR" for place in range(len(columns))}
    return _File(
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
            _warn(
                f"the first {skipped:,} lines of {shown}, such as {min(notes)!r}, were skipped as notes. "
                f"Pass skip_rows={skipped} if they are, or skip_rows=0 if they are data"
            )
    if columns == 1 and options.separator is None:
        _warn(
            f"{shown} was read as one column, from {first!r} on. Pass separator=, such as ',' or ';': "
            "a row with too few or too many fields is then reported"
        )
    if not header and options.header is None:
        _warn(
            f"no header was found in {shown}, so {first!r} is its first row and the columns are numbered. "
            "Pass header=True if that line has the names, or header=False"
        )


def _warn(message: str) -> None:
    warnings.warn(message, ColtileWarning, stacklevel=2)


def _choose(connection: Any, files: Sequence[_File], options: CsvOptions, kept: Schema) -> dict[str, Reading]:
    names = files[0].readings.keys()
    for file in files:
        if odd := names ^ file.readings.keys():
            lacking = file if min(odd) in names else files[0]
            raise ColumnNotFoundError(f"{lacking.shown} lacks column {min(odd)!r}: import it on its own")
    for name in options.types:
        require(name, names)
    types = {name: type for name, type in kept.types.items() if type != pa.null() and name not in kept.bins}
    types |= options.types
    columns = {
        name: audit_of(name, [file.readings[name] for file in files], types.get(name), options.decimal)
        for name in names
    }
    aggregates = {name: audit.aggregates() for name, audit in columns.items()}
    order = list(names)
    for file, start in product(files, range(0, len(order), _AUDIT_COLUMNS)):
        block = order[start : start + _AUDIT_COLUMNS]
        select = file.on((name, sql) for name in block for sql in aggregates[name])
        with _csv_errors(file.shown):
            query = f"SELECT {select} FROM {_call('read_csv', file.arguments)}"
            results = iter(connection.execute(query, file.arguments).fetchall()[0])
        for name in block:
            columns[name].add(list(islice(results, len(aggregates[name]))), file.shown)
    readings = {}
    for name, audit in columns.items():
        readings[name], doubt = audit.verdict(options.null_values)
        if doubt:
            _warn(doubt)
    return readings


def _write(connection: Any, files: Sequence[_File], readings: Mapping[str, Reading], path: str) -> None:
    schema = pa.schema((name, reading.type) for name, reading in readings.items())
    labels = [name for name, reading in readings.items() if reading.type == pa.string()]
    with pq.ParquetWriter(path, schema, use_dictionary=labels, compression="lz4") as writer:
        for file in files:
            select = file.on((name, reading.sql) for name, reading in readings.items())
            with _csv_errors(file.shown):
                query = f"SELECT {select} FROM {_call('read_csv', file.arguments)}"
                result = connection.sql(query, params=file.arguments)
                for batch in result.to_arrow_reader(min(max(_BATCH_CELLS // len(schema), 2048), 1 << 16)):
                    arrays = [_cast(*pair, file.shown) for pair in zip(batch.columns, schema, strict=True)]
                    writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=schema))


def _cast(array: pa.Array, field: pa.Field, shown: str) -> pa.Array:
    try:
        cast = pa.nulls(len(array)) if field.type == pa.null() else array.cast(field.type)
        if field.type in (pa.float16(), pa.float32()):
            lost = array.filter(pc.not_equal(pc.is_inf(array), pc.is_inf(cast.cast(pa.float64()))))
            if len(lost):
                raise pa.ArrowInvalid(f"{lost[0].as_py():g} is too large")
    except pa.ArrowInvalid as error:
        raise DataError(f"column {field.name!r} of {shown} does not fit the type {field.type}: {error}") from error
    return cast
