"""The ways to get a Dataset.

Each takes the same settings. `device` is "auto", "cpu", "cuda" or "cuda:N". `memory` is the working memory of
one task, as bytes or as text such as "256MiB". `partition_rows` is an upper limit that overrides the planner.
"""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from coltile.cluster.collections import frame_recipes, partitions_of
from coltile.cluster.query import Query, open_executor
from coltile.cluster.settings import Settings
from coltile.dataset import Dataset, opened_store, query_of
from coltile.errors import ArgumentError, ColumnTypeError, must_be, optional_module
from coltile.io.arrow import open_stream, seen_in, seen_types
from coltile.io.csv import CsvTable
from coltile.io.csv.layout import CsvOptions
from coltile.io.delta import snapshot
from coltile.io.filesystem import Location, Options, PathLike, warn_of_store_name
from coltile.io.filesystem.finding import find_files
from coltile.io.parquet.hints import digit_keys, range_indexes
from coltile.io.parquet.metadata import read_metadata
from coltile.io.store.manifest import read_manifest
from coltile.io.store.publishing import Save, check_destination
from coltile.jobs.stores import copies
from coltile.jobs.stores.ingest import ingest
from coltile.jobs.stores.maintenance import compact
from coltile.jobs.stores.writing import check_options, part_bytes_of
from coltile.limits import whole_number
from coltile.plan import building
from coltile.plan.plan import Plan, ancestry_of
from coltile.plan.sources.memory import ArrowSource, FrameSource, arrow_plan, matrix_plan, shown_schema
from coltile.plan.sources.parquet import ParquetSource
from coltile.plan.sources.store import StoreSource
from coltile.table.column_store import ColumnStore
from coltile.table.exchange import frame_to_arrow, settle, unseen_reaches, with_named_index, with_notes
from coltile.types.dtypes import STRINGS, kind_of, with_wide_index
from coltile.types.lineage import Lineage
from coltile.types.schema import Schema, as_names, flat_types


def read_parquet(
    paths: PathLike | Iterable[PathLike],
    *,
    columns: str | Iterable[str] | None = None,
    missing_columns: str = "error",
    device: str = "auto",
    memory: int | str | None = None,
    partition_rows: int | None = None,
    storage_options: Options = None,
) -> Dataset:
    """The rows of a file, folder, glob, fsspec URL or list of them.

    A list keeps its order, and other files come in natural order: part.9 before part.10.
    Only the footers are read now. Files are matched by column name, and hive folders add their keys.
    With `missing_columns="null"`, a column is null in the rows of the files that lack it.
    """
    settings = Settings.of(device, memory, partition_rows)
    if missing_columns not in ("error", "null"):
        raise ArgumentError(must_be("missing_columns", "'error' or 'null'", missing_columns))
    found = read_metadata(find_files(paths, storage_options), fill_missing=missing_columns == "null")
    schema = shown_schema(found.types, columns, found.index_columns)
    keys = [name for name in digit_keys([file.keys for file in found.files]) if name in schema.types]
    schema, source = schema.noting(dict.fromkeys(keys, Lineage(is_digit_key=True))), ParquetSource.of(found)
    drawn = {name: salts for name, salts in found.draws.items() if name in schema.types}
    schema = schema.noting({name: replace(schema.lineage_of(name), draws=salts) for name, salts in drawn.items()})
    schema = schema.with_recipes({name: each for name, each in found.recipes.items() if name in schema.types})
    return Dataset(Query(Plan(source, schema, ancestry=ancestry_of(source.fingerprint())), settings))


def read_delta(
    path: PathLike,
    *,
    version: int | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    partition_rows: int | None = None,
    storage_options: Options = None,
) -> Dataset:
    """The rows of a Delta table at a version, by default its newest, from its oldest file to its latest.

    Only the log and the footers are read now. Later changes to the table do not change the Dataset.
    """
    settings, location = Settings.of(device, memory, partition_rows), Location.of(path, storage_options)
    table = snapshot(location, None if version is None else whole_number("version", version, 0), storage_options)
    if not table.files:
        types = {table.names[name]: type for name, type in table.catalog.types.items()}
        no_rows = ArrowSource.of(pa.schema(types).empty_table(), types)
        return Dataset(Query(Plan(no_rows, shown_schema(types)), settings))
    found = read_metadata(table.files, fill_missing=True, catalog=table.catalog)
    plan = Plan(ParquetSource.of(found), shown_schema(found.types))
    if renamed := {name: shown for name, shown in table.names.items() if name != shown}:
        # The names that the log shows are the source's own.
        plan = building.rename(plan, renamed)
        plan = replace(plan, schema=plan.schema.with_recipes(dict.fromkeys(renamed.values())))
    rows = Dataset(Query(plan, settings))
    return rows.take(table.kept_rows(found)) if table.selections else rows


def open_store(
    path: PathLike,
    *,
    device: str = "auto",
    memory: int | str | None = None,
    partition_rows: int | None = None,
    storage_options: Options = None,
) -> Dataset:
    """A store that `Dataset.save` wrote. Only its manifest is read now."""
    settings, location = Settings.of(device, memory, partition_rows), Location.of(path, storage_options)
    return opened_store(location, *read_manifest(location), settings)


def compact_store(
    path: PathLike,
    *,
    device: str = "auto",
    memory: int | str | None = None,
    partition_rows: int | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Merge a store's small parts, clear the columns that updates have left dead, and return it opened.

    It is atomic, and the rows stay as they are. Parts that need neither are not rewritten.
    """
    settings, location = Settings.of(device, memory, partition_rows), Location.of(path, storage_options)
    change = Save(location, "update")
    whole = Plan(StoreSource.of(location, change.generation, change.base), change.base.schema)
    manifest = compact(Query(whole, settings).runner(), change)
    return opened_store(location, change.generation, manifest, settings)


def import_arrow(
    data: Any,
    dest: PathLike,
    *,
    mode: str = "create",
    new_categories: str = "extend",
    match: str | None = None,
    by_position: bool = False,
    drop: str | Iterable[str] = (),
    prepared: bool | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    partition_rows: int | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Stream rows into a store at `dest`, holding a part at a time, and return it opened.

    `data` is a DuckDB query, a Polars LazyFrame, a pyarrow dataset or scanner, the path of an Arrow IPC file, or
    anything that `from_arrow` takes. The work is done in this process. `mode` and its options
    are as for `save`. An append or an update goes by way of a copy in the temporary folder.
    """
    settings, location = Settings.of(device, memory, partition_rows), Location.of(dest, storage_options)
    if isinstance(data, Dataset | ColumnStore) and data.bins:
        raise ColumnTypeError("as a stream, binned columns would lose their bins: use Dataset.save()")
    check_options(mode, new_categories, match, drop := as_names(drop), by_position, prepared)
    options: dict[str, Any] = {"new_categories": new_categories, "match": match, "by_position": by_position}
    options |= {"mode": mode, "drop": drop, "prepared": prepared, "storage_options": storage_options}
    if isinstance(data, Dataset):
        # A stream would not say which rows are copies of one another.
        return Dataset(Query(query_of(data.save(dest, **options)).plan, settings))
    change, here = Save(location, mode), replace(settings, device="cpu", in_process=True)
    budget = open_executor(here).resources.budget
    with open_stream(data, part_bytes_of(budget), storage_options) as stream:
        settle(types := flat_types(stream.schema, stream.origin), unseen_reaches(stream.schema))
        schema = with_notes(shown_schema(types), stream.schema)
        indexes = range_indexes(stream.schema.metadata, types)
        if mode in ("create", "overwrite"):
            warn_of_store_name(location)
            manifest = ingest(stream.batches, schema, change, budget, indexes)
            return opened_store(location, change.generation, manifest, settings)
        with tempfile.TemporaryDirectory(prefix="coltile-") as scratch:
            ingest(stream.batches, schema, Save(Location.of(scratch), "create"), budget, indexes)
            rows = opened_store(Location.of(scratch), *read_manifest(Location.of(scratch)), here)
            saved = rows.save(dest, **options)
    return Dataset(Query(query_of(saved).plan, settings))


def from_arrow(
    data: Any, *, device: str = "auto", memory: int | str | None = None, partition_rows: int | None = None
) -> Dataset:
    """The rows of a mapping of arrays, or of anything with `__arrow_c_stream__`, which is read to its end now.

    Memory is shared where it can be.
    A ColumnStore or Dataset gives what its `to_arrow` does. A pandas index is a column if it has a name.
    """
    settings = Settings.of(device, memory, partition_rows)
    if isinstance(data, Dataset) and (query := query_of(data)).plan.repeats:
        marked = Dataset(replace(query, plan=copies.marked(query.plan)))
        return Dataset(Query(copies.hiding_marks(arrow_plan(marked.to_arrow(), "from_arrow")), settings))
    return Dataset(Query(arrow_plan(data, "from_arrow"), settings))


def from_numpy(
    matrix: Any,
    *,
    names: Iterable[str] | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    partition_rows: int | None = None,
    **columns: Any,
) -> Dataset:
    """The rows of a NumPy array, a memory map, a CuPy array or a SciPy sparse matrix, read a batch at a time.

    Its columns have `names`, by default column_0, column_1 and so on. `columns` adds others, such as `y=labels`.
    An entry that a sparse matrix lacks is 0. Workers open the file of a memory map themselves.
    """
    settings = Settings.of(device, memory, partition_rows)
    return Dataset(Query(matrix_plan(matrix, names, columns), settings))


def from_dask(
    frame: Any, *, device: str = "auto", memory: int | str | None = None, partition_rows: int | None = None
) -> Dataset:
    """The rows of a Dask frame, with its index if that has a name. Each job counts them, so persist a costly frame.

    Object columns and unknown categories do not tell their types. If there are any, one pass finds those now.
    """
    settings = Settings.of(device, memory, partition_rows)
    if not hasattr(frame, "to_delayed") or not hasattr(frame, "columns") or getattr(frame, "ndim", 0) != 2:
        raise ColumnTypeError(f"from_dask() takes a Dask DataFrame, not {type(frame).__name__}")
    utils = optional_module("dask.dataframe.utils", "dataframe")
    recipes, meta = frame_recipes(frame), with_named_index(utils.make_meta(frame))
    if len(meta.columns) > len(frame.columns):
        frame = frame.map_partitions(with_named_index, meta=meta, enforce_metadata=False)
    sample, chunks = utils.meta_nonempty(meta), partitions_of(frame)
    objects = [key for key, dtype in meta.dtypes.items() if str(dtype) == "object"]
    categories = [key for key, dtype in meta.dtypes.items() if str(dtype) == "category"]
    for key in objects:
        sample[key] = "text"
    fields = frame_to_arrow(sample).schema
    types = {name: with_wide_index(type) for name, type in flat_types(fields, "the frame").items()}
    settle(types, unseen_reaches(fields))
    if untold := [*objects, *(key for key in categories if not utils.has_known_categories(meta[key]))]:
        types |= seen_types(open_executor(settings).apply("types", partial(seen_in, untold), chunks))
    text_widths = {name: 0 for name, type in types.items() if kind_of(type) in STRINGS}
    source = FrameSource(names=tuple(types), chunks=chunks, starts=(), types=types, text_widths=text_widths)
    return Dataset(Query(Plan(source, shown_schema(types).with_recipes(recipes)), settings))


def import_csv(
    paths: PathLike | Iterable[PathLike],
    dest: PathLike,
    *,
    separator: str | None = None,
    quote: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    encoding: str = "utf-8",
    null_values: str | Iterable[str] | None = None,
    types: Mapping[str, str | pa.DataType] | None = None,
    mode: str = "create",
    new_categories: str = "extend",
    match: str | None = None,
    by_position: bool = False,
    drop: str | Iterable[str] = (),
    prepared: bool | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    partition_rows: int | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Convert CSV or TSV files, compressed or not, to a store at `dest`, and return it opened.

    The `separator`, `quote` ("" for none), `decimal`, `header` and `skip_rows` are found unless given.
    `skip_footer` leaves out that many lines of totals or notes at the end, and 0 says that they are rows.
    Each column gets the type that fits all its values, and one that is ambiguous is refused. `types` maps a
    column's name to an Arrow type, its name, or a date format such as "%d/%m/%Y". An empty field is null. So are
    `null_values`, or by default the usual words such as NA in the columns that are not text. The work is done in
    this process. `mode` and its options are as for `save`.
    """
    settings, location = Settings.of(device, memory, partition_rows), Location.of(dest, storage_options)
    several = isinstance(null_values, Iterable) and not isinstance(null_values, str)
    nulls: Any = None if null_values is None else tuple(null_values) if several else (null_values,)
    options = CsvOptions(separator, quote, decimal, header, skip_rows, skip_footer, encoding, nulls, types or {})
    check_options(mode, new_categories, match, drop := as_names(drop), by_position, prepared)
    sources = find_files(paths, storage_options)
    check_destination(location, mode)
    kept = read_manifest(location)[1].schema if mode == "append" else Schema({})
    if prepared is False:
        kept = kept.select([name for name in kept.types if name not in kept.recipes])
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
            prepared=prepared,
            device=device,
            memory=memory,
            partition_rows=partition_rows,
            storage_options=storage_options,
        )
