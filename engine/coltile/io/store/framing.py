"""Lay out the fields of a part as an Arrow IPC file, with their checksums.

pyarrow's writer and its objects hold the GIL for each field. Files whose fields have the same types differ only in
their bodies and in some lengths, so pyarrow writes one specimen, and each file fills in its own.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from coltile.io.ranges import pooled_bytes

_WORD_BYTES = 8
_LIST_BYTES = 2 * _WORD_BYTES
"""Each field begins with the offsets of its one list."""
_NO_NULLS = np.empty(0, np.uint8)
_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)

# From Arrow's specification: the sizes of what surrounds its FlatBuffers, and the slots of their tables.
_MAGIC_BYTES, _PREFIX_BYTES, _ENDING_BYTES, _LENGTH_BYTES = 8, 8, 10, 4
_MESSAGE_HEADER, _MESSAGE_BODY_LENGTH = 2, 3
_BATCH_NODES, _BATCH_BUFFERS = 1, 2
_FOOTER_BATCHES, _BLOCK_BODY_LENGTH_AT = 3, 16


class Field(NamedTuple):
    """The values of one list, as Arrow's format has them."""

    type: pa.DataType | np.dtype[Any]
    length: int
    null_count: int
    buffers: Sequence[NDArray[np.uint8]]


def number_field(numbers: NDArray[Any]) -> Field:
    """Of contiguous numbers."""
    return Field(numbers.dtype, len(numbers), 0, (_NO_NULLS, numbers.view(np.uint8)))


def arrow_field(array: pa.Array) -> Field:
    """Of an array without children."""
    if pa.types.is_null(array.type):
        return Field(array.type, len(array), len(array), ())
    if array.offset or array.get_total_buffer_size() > array.nbytes:
        # The buffers of a slice have the bytes of other rows too.
        array = pa.concat_arrays([array])
    valid, *buffers = (np.frombuffer(buffer or b"", np.uint8) for buffer in array.buffers())
    return Field(array.type, len(array), array.null_count, (valid if array.null_count else _NO_NULLS, *buffers))


class Framed(NamedTuple):
    data: NDArray[np.uint8]
    head: int
    tail: int
    """Where the data fields begin and end."""


def framed(fields: Sequence[Field], layout: bytes) -> Framed:
    """The file of some data fields. `layout` and their checksums follow them."""
    checksums = np.empty(2 * len(fields), np.uint64)
    closing_fields = number_field(np.frombuffer(layout, np.uint8)), number_field(checksums)
    body = _Body([*fields, *closing_fields])
    frame = _frame(tuple([field.type for field in body.fields]))
    head, starts = len(frame.opening), body.starts
    data = pooled_bytes(head + starts[-1] + len(frame.closing))
    frame.write(data.data, body)

    room = data[head:][: starts[-1]]
    view, words = room.data, room.data.cast("q")
    found: list[int] = []
    for field, start, stop in zip(fields, starts, starts[1:], strict=False):
        _put(field, start, room, words)
        # Its bytes are in the processor's cache now.
        found += head + stop, xxhash.xxh3_64_intdigest(view[start:stop])
    checksums[:] = found
    for number, field in enumerate(closing_fields, len(fields)):
        _put(field, starts[number], room, words)
    return Framed(data, head, head + starts[len(fields)])


class _Body:
    """Where the fields go, end to end. Each buffer fills whole words."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields, self.starts = fields, [0]
        self.nodes: list[int] = []
        """The length and the nulls of each list, and then of its values."""
        self.buffers: list[int] = []
        """The place and the size of each."""
        at = 0
        for _, length, null_count, buffers in fields:
            self.nodes += 1, 0, length, null_count
            self.buffers += at, 0, at, _LIST_BYTES
            at += _LIST_BYTES
            for size in map(len, buffers):
                self.buffers += at, size
                at += size + -size % _WORD_BYTES
            self.starts.append(at)


def _put(field: Field, at: int, body: NDArray[np.uint8], words: memoryview) -> None:
    words[at // _WORD_BYTES], words[at // _WORD_BYTES + 1] = 0, field.length
    at += _LIST_BYTES
    for buffer in field.buffers:
        if size := len(buffer):
            stop = at + size + -size % _WORD_BYTES
            words[stop // _WORD_BYTES - 1] = 0
            body[at : at + size] = buffer
            at = stop


class _Frame(NamedTuple):
    """All of a file but its body."""

    opening: bytes
    closing: bytes
    nodes_at: int
    buffers_at: int
    body_length_at: int
    """These three are places in the opening,"""
    last_body_length_at: int
    """and this is one in the closing."""

    def write(self, file: memoryview, body: _Body) -> None:
        opening, closing = file[: len(self.opening)], file[-len(self.closing) :]
        opening[:], closing[:] = self.opening, self.closing
        struct.pack_into(f"<{len(body.nodes)}q", opening, self.nodes_at, *body.nodes)
        struct.pack_into(f"<{len(body.buffers)}q", opening, self.buffers_at, *body.buffers)
        struct.pack_into("<q", opening, self.body_length_at, body.starts[-1])
        struct.pack_into("<q", closing, self.last_body_length_at, body.starts[-1])


class _Specimen(bytes):
    """A file of one record batch. Its tables are FlatBuffers."""

    def frame(self) -> _Frame:
        schema_at = _MAGIC_BYTES + _PREFIX_BYTES
        message_at = schema_at + self._number("<i", schema_at - _LENGTH_BYTES) + _PREFIX_BYTES
        message = self._follow(message_at)
        batch = self._follow(self._slot(message, _MESSAGE_HEADER))
        body_length_at = self._slot(message, _MESSAGE_BODY_LENGTH)
        body_at = message_at + self._number("<i", message_at - _LENGTH_BYTES)
        body_end, footer_end = body_at + self._number("<q", body_length_at), len(self) - _ENDING_BYTES
        footer = self._follow(footer_end - self._number("<i", footer_end))
        return _Frame(
            self[:body_at],
            self[body_end:],
            self._items(batch, _BATCH_NODES),
            self._items(batch, _BATCH_BUFFERS),
            body_length_at,
            self._items(footer, _FOOTER_BATCHES) + _BLOCK_BODY_LENGTH_AT - body_end,
        )

    def _number(self, format: str, at: int) -> int:
        return int(struct.unpack_from(format, self, at)[0])

    def _follow(self, at: int) -> int:
        return at + self._number("<I", at)

    def _slot(self, table: int, slot: int) -> int:
        """Where a table has a value. Its list of places begins with two sizes."""
        places_at = table - self._number("<i", table)
        return table + self._number("<H", places_at + 2 * (2 + slot))

    def _items(self, table: int, slot: int) -> int:
        return self._follow(self._slot(table, slot)) + _LENGTH_BYTES


@lru_cache(maxsize=16)
def _frame(types: tuple[pa.DataType | np.dtype[Any], ...]) -> _Frame:
    lists = {
        type: pa.nulls(1, pa.large_list(pa.from_numpy_dtype(type) if isinstance(type, np.dtype) else type))
        for type in set(types)
    }
    names = [*map(str, range(len(types) - 2)), "layout", "checksums"]
    records, sink = pa.RecordBatch.from_arrays([lists[type] for type in types], names), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, records.schema, options=_OPTIONS) as writer:
        writer.write_batch(records)
    return _Specimen(sink.getvalue()).frame()
