"""Thrift's compact protocol, in which a Parquet footer is written. Nothing that is read is trusted."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices.forms import Kernels

STOP, TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
"""The types that Parquet uses."""
LONG_LIST = 15
"""In the place of a list's length, says that it follows."""
MAX_DEPTH = 32

_KERNELS = Kernels("coltile.io.parquet.thrift_kernels", compile_seconds=2)
_SPAN = "span"
"""The key of a struct's start and stop, beside the ids of its fields."""
# The ids of fields in Parquet's FileMetaData, SchemaElement and RowGroup.
_SCHEMA, _GROUPS, _TYPE, _CHILDREN, _CHUNKS = 2, 4, 1, 5, 1


@_KERNELS.plain_form
def chunk_fields(
    data: NDArray[np.uint8], groups: int, leaves: int, fields: Sequence[tuple[int, ...]]
) -> NDArray[np.int64] | None:
    """By leaf, for the schema and then each row group: where its struct starts and stops, and then `fields`.

    Those are given by the ids that lead to them from a ColumnChunk. A string is its start times 2**32 plus its
    length, a list of integers is a set of bits, a struct is 1, and what is absent is 0. None for a broken footer.
    """
    try:
        footer = _Reader(data.tobytes()).value(STRUCT, 1)
    except (IndexError, ValueError):
        return None
    elements = [each for each in _structs(footer, _SCHEMA) if _TYPE in each and not each.get(_CHILDREN)]
    chunks = [_structs(group, _CHUNKS) for group in _structs(footer, _GROUPS)]
    if len(chunks) != groups or groups * leaves > len(data):
        return None
    out = np.zeros((1 + groups, leaves, 2 + len(fields)), np.int64)
    for leaf, element in enumerate(elements[:leaves]):
        out[0, leaf, :2] = element[_SPAN]
    for group, group_chunks in enumerate(chunks, 1):
        for leaf, chunk in enumerate(group_chunks[:leaves]):
            out[group, leaf] = *chunk[_SPAN], *(_number_at(chunk, ids) for ids in fields)
    return out


def _structs(parent: Mapping[Any, Any], id: int) -> list[dict[Any, Any]]:
    items = parent.get(id)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _number_at(value: Any, ids: Sequence[int]) -> int:
    for id in ids:
        value = value.get(id, 0) if isinstance(value, dict) else 0
    if isinstance(value, list):
        return sum({1 << (item & 31) for item in value if isinstance(item, int)})
    return 1 if isinstance(value, dict) else int(value)


class _Reader:
    """Raises IndexError or ValueError for damaged bytes."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def value(self, kind: int, depth: int) -> Any:
        """A dict for a struct, a list, or an integer as `chunk_fields` has it."""
        if I16 <= kind <= I64:
            return self._signed()
        if kind == BINARY:
            return self._skip(self._varint())
        if kind == STRUCT and depth < MAX_DEPTH:
            return self._struct(depth)
        if kind == LIST and depth < MAX_DEPTH:
            count, item_kind = self._halves()
            return [
                self.value(item_kind, depth + 1) for _ in range(self._varint() if count == LONG_LIST else count)
            ]
        if not (TRUE <= kind <= BYTE or kind == DOUBLE):
            raise ValueError("a value has an unknown type, or lies too deep")
        self._skip(8 if kind == DOUBLE else 1)
        return 0

    def _struct(self, depth: int) -> dict[Any, Any]:
        fields: dict[Any, Any] = {}
        start, id = self._at, 0
        while True:
            step, kind = self._halves()
            if kind == STOP:
                fields[_SPAN] = start, self._at
                return fields
            id = id + step if step else self._signed()
            # The type of a field that is true or false is all there is of it.
            if kind > FALSE:
                fields[id] = self.value(kind, depth + 1)

    def _skip(self, length: int) -> int:
        start, self._at = self._at, self._at + length
        if self._at > len(self._data):
            raise ValueError("a value ends after the footer")
        return start << 32 | length

    def _halves(self) -> tuple[int, int]:
        self._at += 1
        return divmod(self._data[self._at - 1], 16)

    def _signed(self) -> int:
        number = self._varint()
        return (number >> 1) ^ -(number & 1)

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            byte = self._data[self._at]
            self._at += 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number % 2**64
        raise ValueError("a number is too long")


class Value(NamedTuple):
    """One that is to be written."""

    kind: int
    data: bytes


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def int32(number: int) -> Value:
    """It is not negative."""
    return Value(I32, _varint(2 * number))


def int64(number: int) -> Value:
    return Value(I64, _varint(2 * number))


def binary(data: bytes) -> Value:
    return Value(BINARY, _varint(len(data)) + data)


def struct(fields: Mapping[int, Value]) -> bytes:
    """The ids are below 16."""
    pieces: list[bytes] = []
    before = 0
    for id, (kind, data) in sorted(fields.items()):
        pieces += bytes([16 * (id - before) + kind]), data
        before = id
    return b"".join([*pieces, bytes([STOP])])


def struct_list(count: int, pieces: Sequence[bytes]) -> Value:
    """The pieces are that many structs, end to end."""
    header = bytes([16 * min(count, LONG_LIST) + STRUCT]) + (_varint(count) if count >= LONG_LIST else b"")
    return Value(LIST, b"".join([header, *pieces]))
