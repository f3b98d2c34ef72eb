"""The Dataset: an immutable plan over rows that it does not hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import pyarrow as pa
from dask.delayed import Delayed

from coltile.binning.histograms import Histogram
from coltile.cluster import collections
from coltile.cluster.query import Query, explain
from coltile.cluster.settings import Settings
from coltile.columns.arrow import concat_tables, in_schema
from coltile.columns.concat import concat as concat_batches
from coltile.columns.hashing import salt
from coltile.columns.streams import rebatch, spelled_slices
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.expr import Expr, Term
from coltile.io.filesystem import Location, Options, PathLike, warn_of_parquet_name, warn_of_store_name
from coltile.io.parquet.writing import ParquetFolder
from coltile.io.store.manifest import Manifest
from coltile.io.store.publishing import Save
from coltile.jobs import hold
from coltile.jobs.describe import describe, head
from coltile.jobs.fit import (
    Fit,
    check_options_apply,
    chosen_edges,
    columns_to_fit,
    first_categories,
    fit_bins,
    numeric_limits,
)
from coltile.jobs.histogram import audited, confirmed, histogram
from coltile.jobs.stores import copies
from coltile.jobs.stores.append import append
from coltile.jobs.stores.stored_bins import with_empty_as_null
from coltile.jobs.stores.update import update
from coltile.jobs.stores.writing import check_options, save
from coltile.jobs.time_folds import time_folds
from coltile.jobs.write_parquet import writable, write_parquet
from coltile.limits import MAX_BINS, MAX_FOLDS, whole_number
from coltile.models.scorer import Predictor
from coltile.plan import building, concatenating, joining, scoring
from coltile.plan.plan import Plan
from coltile.plan.sources.memory import arrow_plan
from coltile.plan.sources.store import StoreSource
from coltile.plan.splits import choosing
from coltile.plan.values import for_export, unbinned
from coltile.table.column_store import ColumnStore, histogram_inputs
from coltile.table.exchange import Export
from coltile.types.bins import Bins
from coltile.types.display import Displayed, Summary, for_display
from coltile.types.schema import Schema, as_names, joined_names
from coltile.types.text import printable


class Dataset(Displayed):
    """A source and a list of steps. Get one from `read_parquet`, `open_store` or another reader.

    Jobs run on the cluster of the current `distributed.Client`, or else on Dask's threaded scheduler.
    """

    def __init__(self, query: Query) -> None:
        self._query = query
        self._plan = query.plan

    def _with(self, plan: Plan) -> "Dataset":
        return Dataset(Query(plan, self._query.settings))

    def _peek(self, term: Term) -> pa.Array:
        return first_categories(self._query.runner(()), term)

    @property
    def schema(self) -> pa.Schema:
        """That of `to_arrow()`."""
        return Export(for_export(self._plan).schema).schema

    @property
    def columns(self) -> list[str]:
        """Their names, in order."""
        return list(self._plan.schema.names)

    @property
    def bins(self) -> Bins | None:
        """The bins of the columns that hold codes, or None if none does."""
        return Bins(self._plan.schema.bins, self._plan.schema.recipes) or None

    def _summary(self) -> Summary:
        origins = "; ".join(origin.describe() for origin in self._plan.source.origins)
        return self._plan.schema.summary("Dataset", self._plan.rows, f"from {printable(origins, 200)}")

    def __len__(self) -> NoReturn:
        raise ColumnTypeError("a Dataset has no len(), as counting its rows can take a job: call count()")

    def __bool__(self) -> bool:
        return True

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._plan.schema.types

    def __getitem__(self, key: object) -> NoReturn:
        if isinstance(key, str):
            remedy = f"write col({key!r}) in an expression, or select({key!r}).to_arrow() for its values"
        else:
            remedy = "choose columns with select(), and rows with filter(), take(), slice() or batches()"
        raise ColumnTypeError(f"a Dataset holds no rows to index: {remedy}")

    # These are lazy.

    def select(self, *names: str | Iterable[str]) -> "Dataset":
        """These columns, in this order."""
        return self._with(building.select(self._plan, joined_names(names)))

    def drop(self, *names: str | Iterable[str]) -> "Dataset":
        """All columns but these."""
        return self._with(building.drop(self._plan, joined_names(names)))

    def rename(self, mapping: Mapping[str, str]) -> "Dataset":
        """New names for some columns, by their old ones. Binned columns keep their bins."""
        return self._with(building.rename(self._plan, mapping))

    def with_columns(self, /, **exprs: Any) -> "Dataset":
        """Add or replace columns. Each expression sees the columns as they were before this call."""
        return self._with(building.with_columns(self._plan, exprs, self._peek))

    def filter(self, predicate: Expr) -> "Dataset":
        """The rows where the predicate is true. A null drops the row."""
        return self._with(building.filter(self._plan, predicate, self._peek))

    def map_batches(
        self, fn: Callable[..., Any], *, reads: str | Iterable[str], adds: Mapping[str, Any]
    ) -> "Dataset":
        """Add columns with a function from a dict of NumPy or CuPy arrays to another.

        `adds` maps the new names to their dtypes. A row that is null or NaN in any input reaches `fn` as 0 and is
        null in every output. `fn` must treat each row on its own, and give the same result each time it runs.
        """
        return self._with(building.map_batches(self._plan, fn, reads, adds))

    def bin(self, bins: Bins, *, prepared: bool | None = None) -> "Dataset":
        """Replace each column that `bins` names by its codes. A binned one is recoded, if `bins` are coarser.

        Where they were fitted on a column that had replaced the source's, `prepared` says which these rows have.
        """
        return self._with(building.bin(scoring.like_bins(self._plan, bins, prepared), bins))

    def codes(self) -> "Dataset":
        """Each binned column as plain unsigned integers, with 0 for missing."""
        return self._with(building.codes(self._plan))

    def with_predictions(
        self, model: Predictor, name: str = "prediction", *, margin: bool = False, prepared: bool | None = None
    ) -> "Dataset":
        """Add what `model.predict` gives, from raw or binned features, which stay as they are.

        A model of several outputs adds a column for each: `name`, an underscore, and its class or its number.
        """
        return self._with(scoring.with_predictions(self._plan, model, name, margin, prepared))

    def take(self, rows: Any) -> "Dataset":
        """The rows that NumPy's integer or boolean indexing would pick."""
        return self._with(choosing.take(self._plan, rows))

    def slice(self, start: int | None, stop: int | None, step: int = 1) -> "Dataset":
        """The rows that Python's ``[start:stop:step]`` would pick."""
        return self._with(choosing.take_slice(self._plan, start, stop, step))

    def sample(self, fraction: float, *, seed: int = 0, replace: bool = False, key: str | None = None) -> "Dataset":
        """Each row with probability `fraction`, or with `replace` a Poisson number of times, in row order.

        Rows with the same value in the column `key` share their fate.
        """
        return self._with(choosing.sample(self._plan, fraction, seed, replace, key))

    def kfold(
        self, k: int, *, seed: int = 0, key: str | None = None, stratify: str | None = None, balanced: bool = False
    ) -> list[tuple["Dataset", "Dataset"]]:
        """`k` pairs of (train, test), whose tests share out the rows.

        `key` keeps equal values in one fold, as copies of a row always are. `stratify` spreads each class evenly.
        `balanced` makes the folds near equal in size, for one counting pass.
        """
        pairs = choosing.kfold(self._plan, k, seed, key, stratify, bool(balanced))
        return [(self._with(train), self._with(test)) for train, test in pairs]

    def split(self, name: str, threshold: Any, *, missing: str = "left") -> tuple["Dataset", "Dataset"]:
        """The rows below a threshold or with one of a set of values, and the others."""
        left, right = building.split(self._plan, name, threshold, missing)
        return self._with(left), self._with(right)

    # These run a job.

    def join(self, table: Any, *, on: str | Iterable[str], how: str = "left") -> "Dataset":
        """Add the columns of a table that fits the budget, from its row with the same keys. Only it is read now.

        `table` is a Dataset or anything that `from_arrow` takes. Rows keep their order; "inner" drops those without
        a partner. A key that repeats in the table is an error, and null keys match nothing.
        """
        other = (
            table._query if isinstance(table, Dataset) else Query(arrow_plan(table, "join"), self._query.settings)
        )
        on = joining.checked_keys(self._plan.schema, other.schema, on, how)
        budget = self._query.runner(()).resources.budget
        runner = audited(replace(other, plan=unbinned(other.plan, on)).runner())
        schema = runner.unresolved.schema.without_raw()
        rows = joining.held_table(hold.stream(runner), schema, budget)
        return self._with(joining.join(self._plan, rows, schema, on, how))

    def time_folds(self, k: int, *, by: str, gap: Any = None) -> list[tuple["Dataset", "Dataset"]]:
        """`k` pairs of (train, test), from `k` + 1 ranges of time with near-equal rows. One pass finds them.

        Each range after the first is a test, and its train is all that came more than `gap` before it began.
        """
        pairs = time_folds(self._query.runner(as_names([by])), whole_number("k", k, 1, MAX_FOLDS), by, gap)
        return [(self._with(train), self._with(test)) for train, test in pairs]

    def count(self) -> int:
        return self._query.runner(()).count()

    def head(self, n: int = 5) -> pa.Table:
        """The first rows, to look at: a binned column gives its labels, or its ranges as text."""
        return for_display(head(self._query.runner(), whole_number("n", n, 0)))

    def describe(self) -> pa.Table:
        """A row for each column, from one pass: its count, missing values, mean, std, and min and max as text."""
        return for_display(describe(self._query.runner()))

    def fit_bins(
        self,
        columns: str | Iterable[str] | None = None,
        *,
        max_bins: int | Mapping[str, int] = 255,
        edges: Mapping[str, Iterable[Any]] | None = None,
        categorical: str | Iterable[str] = (),
        max_categories: int = 65_535,
        other: bool = False,
        zero_as_missing: bool = False,
        sample_rows: int = 200_000,
        seed: int = 0,
    ) -> Bins:
        """Bins for the named columns, or for all that are not binned yet, as a rule in one pass.

        A column with at most `max_bins` distinct values gets a bin for each. Others get near-equal bins from a
        sample of about `sample_rows` that are neither missing nor zero. Strings, binary and dictionaries are
        categorical, as are those named. `edges` gives columns the lowest values of their second and later bins.
        Categories past `max_categories` share a code, which with `other` is there for unseen ones in any case.
        """
        categorical = frozenset(as_names(categorical))
        columns = None if columns is None else as_names(columns)
        named = [*(columns or ()), *(edges if isinstance(edges, Mapping) else ())]
        query = replace(self._query, plan=unbinned(self._plan, named))
        schema = query.schema
        chosen = chosen_edges(schema, edges, categorical)
        names = columns_to_fit(schema, columns, categorical, chosen)
        sink = Fit(
            numeric_limits(schema, names, max_bins, categorical, chosen),
            whole_number("max_categories", max_categories, 1, MAX_BINS),
            bool(zero_as_missing),
            salt(whole_number("seed", seed), "fit", self._plan.draws),
            whole_number("sample_rows", sample_rows, 1),
        )
        check_options_apply(schema, names, sink.max_bins, bool(other), sink.zero_as_missing)
        return fit_bins(query.runner(names), sink, chosen, bool(other))

    def histogram(
        self, columns: str | Iterable[str] | None = None, *, weights: str | Iterable[str] = ()
    ) -> Histogram:
        """Rows and float64 sums of weight columns by code, for the named binned columns or for all of them."""
        features, weights = histogram_inputs(self._plan.schema, columns, weights)
        return histogram(self._query.runner(features), weights)

    def collect(self) -> ColumnStore:
        """All rows in this process: on the job's device, or on the host if this process has no GPU."""
        runner = audited(self._query.runner())
        batches = hold.collect(runner)
        with batches[0].backend.activate():
            rows = batches[0] if len(batches) == 1 else concat_batches(batches)
        return hold.as_store(runner.unresolved, is_whole=True)(rows)

    def to_arrow(self) -> pa.Table:
        """All rows in this process. A binned column has its values if the codes tell them, or its bins as text."""
        if not self._plan.schema.types:
            return self.collect().to_arrow()
        query = replace(self._query, plan=for_export(self._plan))
        return concat_tables(hold.collect(query.runner(), Export(query.schema)))

    def to_pandas(self) -> Any:
        """`to_arrow()` as a pandas frame. Integers and booleans have nullable types, and so keep their values."""
        return collections.pandas_frame(self.to_arrow())

    def batches(self, rows: int) -> Iterator[ColumnStore]:
        """All rows in order, exactly `rows` at a time but for the last, read as they are asked for."""
        rows, runner = whole_number("rows", rows, 1), confirmed(self._query.runner())
        return map(hold.as_store(runner.unresolved), rebatch(hold.stream(runner), rows))

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        query = replace(self._query, plan=for_export(self._plan))
        export = Export(query.schema)
        batches = (each for batch in hold.stream(query.runner()) for each in spelled_slices(export.decoded(batch)))
        schema, whole = export.schema, (each for batch in batches for each in batch.to_arrow().to_batches())
        records = (piece for each in whole for piece in in_schema(each, schema))
        return pa.RecordBatchReader.from_batches(schema, records).__arrow_c_stream__(requested_schema)

    def persist(self) -> "Dataset":
        """The same rows, computed now and kept on the workers, or in this process without a cluster."""
        return self._with(hold.persist(self._query.runner()))

    def save(
        self,
        path: PathLike,
        *,
        mode: str = "create",
        new_categories: str = "extend",
        match: str | None = None,
        by_position: bool = False,
        drop: str | Iterable[str] = (),
        prepared: bool | None = None,
        storage_options: Options = None,
    ) -> "Dataset":
        """Write a store atomically and return it opened. `mode` is "create", "overwrite", "append" or "update".

        An append bins raw columns with the store's bins. Categories that those lack get codes after the old ones,
        or with `new_categories="missing"` the missing code.

        An update adds or replaces these columns in a store that has the same rows in the same order, and removes
        those in `drop`. Rows that were not read from that store need `match`, a key of both that never repeats and
        must agree row by row, or `by_position=True`.

        With `prepared=False`, either makes the store's computed columns from the source's. True says that they are.
        """
        location, drop = Location.of(path, storage_options), as_names(drop)
        check_options(mode, new_categories, match, drop, by_position, prepared)
        if not self._plan.schema.types and not drop:
            raise ArgumentError("there is no column to save")
        warn_of_store_name(location)
        change = Save(location, mode)
        stored = change.base.schema
        if mode == "append":
            plan = appendable(self._query, stored, prepared)
        else:
            plan = building.as_in_store(self._plan, stored, by_any_case=False)
            plan = scoring.like_store(plan, stored, False, prepared) if mode == "update" else plan
        runner = self._with(plan)._query.runner()
        if mode == "update":
            manifest = update(with_empty_as_null(runner, stored, stored.bins), change, match, drop, by_position)
        elif mode == "append":
            runner, change = copies.for_append(with_empty_as_null(runner, stored, stored.types), change)
            manifest = append(runner, change, new_categories)
        else:
            manifest = save(copies.for_save(runner), change)
        return opened_store(location, change.generation, manifest, self._query.settings)

    def write_parquet(self, path: PathLike, *, mode: str = "create", storage_options: Options = None) -> None:
        """Write a folder of Parquet files, whose names sort in row order. `mode` is "create" or "overwrite".

        A binned column is written as its values, and refused if its codes stand for several each.
        """
        query = replace(self._query, plan=writable(self._plan))
        folder = ParquetFolder(location := Location.of(path, storage_options), mode)
        warn_of_parquet_name(location)
        write_parquet(query.runner(), folder)

    # These describe the plan or hand it to Dask. Only a counting pass, where one is needed, runs at once.

    def explain(self) -> str:
        """The device, the columns read, the partitions, the batch size and the projected peak. Runs no job."""
        return explain(self._query.runner())

    def to_delayed(self) -> list[Delayed]:
        """A delayed ColumnStore for each partition."""
        return collections.stores(self._query)

    def to_layout(self, order: str, *, dtype: Any = None) -> list[Delayed]:
        """A delayed Matrix for each partition, as `ColumnStore.to_layout` makes it."""
        return collections.matrices(self._query, order, dtype)

    def to_dask_dataframe(self) -> Any:
        """A lazy Dask frame of pandas partitions. Integers and booleans with nulls keep their values."""
        return collections.dataframe(self._query)

    def to_dask_array(self) -> Any:
        """A lazy Dask array of rows by columns, with the dtype that `to_layout` would choose."""
        return collections.array(self._query)


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of several Datasets, one after another, with the settings and the column order of the first.

    They need the same columns and bins. Types widen as they do between Parquet files.
    """
    found = list(datasets) if isinstance(datasets, Iterable) else []
    if not found or not all(isinstance(each, Dataset) for each in found):
        raise ArgumentError("concat() takes a list of one or more Datasets")
    return found[0]._with(concatenating.concat([each._plan for each in found]))


def appendable(query: Query, stored: Schema, prepared: bool | None) -> Plan:
    """The rows with a store's names for their columns, and made by its recipes. It is no part of the public API."""
    plan = building.as_in_store(query.plan, stored, by_any_case=True)
    if stored.recipes:
        plan = with_empty_as_null(Query(plan, query.settings).runner(), stored, stored.recipes).unresolved
    return scoring.like_store(plan, stored, True, prepared)


def query_of(ds: Dataset) -> Query:
    """The one way in for hand-offs and commands. It is no part of the public API."""
    return ds._query


def opened_store(location: Location, generation: int, manifest: Manifest, settings: Settings) -> Dataset:
    return Dataset(Query(copies.stored_plan(StoreSource.of(location, generation, manifest), manifest), settings))
