"""Bin a table that is in this process, without a job."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from coltile.errors import ArgumentError, ColumnTypeError
from coltile.interop.training.targets import check_numbers, refuse_binned_offset
from coltile.io.arrow_inputs import frame_to_arrow
from coltile.kernels import backend_for
from coltile.ops.binning import Binner
from coltile.plan.steps.marking import MarkCodes
from coltile.table.batch import Batch
from coltile.table.column_store import ColumnStore, batch_of
from coltile.table.making import batch_from_arrow
from coltile.types.bins import Bins
from coltile.types.schema import Schema, flat_types, require

_BATCH_ROWS = 1 << 16


def holds_unmarked_codes(types: Mapping[str, pa.DataType], bins: Bins) -> bool:
    """Codes that have left coltile are plain integers, and binning them again would give wrong predictions."""
    codes = {name: pa.from_numpy_dtype(feature.dtype) for name, feature in bins.items()}
    return all(types.get(name) == codes[name] for name in bins) and any(bins[n].type != codes[n] for n in bins)


def refuse_unmarked_codes(types: Mapping[str, pa.DataType], bins: Bins) -> None:
    if holds_unmarked_codes(types, bins):
        raise ArgumentError(
            "every feature has the type of its codes: pass binned=True if they are codes, "
            "or binned=False if they are raw values"
        )


def refuse_computed_codes(schema: Schema, bins: Bins) -> None:
    """A feature that was computed from codes is in neither raw units nor codes."""
    if found := [name for name in bins if name in schema.from_codes]:
        raise ColumnTypeError(
            f"column {found[0]!r} was computed from codes, which would be taken for raw values: "
            "compute it from the raw column, before bin()"
        )


def schema_of(data: Any) -> Schema | None:
    """That of a Dataset or a ColumnStore, which know which of their columns hold codes. None for anything else."""
    if isinstance(data, ColumnStore):
        return batch_of(data).schema
    # There can be no Dataset before its module is imported, and that brings Dask.
    module = sys.modules.get("coltile.dataset")
    return module.query_of(data).schema if isinstance(data, getattr(module, "Dataset", ())) and module else None


def raw_types(schema: Schema) -> dict[str, pa.DataType]:
    return {name: type for name, type in schema.types.items() if name not in schema.bins}


def check_scorable(schema: Schema, bins: Bins, offsets: Sequence[str], binned: bool | None) -> None:
    """Of a Dataset or ColumnStore, whose features that are not binned are raw values, or with `binned` codes."""
    if binned:
        for name in bins:
            schema.type_of(name)
    else:
        refuse_computed_codes(schema, bins)
        if binned is None:
            refuse_unmarked_codes(raw_types(schema), bins)
        schema.unbinned(bins)
    for name in offsets:
        check_numbers("offset", name, schema.type_of(name))
        refuse_binned_offset(name, schema.bins)


def store_codes(store: ColumnStore, bins: Bins, binned: bool | None) -> Batch:
    if binned:
        batch = batch_of(store)
        with batch.backend.activate():
            store = ColumnStore(MarkCodes({n: f for n, f in bins.items() if n not in batch.bins}).marked(batch))
    return batch_of(store.bin(bins))


def table_codes(
    data: Any, bins: Bins, binner: Binner, binned: bool | None, offsets: Sequence[str]
) -> Iterator[Batch]:
    """The codes of a table's features on the host, and its offsets. With `binned`, it holds codes already."""
    table, cpu = table_columns(data, [*bins, *offsets]), backend_for("cpu")
    types = flat_types(table.schema, "the table")
    if binned is None:
        refuse_unmarked_codes(types, bins)
    if not binned:
        Schema(types).unbinned(bins)
    for records in table.to_batches(_BATCH_ROWS):
        batch = batch_from_arrow(records, types, cpu, "the table")
        yield MarkCodes(bins).marked(batch) if binned else batch.adding(binner(batch.columns(bins)), bins)


def table_columns(data: Any, names: Sequence[str]) -> pa.Table:
    """Some columns of anything that Arrow can read, in this order."""
    if not hasattr(data, "__arrow_c_stream__"):
        kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}".removeprefix("builtins.")
        raise ColumnTypeError(f"predict() takes a Dataset, an Arrow table, a pandas frame or dicts, not {kind}")
    is_frame = "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)
    try:
        if is_frame:
            # Other columns may hold objects that Arrow cannot.
            table = frame_to_arrow(data.loc[:, data.columns.map(str).isin(names)])
        else:
            table = data if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data).read_all()
    except (pa.ArrowException, ValueError) as error:
        raise ColumnTypeError(f"cannot read this {type(data).__name__} as an Arrow table: {error}") from error
    types = flat_types(table.schema, "the table")
    known = dict.fromkeys(map(str, data.columns)) if is_frame else types
    for name in names:
        require(name, known)
    # pandas gives a column of nothing but NaN a float type, whatever it was meant to hold.
    columns = [pa.nulls(len(table)) if table[n].null_count == len(table) else table[n] for n in names]
    return pa.table(columns, names=list(names))
