"""Make the bytes of a Parquet file from a batch."""

import base64

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from coltile.columns.arrow import positions_of, seldom_repeats, to_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.io.parquet.opening import PAGE_BYTES
from coltile.types.dtypes import with_wide_index

_DICTIONARY_BYTES = 1 << 16
"""The encoder's hash table takes up to twenty times as much."""
_MOST_STEP_ROWS = 1024


def encode(batch: Batch) -> pa.Buffer:
    """A file of one row group. Its types do not depend on the rows, so all files of a job agree."""
    columns = batch.to_backend(backend_for("cpu")).columns(batch.entries)
    table = pa.Table.from_arrays([_array(column) for column in columns.values()], names=list(columns))
    schema = pa.schema({name: with_wide_index(column.type) for name, column in columns.items()})
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        store_schema=False,
        write_page_checksum=True,
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        write_batch_size=_step_rows(table),
    ) as writer:
        writer.write_table(table, row_group_size=max(batch.rows, 1))
        # Not the table's own schema, which has a dictionary wherever strings repeat.
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(schema.serialize())})
    return sink.getvalue()


def _step_rows(table: pa.Table) -> int:
    """The writer looks at the size of a page or a dictionary only every so many rows."""
    column_bytes = max((column.nbytes for column in table.columns), default=0)
    return min(max(PAGE_BYTES * table.num_rows // max(column_bytes, 1), 1), _MOST_STEP_ROWS)


def _array(column: Column) -> pa.Array:
    """Strings that repeat are never spelled out, which could take any multiple of the batch's memory."""
    labels = column.labels
    plain = not pa.types.is_dictionary(column.type) and not pa.types.is_fixed_size_binary(column.type)
    if labels is None or not plain or seldom_repeats(column):
        return to_arrow(column)
    distinct = pc.dictionary_encode(labels)
    return pa.DictionaryArray.from_arrays(distinct.indices.take(positions_of(column)), distinct.dictionary)
