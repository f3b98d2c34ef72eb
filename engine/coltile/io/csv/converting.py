"""Convert CSV files to Parquet through DuckDB, in file order and in bounded memory."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from coltile.errors import ColumnNotFoundError, DataError, warn
from coltile.errors.extras import optional_module
from coltile.io.csv.column_types import Reading, audit_of
from coltile.io.csv.dialect import CsvFile, csv_errors, sniff
from coltile.io.csv.options import CsvOptions
from coltile.io.csv.scanning import scan
from coltile.io.csv.text import plain_text
from coltile.io.files import Location, SourceFile, storage_errors
from coltile.io.finding import find_files
from coltile.io.parquet.survey import Survey, survey
from coltile.types.dtypes import kind_of
from coltile.types.schema import Schema, require

_LOG = logging.getLogger("coltile")
_THREAD_BYTES = 128 << 20
"""What one of DuckDB's threads needs for its read buffers."""
_COLUMN_BYTES = 1 << 18
"""What DuckDB needs for each column's vectors, whatever the budget."""
_AUDIT_COLUMNS = 250
"""How many columns one query checks. DuckDB takes minutes to plan one over thousands."""
_BATCH_CELLS = 1 << 20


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
            table = scan(text, str(source.location), options, os.path.join(scratch, f"{number}-mended.csv"))
            files.append(sniff(connection, table, str(source.location), options, limit))
        # Names are borne out by a second file, by the store, or by the user's own use of them.
        if files[0].header_doubt and len(files) == 1 and not kept.types and not options.types:
            warn(files[0].header_doubt)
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


def _choose(connection: Any, files: Sequence[CsvFile], options: CsvOptions, kept: Schema) -> dict[str, Reading]:
    names = files[0].readings.keys()
    for file in files:
        if odd := names ^ file.readings.keys():
            lacking = file if min(odd) in names else files[0]
            raise ColumnNotFoundError(f"{lacking.shown} lacks column {min(odd)!r}: import it on its own")
    for name in options.types:
        require(name, names)
    types = {name: type for name, type in kept.types.items() if type != pa.null() and name not in kept.bins}
    types |= {name: bins.type for name, bins in kept.bins.items() if kind_of(bins.type) == "text"}
    types |= options.types
    columns = {
        name: audit_of(name, [file.readings[name] for file in files], types.get(name), options.decimal)
        for name in names
    }
    aggregates = {name: audit.aggregates() for name, audit in columns.items()}
    order = list(names)
    for file, start in product(files, range(0, len(order), _AUDIT_COLUMNS)):
        block = order[start : start + _AUDIT_COLUMNS]
        query = file.query((name, sql) for name in block for sql in aggregates[name])
        with csv_errors(file.shown):
            results = iter(connection.execute(query, file.arguments).fetchall()[0])
        for name in block:
            columns[name].add(list(islice(results, len(aggregates[name]))), file.shown)
    readings = {}
    for name, audit in columns.items():
        readings[name], doubt = audit.verdict(options.null_values)
        if doubt:
            warn(doubt)
    return readings


def _write(connection: Any, files: Sequence[CsvFile], readings: Mapping[str, Reading], path: str) -> None:
    schema = pa.schema((name, reading.type) for name, reading in readings.items())
    labels = [name for name, reading in readings.items() if reading.type == pa.string()]
    with pq.ParquetWriter(path, schema, use_dictionary=labels, compression="lz4") as writer:
        for file in files:
            query = file.query((name, reading.sql) for name, reading in readings.items())
            rows = 0
            with csv_errors(file.shown):
                result = connection.sql(query, params=file.arguments)
                for batch in result.to_arrow_reader(min(max(_BATCH_CELLS // len(schema), 2048), 1 << 16)):
                    arrays = [_cast(*pair, file.shown) for pair in zip(batch.columns, schema, strict=True)]
                    writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=schema))
                    rows += batch.num_rows
            if rows != file.rows:
                raise DataError(f"cannot read {file.shown} as CSV: DuckDB finds {rows:,} of its {file.rows:,} rows")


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
