"""What a task holds in memory. Every source, step and sink declares its share."""

import operator
from dataclasses import dataclass

import pyarrow as pa

from coltile.types.dtypes import kind_of, storage_dtype
from coltile.types.schema import Schema


@dataclass(frozen=True)
class Cost:
    """Bytes, on the host and the device together. Costs add up."""

    decode_row_bytes: int = 0
    """For each row of a batch, in the reader's buffers. They are on the host."""
    column_row_bytes: int = 0
    """For each row of a batch, in live columns."""
    label_row_bytes: int = 0
    """For each row of a batch, in the text of string columns. It is on the host."""
    scratch_row_bytes: int = 0
    copies: int = 0
    """How many steps copy all live columns."""
    open_bytes: int = 0
    """Held by the reader, on the host, whatever the batch size."""
    table_bytes: int = 0
    """Edges, histograms and other tables."""
    output_bytes: int = 0
    """A sample, or the part that is being written."""
    slack_bytes: int = 0
    """Freed, but not yet returned by the allocator."""
    kept_row_bytes: int = 0
    """For each row of the whole partition."""
    halo: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, vars(self).values(), vars(other).values()))

    @property
    def live_row_bytes(self) -> int:
        # While a batch is made, its consumer can still hold the one before it.
        return 2 * (self.column_row_bytes + self.label_row_bytes)

    @property
    def temporary_row_bytes(self) -> int:
        return self.scratch_row_bytes + min(self.copies, 2) * self.column_row_bytes

    @property
    def row_bytes(self) -> int:
        return self.decode_row_bytes + self.live_row_bytes + self.temporary_row_bytes

    @property
    def fixed_bytes(self) -> int:
        return self.open_bytes + self.table_bytes + self.output_bytes + self.slack_bytes


def width(type: pa.DataType) -> int:
    """The bytes of one row of a raw column, its null mask included."""
    return storage_dtype(type).itemsize + 1


def row_width(schema: Schema, cost: Cost) -> int:
    """The bytes of one row of a result, whose strings are no longer than those that were read for it."""
    text = any(kind_of(type) in ("text", "binary") for type in schema.types.values())
    return sum(width(type) for type in schema.types.values()) - len(schema.bins) + text * cost.label_row_bytes
