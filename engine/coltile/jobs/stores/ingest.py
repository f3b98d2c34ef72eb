"""Write a stream of Arrow batches as a store: in one pass, in the calling thread, and a part at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from coltile.columns.arrow import column_from_arrow, text_bytes
from coltile.columns.batch import Batch, batch_from_arrow, widest_texts
from coltile.columns.concat import concat
from coltile.devices import backend_for
from coltile.errors import ArgumentError, ColumnTypeError, warn
from coltile.io.parquet.hints import range_array
from coltile.io.store.manifest import Manifest, Part
from coltile.io.store.publishing import Save
from coltile.jobs.stores.writing import PART_ROWS, part_bytes_of
from coltile.plan.allocator import Allowance
from coltile.plan.cost import schema_width
from coltile.types.dtypes import STRINGS, kind_of, with_wide_index
from coltile.types.schema import Schema

_PIECE_COLUMN_BYTES = 512
"""The objects around one column of a batch, which outweigh the values of a few rows."""
_LEAST_ALARMING_BYTES = 128 << 20


def ingest(
    stream: Iterator[pa.RecordBatch],
    schema: Schema,
    change: Save,
    budget: int,
    indexes: Mapping[str, range] | None = None,
) -> Manifest:
    """The batches have at least the schema's columns. Each of `indexes` is one more, if its length is theirs."""
    indexes = indexes or {}
    if not schema.types and not indexes:
        raise ArgumentError("there is no column to save")
    for name, type in schema.types.items():
        if kind_of(type) == "nested":
            raise ColumnTypeError(f"column {name!r} has type {type}, which is not flat: leave it out of the stream")
    types = {name: with_wide_index(type) for name, type in schema.types.items()}
    empty, parts = Manifest.empty(replace(schema, types=types | dict.fromkeys(indexes, pa.int64()))), []
    allowance, rows, text_widths = Allowance(change.destination.folder, budget, budget // 8), 0, dict[str, int]()
    batches = map(lambda records: records.select(schema.names), filter(len, _watched(stream, budget)))
    with change.writing():
        with change.destination.writer(empty.ids) as write:
            for part in _parts(batches, Schema(types), part_bytes_of(budget)):
                for name, index in indexes.items():
                    numbers = column_from_arrow(range_array(index, rows, part.rows), pa.int64(), part.backend)
                    part = part.adding({name: numbers})
                parts.append(Part(part.rows, (write(part, rows),)))
                rows, text_widths = rows + part.rows, widest_texts([text_widths, part.text_widths])
                del part
                allowance.check()
        kept = [*types, *(name for name, index in indexes.items() if len(index) == rows)]
        ids = {name: empty.ids[name] for name in kept}
        change.publish(manifest := Manifest(empty.schema.select(kept), ids, text_widths, tuple(parts)))
    return manifest


def _watched(stream: Iterable[pa.RecordBatch], budget: int) -> Iterator[pa.RecordBatch]:
    """Say so if the producer takes far more of Arrow's memory than the budget. Nothing here can stop it."""
    limit: int | None = pa.total_allocated_bytes() + max(2 * budget, _LEAST_ALARMING_BYTES)
    for records in stream:
        if limit is not None and pa.total_allocated_bytes() > limit:
            limit = None
            warn(
                f"the source holds {pa.total_allocated_bytes() >> 20:,} MiB, which `memory` cannot limit: give it "
                "shorter batches, or give a scanner use_threads=False, batch_readahead=0 and fragment_readahead=0"
            )
        yield records
        del records


def _parts(stream: Iterable[pa.RecordBatch], schema: Schema, part_bytes: int) -> Iterator[Batch]:
    """Parts are cut by their bytes, since nothing tells beforehand how long the strings are."""
    texts = [name for name, type in schema.types.items() if kind_of(type) in STRINGS]
    # A dictionary can serve many more rows than these.
    texts = [name for name in texts if not pa.types.is_dictionary(schema.types[name])]
    fixed_bytes, cpu = schema_width(schema), backend_for("cpu")
    pieces: list[Batch] = []
    held_bytes = held_rows = 0
    for records in stream:
        row_bytes = fixed_bytes + sum(text_bytes(records[name]) for name in texts) // len(records)
        while len(records):
            rows = min(max((part_bytes - held_bytes) // row_bytes, 1), PART_ROWS - held_rows)
            pieces.append(batch_from_arrow(records[:rows], schema.types, cpu, "the stream").compacted())
            held_bytes += pieces[-1].nbytes + _PIECE_COLUMN_BYTES * len(schema.types) * (len(pieces) > 1)
            held_rows, records = held_rows + pieces[-1].rows, records[rows:]
            if len(records) or held_bytes >= part_bytes or held_rows == PART_ROWS:
                yield _joined(pieces)
                held_bytes = held_rows = 0
    if pieces:
        yield _joined(pieces)


def _joined(pieces: list[Batch]) -> Batch:
    part = concat(pieces) if len(pieces) > 1 else pieces[0]
    pieces.clear()
    return part.compacted()
