"""Bin a table that is in this process, without a job."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.applying import Binner
from coltile.columns.arrow import decoded, host_array
from coltile.columns.batch import Batch, batch_from_arrow
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.errors import ArgumentError, ColumnTypeError, Message, Remedy
from coltile.expr import bind, col
from coltile.models.file import Trained
from coltile.models.targets import check_numbers
from coltile.table.column_store import ColumnStore, batch_of, codes_of, held_schema
from coltile.table.exchange import frame_to_arrow, noted_codes, noted_values, reaches_of, settle, with_named_index
from coltile.table.matrices import Rectangle, default_names, is_sparse
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import arrow_type, kind_of
from coltile.types.schema import Schema, flat_types, require
from coltile.types.text import listed

_BATCH_ROWS = 1 << 16
_MATRIX_BYTES = 1 << 26
_BINNED = Remedy("binned", True)
SAY_WHICH = Message(
    "pass ", _BINNED, " if all features are codes, or ", Remedy("binned", False), " if all are values"
)
BIN_FIRST = "if it holds codes, pass the Dataset that they came from; if values, call bin(bins) first"


def check_raw(schema: Schema, bins: Bins, is_sure: bool, remedy: str) -> None:
    """Refuse features that are not binned, but would be misread as values.

    Codes that have left coltile may be known only by their type, which is passed over if the caller `is_sure`.
    """
    for name in (name for name in bins if name in schema.types and name not in schema.bins):
        if schema.lineage_of(name).from_codes:
            raise ColumnTypeError(
                Message(
                    f"column {name!r} holds codes or was computed from some, which would be taken for values: "
                    "leave out the call of codes(), or score plain codes with ",
                    _BINNED,
                )
            )
        if not is_sure and bins[name].has_type_of_codes(schema.types[name]):
            doubt = f"feature {name!r} has the type of its codes, and not that of its values: "
            raise ArgumentError(Message(doubt, remedy))
    schema.unbinned(bins)


def check_codes(schema: Schema, bins: Bins, values: Collection[str] = ()) -> None:
    """Refuse features that are not binned, and are likelier to be values. `values` are known to be some."""
    for name, feature in bins.items():
        type = schema.type_of(name)
        if name in schema.bins or schema.lineage_of(name).from_codes:
            continue
        if name in values or (kind_of(feature.type) == "int" and type != arrow_type(feature.dtype)):
            doubt = f", column {name!r} must hold codes, as {feature.dtype}, and it seems to hold values"
            raise ArgumentError(
                Message("with ", _BINNED, doubt, ": leave that out, or take the table from codes()")
            )


def taken_for_codes(batch: Batch, bins: Mapping[str, FeatureBins]) -> Batch:
    """With columns of plain integers as the codes of these bins."""
    codes = {name: _as_codes(name, column, bins[name]) for name, column in batch.columns(bins).items()}
    return batch.adding(codes, bins)


def _as_codes(name: str, column: Column, feature: FeatureBins) -> Column:
    column = decoded(column)
    values, whole = column.values, kind_of(column.type) == "int" and not column.null_count
    if len(values) and not (whole and int(values.min()) >= 0 and int(values.max()) < feature.num_codes):
        wanted = f", column {name!r} must hold codes from 0 to {feature.num_codes - 1}"
        raise ArgumentError(Message("with ", _BINNED, wanted))
    return Column.of(column.backend, values.astype(feature.dtype))


def schema_of(data: Any) -> Schema | None:
    """That of a Dataset or a ColumnStore, which know which of their columns hold codes. None for anything else."""
    if isinstance(data, ColumnStore):
        return held_schema(data)
    # There can be no Dataset before its module is imported, and that brings Dask.
    module = sys.modules.get("coltile.dataset")
    return module.query_of(data).schema if isinstance(data, getattr(module, "Dataset", ())) and module else None


def check_scorable(
    schema: Schema, bins: Bins, offsets: Sequence[str], binned: bool | None, remedy: str = SAY_WHICH
) -> None:
    """The features that are not binned are raw values, or with `binned` codes."""
    if binned:
        check_codes(schema, bins)
    else:
        check_raw(schema, bins, binned is not None, remedy)
    for name in offsets:
        check_numbers("offset", name, bind(col(name), schema).type)


def store_codes(store: ColumnStore, bins: Bins, binned: bool | None, offsets: Sequence[str]) -> Batch:
    """The codes of a store's features, and the values of its offsets."""
    batch, schema = batch_of(store), held_schema(store)
    with batch.backend.activate():
        values = {name: bind(col(name), schema).compute(batch) for name in offsets}
        if binned:
            plain = {name: feature for name, feature in bins.items() if name not in schema.bins}
            store = ColumnStore(taken_for_codes(batch, plain), schema.binned(plain))
    return codes_of(store, bins).adding(values)


def table_codes(
    data: Any, bins: Bins, binner: Binner, binned: bool | None, offsets: Sequence[str]
) -> Iterator[Batch]:
    """The codes of a table's features on the host, and its offsets. With `binned`, it holds codes already."""
    table, cpu = table_columns(data, [*bins, *offsets]), backend_for("cpu")
    settle(types := flat_types(table.schema, "the table"), reaches_of(table))
    schema = Schema(types, lineage=noted_codes(table.schema))
    if binned:
        check_codes(schema, bins, noted_values(table.schema))
    else:
        check_raw(schema, bins, binned is not None, SAY_WHICH)
    for records in table.to_batches(_BATCH_ROWS):
        batch = batch_from_arrow(records, types, cpu, "the table")
        yield taken_for_codes(batch, bins) if binned else batch.adding(binner.some(batch.columns(bins)), bins)


def matrix_tables(
    matrix: Any, trained: Trained, names: Sequence[str], wanted: Collection[str]
) -> Iterator[pa.Table]:
    """Some columns of a matrix that has those of `names`, a run of rows at a time."""
    whole, names = Rectangle.of(matrix), tuple(names)
    features = tuple(name for name in names if name not in trained.offsets)
    by_name = "pass from_numpy(matrix, names=...), whose columns are found by name"
    if len(whole.places) != len(names):
        raise ArgumentError(
            f"the matrix has {len(whole.places):,} columns, and the model takes {len(names):,} ({listed(names)}): "
            f"pass just those, or {by_name}"
        )
    if is_sparse(matrix) and trained.trainer == "xgboost":
        raise ArgumentError(
            "XGBoost itself takes an entry that a sparse matrix lacks for missing, and coltile for 0: "
            "pass from_numpy(matrix, names=...) for zeros, or an array with NaN"
        )
    if trained.imported and (named := [name for name, each in trained.bins.items() if each.extended]):
        raise ArgumentError(
            f"in a matrix, {named[0]!r} could be its categories or, as the model's own library takes them, their "
            f"cat.codes: pass a frame, or with the categories {by_name.removeprefix('pass ')}"
        )
    if (as_trained := trained.matrix_names) != names and set(as_trained) == set(names):
        raise ArgumentError(
            f"the matrix may have the model's order of columns ({listed(names)}), or that of the matrix that "
            f"it was trained on ({listed(as_trained)}): {by_name}"
        )
    # The default names of from_numpy() tell the places.
    if set(names) == set(numbered := default_names(len(names))):
        names = numbered
    elif set(names) & set(numbered) and features != numbered[: len(features)]:
        raise ArgumentError(f"the features ({listed(names)}) are not named for their places: {by_name}")
    places = {name: place for place, name in enumerate(names) if name in wanted}
    step = max(_MATRIX_BYTES // (len(places) * whole.dtype.itemsize), 1)
    for start in range(0, max(len(whole.rows), 1), step):
        rectangle = whole.only(list(places.values())).cut(range(start, start + step))
        with rectangle.backend.activate():
            columns = rectangle.backend.download(rectangle.columns())
        if trained.imported and trained.trainer == "lightgbm":
            _check_fits_float32(columns)
        yield pa.table(list(map(host_array, columns)), names=list(places))


def _check_fits_float32(values: NDArray[Any]) -> None:
    if values.dtype.kind in "iu" and (values.astype(np.float32) != values).any():
        raise ArgumentError(
            "LightGBM itself rounds a matrix of integers to float32, which changes some of these: pass "
            "matrix.astype('float32') if the model was trained on such a matrix, and else astype('float64')"
        )


def _is_frame(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def readable_again(data: Any) -> Any:
    """A frame or an Arrow table in place of a stream, which may be good for one reading only."""
    return data if _is_frame(data) else _as_table(data, ())


def column_names(data: Any) -> set[str]:
    """Of a frame or an Arrow table."""
    return set(map(str, with_named_index(data).columns) if _is_frame(data) else data.column_names)


def table_columns(data: Any, names: Sequence[str]) -> pa.Table:
    """Some columns of anything that Arrow can read, in this order."""
    table = _as_table(data, names)
    types = flat_types(table.schema, "the table")
    known = dict.fromkeys(map(str, with_named_index(data).columns)) if _is_frame(data) else types
    for name in names:
        require(name, known)
    # pandas gives a column of nothing but NaN a float type, whatever it was meant to hold.
    columns = [pa.nulls(len(table)) if table[n].null_count == len(table) else table[n] for n in names]
    fields = [table.field(name).with_type(column.type) for name, column in zip(names, columns, strict=True)]
    return pa.table(columns, pa.schema(fields))


def _as_table(data: Any, names: Sequence[str]) -> pa.Table:
    """Of a frame, only the columns of these names."""
    if not hasattr(data, "__arrow_c_stream__"):
        kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}".removeprefix("builtins.")
        raise ColumnTypeError(
            f"predict() takes a Dataset, an Arrow table, a pandas frame, a matrix or dicts, not {kind}"
        )
    try:
        if _is_frame(data):
            data = with_named_index(data)
            # Other columns may hold objects that Arrow cannot.
            table = frame_to_arrow(data.loc[:, data.columns.map(str).isin(names)])
        else:
            table = data if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data).read_all()
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ColumnTypeError(f"cannot read this {type(data).__name__} as an Arrow table: {error}") from error
    return table
