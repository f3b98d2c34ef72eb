"""Convert CSV files to a store."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from coltile.cluster.query import open_executor
from coltile.cluster.settings import Settings
from coltile.dataset import Dataset
from coltile.io.csv.converting import CsvTable
from coltile.io.csv.options import CsvOptions
from coltile.io.filesystem.files import Location, Options, PathLike
from coltile.io.filesystem.finding import find_files
from coltile.io.store.manifest import read_manifest
from coltile.io.store.publishing import check_destination
from coltile.jobs.stores.save import check_options
from coltile.readers import import_arrow
from coltile.types.schema import Schema, as_names


def import_csv(
    paths: PathLike | Iterable[PathLike],
    dest: PathLike,
    *,
    separator: str | None = None,
    quote: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str = "utf-8",
    null_values: str | Iterable[str] | None = None,
    types: Mapping[str, str | pa.DataType] | None = None,
    mode: str = "create",
    new_categories: str = "extend",
    match: str | None = None,
    by_position: bool = False,
    drop: str | Iterable[str] = (),
    device: str = "auto",
    memory: int | str | None = None,
    partition_rows: int | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Convert CSV or TSV files, compressed or not, to a store at `dest`, and return it opened.

    The `separator`, `quote` ("" for none), `decimal`, `header` and `skip_rows` are found unless given. Each column
    gets the type that fits all its values, and one that is ambiguous is refused. `types` maps a column's name to an
    Arrow type, its name, or a date format such as "%d/%m/%Y". An empty field is null. So are `null_values`, or by
    default the usual words such as NA in the columns that are not text. The work is done in this process. `mode`,
    `new_categories`, `match` and `drop` are as for `save`.
    """
    settings, location = Settings.of(device, memory, partition_rows), Location.of(dest, storage_options)
    several = isinstance(null_values, Iterable) and not isinstance(null_values, str)
    nulls: Any = None if null_values is None else tuple(null_values) if several else (null_values,)
    options = CsvOptions(separator, quote, decimal, header, skip_rows, encoding, nulls, types or {})
    check_options(mode, new_categories, match, drop := as_names(drop), by_position)
    sources = find_files(paths, storage_options)
    check_destination(location, mode)
    kept = read_manifest(location)[1].schema if mode == "append" else Schema({})
    budget = open_executor(replace(settings, device="cpu", in_process=True)).resources.budget
    with (
        tempfile.TemporaryDirectory(prefix="coltile-") as scratch,
        CsvTable(sources, options, kept, scratch, budget).stream() as rows,
    ):
        return import_arrow(
            rows,
            dest,
            mode=mode,
            new_categories=new_categories,
            match=match,
            by_position=by_position,
            drop=drop,
            device=device,
            memory=memory,
            partition_rows=partition_rows,
            storage_options=storage_options,
        )
