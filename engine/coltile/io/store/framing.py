"""Lay out the fields of a part as an Arrow IPC file, with their checksums.

pyarrow's writer and its objects hold the GIL for each field. Files whose fields have the same types differ only in
their bodies and in some lengths, so pyarrow writes one specimen, and each file fills in its own. A file is a list
of pieces, so the fields' buffers are not copied.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from coltile.io.store.part import frame_checksum

_WORD_BYTES = 8
_OFFSETS = struct.Struct("<2q")
"""Each field begins with those of its one list."""
_LAYOUT_TYPE, _CHECKSUM_TYPE = np.dtype(np.uint8), np.dtype(np.uint64)
_PADDINGS = [bytes(size) for size in range(_WORD_BYTES)]
_NO_NULLS = np.empty(0, np.uint8)
_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)

# From Arrow's specification: the sizes of what surrounds its FlatBuffers, and the slots of their tables.
_MAGIC_BYTES, _PREFIX_BYTES, _ENDING_BYTES, _LENGTH_BYTES = 8, 8, 10, 4
_MESSAGE_HEADER, _MESSAGE_BODY_LENGTH = 2, 3
_BATCH_NODES, _BATCH_BUFFERS = 1, 2
_FOOTER_BATCHES, _BLOCK_BODY_LENGTH_AT = 3, 16


class Field(NamedTuple):
    """The values of one list, as Arrow's format has them."""

    type: pa.DataType
    length: int
    null_count: int
    buffers: Sequence[Any]
    """Contiguous NumPy arrays."""


AnyField: TypeAlias = Field | NDArray[Any]
"""Contiguous numbers without nulls stand for themselves."""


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
    pieces: Sequence[Any]
    """Bytes and contiguous arrays, which make the file when put end to end."""
    size: int
    head: int
    tail: int
    """Where the data fields begin and end."""
    checksum: str
    """Of all but those."""


def framed(fields: Sequence[AnyField], layout: bytes) -> Framed:
    """The file of some data fields. `layout` and their checksums follow them."""
    frame = _frame(tuple([field.type if isinstance(field, Field) else field.dtype for field in fields]))
    body = _Body(head := len(frame.opening))
    checksums = body.add(fields)
    tail, data_pieces = head + body.size, len(body.pieces)
    body.add([np.frombuffer(layout, _LAYOUT_TYPE), np.array(checksums, _CHECKSUM_TYPE)])
    opening, closing = frame.around(body)
    ending = b"".join([*body.pieces[data_pieces:], closing])
    pieces = [opening, *body.pieces[:data_pieces], ending]
    return Framed(pieces, tail + len(ending), head, tail, frame_checksum(opening, ending))


class _Body:
    """Fields end to end. Each buffer fills whole words."""

    def __init__(self, head: int) -> None:
        """It begins at `head` in its file."""
        self._head = head
        self.pieces: list[Any] = []
        self.size = 0
        self.nodes: list[int] = []
        """The length and the nulls of each list, and then of its values."""
        self.buffers: list[int] = []
        """The place and the size of each."""

    def add(self, fields: Iterable[AnyField]) -> list[int]:
        """Returns for each where it ends in the file, and its checksum."""
        checksums: list[int] = []
        pieces, nodes, places, at = self.pieces, self.nodes, self.buffers, self.size
        for field in fields:
            if isinstance(field, Field):
                _, length, null_count, buffers = field
            else:
                length, null_count, buffers = len(field), 0, (_NO_NULLS, field)
            pieces.append(offsets := _OFFSETS.pack(0, length))
            digest = xxhash.xxh3_64(offsets)
            nodes += 1, 0, length, null_count
            places += at, 0, at, _OFFSETS.size
            at += _OFFSETS.size
            for buffer in buffers:
                places += at, (size := buffer.nbytes)
                if size:
                    pieces.append(buffer)
                    digest.update(buffer)
                    at += size
                    if padding := _PADDINGS[-size % _WORD_BYTES]:
                        pieces.append(padding)
                        digest.update(padding)
                        at += len(padding)
            checksums += self._head + at, digest.intdigest()
        self.size = at
        return checksums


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

    def around(self, body: _Body) -> tuple[bytearray, bytearray]:
        opening, closing = bytearray(self.opening), bytearray(self.closing)
        struct.pack_into(f"<{len(body.nodes)}q", opening, self.nodes_at, *body.nodes)
        struct.pack_into(f"<{len(body.buffers)}q", opening, self.buffers_at, *body.buffers)
        struct.pack_into("<q", opening, self.body_length_at, body.size)
        struct.pack_into("<q", closing, self.last_body_length_at, body.size)
        return opening, closing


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
def _frame(data_types: tuple[pa.DataType | np.dtype[Any], ...]) -> _Frame:
    types = *data_types, _LAYOUT_TYPE, _CHECKSUM_TYPE
    lists = {
        type: pa.nulls(1, pa.large_list(pa.from_numpy_dtype(type) if isinstance(type, np.dtype) else type))
        for type in set(types)
    }
    names = [*map(str, range(len(data_types))), "layout", "checksums"]
    records, sink = pa.RecordBatch.from_arrays([lists[type] for type in types], names), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, records.schema, options=_OPTIONS) as writer:
        writer.write_batch(records)
    return _Specimen(sink.getvalue()).frame()
