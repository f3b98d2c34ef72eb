"""Take a footer's Thrift structs apart, and put new ones together from the pieces."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.io.parquet.paths import IrregularError
from coltile.kernels.cpu.plain.thrift import BINARY, FALSE, I32, I64, LIST, LONG_LIST, STOP, STRUCT, value_places


class Value(NamedTuple):
    kind: int
    data: bytes


class Field(NamedTuple):
    """Where a value lies."""

    kind: int
    start: int
    stop: int

    def value(self, data: NDArray[np.uint8]) -> Value:
        return Value(self.kind, data[self.start : self.stop].tobytes())


def fields_of(data: NDArray[np.uint8], at: int) -> dict[int, Field]:
    """Those of the struct at a place, by their ids, which must rise in short steps. Raises `IrregularError`."""
    fields, id = {}, 0
    while at < len(data) and data[at] != STOP:
        step, kind = divmod(int(data[at]), 16)
        if step == 0:
            raise IrregularError
        id += step
        fields[id] = Field(kind, at + 1, at + 1 if kind <= FALSE else int(_places(data, at + 1, kind, 1)[1]))
        at = fields[id].stop
    return fields


def structs_of(data: NDArray[np.uint8], field: Field | None) -> NDArray[np.int64]:
    """Where the structs of a list begin, and where the last ends. Raises `IrregularError`."""
    if field is None or field.kind != LIST or data[field.start] % 16 != STRUCT:
        raise IrregularError
    count, at = int(data[field.start]) // 16, field.start + 1
    if count == LONG_LIST:
        start, at = _places(data, at, I32, 1).tolist()
        count = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[start:at].tolist()))
    return _places(data, at, STRUCT, count)


def _places(data: NDArray[np.uint8], at: int, kind: int, count: int) -> NDArray[np.int64]:
    if (places := value_places(data, at, kind, count)) is None:
        raise IrregularError
    return places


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
