"""What a task holds in memory: a list of named buffers. Every source, step and sink declares its own."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import pyarrow as pa

from coltile.types.dtypes import STRINGS, kind_of, storage_dtype
from coltile.types.schema import Schema

WORD_BYTES = 8
"""A row number, a hash, a count or a float64."""
HASHED_CATEGORY_BYTES = 64
"""What a hash table takes for each category while it grows, its text aside."""

Share = Literal["decoding", "live columns", "scratch", "output", "allocator"]
Place = Literal["host", "device"]
"""On a CPU the two are the same memory."""

# A step that copies the live columns holds its input and its output, however many such steps there are.
_MOST_COPIES = 2
_ALIGN_ROWS = 32
"""A whole number of layout tiles, nibble pairs and bitmap bytes."""
_MOST_ALIGNED_TEXT_BYTES = 1 << 14


class Buffer(NamedTuple):
    """Memory with one purpose. Its size is the sum of three parts, most of which are zero."""

    share: Share
    name: str
    place: Place
    fixed_bytes: int = 0
    row_bytes: int = 0
    """For each row of a batch and its halo."""
    kept_row_bytes: int = 0
    """For each row of the whole partition."""

    def size(self, batch_rows: int, kept_rows: int) -> int:
        return self.fixed_bytes + self.row_bytes * batch_rows + self.kept_row_bytes * kept_rows


def live_columns(name: str, row_bytes: int) -> Buffer:
    return Buffer("live columns", name, "device", row_bytes=row_bytes)


def live_text(row_bytes: int) -> Buffer:
    """The text of string columns, which never leaves the host."""
    return Buffer("live columns", "the text of strings", "host", row_bytes=row_bytes)


def in_transfer(name: str, fixed_bytes: int = 0, row_bytes: int = 0) -> tuple[Buffer, Buffer]:
    """Bytes that cross to or from a GPU in one piece, and so lie on both sides for a while."""
    return (
        Buffer("scratch", f"{name}, on the host", "host", fixed_bytes, row_bytes),
        Buffer("scratch", f"{name}, on the device", "device", fixed_bytes, row_bytes),
    )


def scratch(name: str, row_bytes: int) -> Buffer:
    return Buffer("scratch", name, "device", row_bytes=row_bytes)


@dataclass(frozen=True)
class Cost:
    """Costs add up. Host and device bytes count against one budget."""

    declared: tuple[Buffer, ...] = ()
    copies: int = 0
    """How many steps copy all live columns."""
    halo: int = 0
    gpu_only: tuple[Buffer, ...] = ()

    @classmethod
    def of(cls, *buffers: Buffer, copies: int = 0, halo: int = 0, gpu_only: Iterable[Buffer] = ()) -> "Cost":
        return cls(buffers, copies, halo, tuple(gpu_only))

    def on(self, device: str) -> "Cost":
        """With the buffers that this device has."""
        return self if device == "cpu" else Cost(self.declared + self.gpu_only, self.copies, self.halo)

    def __add__(self, other: "Cost") -> "Cost":
        declared, gpu_only = self.declared + other.declared, self.gpu_only + other.gpu_only
        return Cost(declared, self.copies + other.copies, self.halo + other.halo, gpu_only)

    def _live_row_bytes(self, place: Place) -> int:
        return sum(each.row_bytes for each in self.declared if each.share == "live columns" and each.place == place)

    @cached_property
    def column_row_bytes(self) -> int:
        return self._live_row_bytes("device")

    @cached_property
    def text_row_bytes(self) -> int:
        return self._live_row_bytes("host")

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The declared ones, and those that follow from how wide the live columns are in all."""
        # While a batch is made, its consumer can still hold the one before it.
        return (
            *self.declared,
            live_columns("the batch before", self.column_row_bytes),
            Buffer("live columns", "the text of the batch before", "host", row_bytes=self.text_row_bytes),
            scratch("copies of the live columns", min(self.copies, _MOST_COPIES) * self.column_row_bytes),
        )

    @cached_property
    def fixed_bytes(self) -> int:
        return sum(buffer.fixed_bytes for buffer in self.buffers)

    @cached_property
    def row_bytes(self) -> int:
        return sum(buffer.row_bytes for buffer in self.buffers)

    @cached_property
    def kept_row_bytes(self) -> int:
        return sum(buffer.kept_row_bytes for buffer in self.buffers)

    @property
    def align_rows(self) -> int:
        """The least batch. Rows with very long text may have to go one by one."""
        return _ALIGN_ROWS if self.text_row_bytes <= _MOST_ALIGNED_TEXT_BYTES else 1

    def peak_bytes(self, batch_rows: int, total_rows: int) -> int:
        """Kept rows aside."""
        return self.fixed_bytes + self.row_bytes * min(batch_rows + self.halo, total_rows)


def width(type: pa.DataType) -> int:
    """The bytes of one row of a raw column, its null mask included."""
    return storage_dtype(type).itemsize + 1


def schema_width(schema: Schema) -> int:
    """The bytes of one row, text aside. Codes have no null mask."""
    return sum(map(width, schema.types.values())) - len(schema.bins)


def text_width(schema: Schema, cost: Cost) -> int:
    """The text in one row of a result, whose strings are no longer than those that were read for it."""
    has_text = any(kind_of(type) in STRINGS for type in schema.types.values())
    return cost.text_row_bytes if has_text else 0
