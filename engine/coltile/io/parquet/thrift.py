"""Put Thrift structs together, for a footer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from coltile.io.parquet.thrift_kernels import BINARY, I32, I64, LIST, LONG_LIST, STOP, STRUCT


class Value(NamedTuple):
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
