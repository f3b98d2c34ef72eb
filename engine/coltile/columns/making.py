"""Make batches from Arrow, and empty ones from a schema."""

from collections.abc import Mapping

import pyarrow as pa

from coltile.columns.arrow import column_from_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices import Backend, backend_for
from coltile.errors import DataError
from coltile.types.schema import Schema


def batch_from_arrow(
    records: pa.RecordBatch, types: Mapping[str, pa.DataType], backend: Backend, origin: str
) -> Batch:
    """All columns of a record batch, widened to `types`. `origin` names its source in errors."""
    entries, host = {}, backend_for("cpu")
    for name, array in zip(records.schema.names, records.columns, strict=True):
        try:
            entries[name] = column_from_arrow(array, types[name], host)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(f"column {name!r} of {origin} does not fit the type {types[name]}: {error}") from error
    return Batch(host, records.num_rows, entries).to_backend(backend)


def empty_batch(schema: Schema, backend: Backend) -> Batch:
    columns = {name: Column.nulls(backend, type, 0) for name, type in schema.types.items()}
    return Batch(backend, 0, {n: c.with_arrays([c.values]) for n, c in columns.items()}, schema.bins)
