"""Convert CSV files to a store."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from coltile.cluster.query import Query
from coltile.cluster.settings import Settings
from coltile.dataset import Dataset, query_of
from coltile.io.csv.converting import csv_to_parquet
from coltile.io.csv.options import CsvOptions
from coltile.io.files import Location, Options, PathLike
from coltile.io.finding import find_files
from coltile.io.store.manifest import read_manifest
from coltile.io.store.publishing import check_destination
from coltile.jobs.save import check_options
from coltile.plan.plan import Plan
from coltile.plan.sources.parquet import ParquetSource
from coltile.types.schema import Schema, as_names


def import_csv(
    paths: PathLike | Iterable[PathLike],
    dest: PathLike,
    *,
    separator: str | None = None,
    quote: str | None = None,
    decimal: str = ".",
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str = "utf-8",
    null_values: str | Iterable[str] = ("NA", "N/A"),
    types: Mapping[str, str | pa.DataType] | None = None,
    mode: str = "create",
    new_categories: str = "missing",
    match: str | None = None,
    drop: str | Iterable[str] = (),
    device: str = "auto",
    memory: int | str | None = None,
    partition_rows: int | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Convert CSV or TSV files, compressed or not, to a store at `dest`, and return it opened.

    The `separator`, `quote` ("" for none), `header` and `skip_rows` are found unless given. Each column is typed
    on all its values. An empty field is null, as are the `null_values`. `types` maps a column's name to an Arrow
    type, its name, or a date format such as "%d/%m/%Y". What may have been misread gives a ColtileWarning.
    The work is done in this process, with a copy of the rows in the temporary folder. `mode`,
    `new_categories`, `match` and `drop` are as for `save`.
    """
    settings, location = Settings.of(device, memory, partition_rows), Location.of(dest, storage_options)
    several = isinstance(null_values, Iterable) and not isinstance(null_values, str)
    nulls: tuple[Any, ...] = tuple(null_values) if several else (null_values,)
    options = CsvOptions(separator, quote, decimal, header, skip_rows, encoding, nulls, types or {})
    check_options(mode, new_categories, match, drop := as_names(drop))
    sources = find_files(paths, storage_options)
    check_destination(location, mode)
    kept = read_manifest(location)[1].schema if mode == "append" else Schema({})
    # A cluster's workers may not see this machine's temporary folder, nor this machine their GPUs.
    here = replace(settings, device="cpu", in_process=True)
    with tempfile.TemporaryDirectory(prefix="coltile-") as scratch:
        found = csv_to_parquet(sources, options, kept, scratch, settings.memory or 0)
        rows = Dataset(Query(Plan(ParquetSource.of(found), Schema(found.types)), here))
        saved = rows.save(
            dest, mode=mode, new_categories=new_categories, match=match, drop=drop, storage_options=storage_options
        )
    return Dataset(Query(query_of(saved).plan, settings))
