"""Convert CSV files to Parquet through DuckDB, in file order and in bounded memory."""

import codecs
import glob
import io
import logging
import lzma
import os
import re
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.utils import infer_compression

from coltile.errors import ArgumentError, ColtileWarning, ColumnNotFoundError, DataError
from coltile.extras import optional_module
from coltile.io.csv_types import Reading, audits, proposed
from coltile.io.files import Location, SourceFile, storage_errors
from coltile.limits import MAX_COLUMNS, check_limit, whole_number
from coltile.schema import require

_LOG = logging.getLogger("coltile")
_THREAD_BYTES = 128 << 20
"""What one of DuckDB's threads needs for its read buffers."""
_COLUMN_BYTES = 1 << 18
"""What DuckDB needs for each column's vectors, whatever the budget."""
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
    sources: Sequence[SourceFile], options: CsvOptions, kept: Mapping[str, pa.DataType], scratch: str, budget: int
) -> str:
    """Write all rows to one file in the folder `scratch`, and return its path.

    `kept` has the types of a store that the rows are to extend, which stand in for missing `options.types`.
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
        files = [
            _sniff(connection, _plain_text(source, options.encoding, f"{scratch}/{number}.csv"), source, options)
            for number, source in enumerate([source for source in sources if source.size] or sources)
        ]
        connection.execute(f"SET memory_limit = '{limit + _COLUMN_BYTES * len(files[0].readings)}B'")
        readings = _choose(connection, files, options, kept)
        _LOG.info("CSV types: %s", ", ".join(f"{name!r} {reading.type}" for name, reading in readings.items()))
        path = os.path.join(scratch, "rows.parquet")
        with storage_errors("write", Location.of(path)):
            _write(connection, files, readings, path)
    for source in sources:
        source.check_unchanged()
    return path


def _plain_text(source: SourceFile, encoding: str, copy: str) -> str:
    """The path of the file as local, uncompressed UTF-8, which DuckDB reads without any extension."""
    location = source.location
    zstd = location.path.endswith(".zst")
    compression = None if zstd else infer_compression(location.path)
    if location.local and not (zstd or compression) and codecs.lookup(encoding).name == "utf-8":
        return location.path
    with storage_errors("read", location), open(copy, "w", encoding="utf-8", newline="") as target:
        try:
            with location.fs.open(location.path, "rb", compression=compression) as raw:
                stream = pa.CompressedInputStream(raw, "zstd") if zstd else raw
                shutil.copyfileobj(io.TextIOWrapper(stream, encoding, newline=""), target)
        except UnicodeError as error:
            raise DataError(f"{location} is not {encoding} ({error}): pass the right encoding=") from error
        except (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{location} is damaged: {error}") from error
    return copy


@contextmanager
def _csv_errors(shown: str) -> Iterator[None]:
    """Give DuckDB's finding, but not its advice, which names options of its own."""
    try:
        yield
    except (optional_module("duckdb", "csv").Error, pa.ArrowException) as error:
        finding = " ".join(re.split("Possible|The search space|\n\n", str(error))[0].split())[:400]
        remedy = "pass encoding=, such as 'cp1252' or 'utf-16'" if "unicode" in finding else None
        raise DataError(
            f"cannot read {shown} as CSV: {finding} To mend it, "
            f"{remedy or 'correct the file or pass separator=, header=, skip_rows= or types='}"
        ) from error


def _call(function: str, arguments: Mapping[str, Any]) -> str:
    return f"{function}($path, {', '.join(f'{key} = ${key}' for key in arguments if key != 'path')})"


def _sniff(connection: Any, path: str, source: SourceFile, options: CsvOptions) -> _File:
    shown = str(source.location)
    # A row that begins with "#" is data: DuckDB could take it for a comment and drop it.
    fixed = {"path": glob.escape(path), "comment": "", "nullstr": list({"", *options.null_values})}
    given = {"delim": options.separator, "header": options.header, "skip": options.skip_rows}
    arguments = fixed | {key: value for key, value in given.items() if value is not None}
    arguments |= {"decimal_separator": options.decimal, "sample_size": -1, "hive_partitioning": False}
    query = "SELECT Delimiter, Quote, Escape, SkipRows, HasHeader, Columns, DateFormat, TimestampFormat FROM "
    if not os.path.getsize(path):
        raise DataError(f"{shown} is empty")
    with _csv_errors(shown):
        try:
            found = connection.execute(query + _call("sniff_csv", arguments), arguments).fetchall()[0]
        except optional_module("duckdb", "csv").InvalidInputException as error:
            if "unicode" in str(error):
                raise
            # The sniffer does not say which line is at fault. The strict read that follows does.
            arguments["ignore_errors"] = True
            found = connection.execute(query + _call("sniff_csv", arguments), arguments).fetchall()[0]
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


def _choose(
    connection: Any, files: Sequence[_File], options: CsvOptions, kept: Mapping[str, pa.DataType]
) -> dict[str, Reading]:
    names = files[0].readings.keys()
    for file in files:
        if odd := names ^ file.readings.keys():
            lacking = file if min(odd) in names else files[0]
            raise ColumnNotFoundError(f"{lacking.shown} lacks column {min(odd)!r}: import it on its own")
    for name in options.types:
        require(name, names)
    types = {name: type for name, type in kept.items() if type != pa.null()} | dict(options.types)
    found = {name: [reading for file in files for reading in file.readings[name]] for name in names}
    columns = audits(found, types, options.decimal)
    aggregates = {name: audit.aggregates() for name, audit in columns.items()}
    for file in files:
        select = file.on((name, sql) for name, each in aggregates.items() for sql in each)
        with _csv_errors(file.shown):
            query = f"SELECT {select} FROM {_call('read_csv', file.arguments)}"
            results = iter(connection.execute(query, file.arguments).fetchall()[0])
        for name, audit in columns.items():
            audit.add(list(islice(results, len(aggregates[name]))), file.shown)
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
        return pa.nulls(len(array)) if field.type == pa.null() else array.cast(field.type)
    except pa.ArrowInvalid as error:
        raise DataError(f"column {field.name!r} of {shown} does not fit the type {field.type}: {error}") from error
