"""Thrift's compact protocol for kernels, and the twin of `thrift.chunk_fields`. Nothing in it is trusted.

A *path* is the ids of the fields that lead to a value, as the digits of one number. A list's items have its path.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.intrinsics import on_stack, record, view
from coltile.devices.jit import Loop, address
from coltile.io.parquet.thrift import (
    BINARY,
    BYTE,
    DOUBLE,
    FALSE,
    I16,
    I64,
    LIST,
    LONG_LIST,
    MAX_DEPTH,
    STOP,
    STRUCT,
    TRUE,
)

IRREGULAR, CUT_SHORT = -1, -4
"""What a kernel returns for bytes that are damaged or just unusual, and for those that end too soon."""

_MAX_VARINT_BITS = 63
_BASE = 32
_LONGEST_PATH = _BASE**8
_ELSEWHERE = -1
_LEVEL = record("kind", "left", "path", "start", "id")
"""An open list, with the kind of its items and how many are left, or an open struct, whose kind is `STOP`."""
_LEVELS_BYTES = MAX_DEPTH * _LEVEL.itemsize


def _path(*ids: int) -> int:
    return reduce(lambda path, id: path * _BASE + id, ids)


# By the ids in Parquet's FileMetaData, SchemaElement and RowGroup.
_ELEMENT, _ELEMENT_TYPE, _ELEMENT_CHILDREN = _path(2), _path(2, 1), _path(2, 5)
_GROUP, _CHUNK = _path(4), _path(4, 1)


def chunk_fields(
    data: NDArray[np.uint8], groups: int, leaves: int, fields: Sequence[tuple[int, ...]]
) -> NDArray[np.int64] | None:
    if groups * leaves > len(data):
        return None
    paths = np.array([_path(_CHUNK, *ids) for ids in fields], np.int64)
    out = np.zeros((1 + groups, leaves, 2 + len(paths)), np.int64)
    is_whole = _walking()(address(data), len(data), address(paths), len(paths), address(out), groups, leaves)
    return out if is_whole else None


@jit.subroutine
def varint(raw: Any, at: int) -> tuple[int, int]:
    """A number and the place after it, which is negative for a fault."""
    number, shift = 0, 0
    while at < len(raw):
        byte: Any = np.int64(raw[at])
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
        shift += 7
        if shift > _MAX_VARINT_BITS:
            return 0, IRREGULAR
    return 0, CUT_SHORT


@jit.subroutine
def _next_item(data: Any, at: int, level: Any) -> tuple[int, int, int]:
    """The kind, the path and the place of the next value in a list or struct. The kind `STOP` ends a struct."""
    if level.kind != STOP:
        level.left -= 1
        return level.kind, level.path, at
    step, kind, at = np.int64(data[at] >> 4), np.int64(data[at] & 0xF), at + 1
    level.left = kind != STOP
    level.id += step
    if step == 0 and kind != STOP:
        number, at = varint(data, at)
        level.id = (number >> 1) ^ -(number & 1)
    is_near = 0 <= level.path < _LONGEST_PATH and 0 < level.id < _BASE
    return kind, level.path * _BASE + level.id if is_near else _ELSEWHERE, at  # type: ignore[return-value]


@jit.subroutine
def _enter(data: Any, at: int, kind: int, inner: Any) -> tuple[int, int]:
    """Pass a value, or the header of a list or struct, which `inner` then describes.

    Returns the value as `chunk_fields` has it, and the next place, which is negative for a fault.
    """
    inner.kind, inner.left, inner.start, inner.id = STOP, kind == STRUCT, at, 0
    if kind == LIST and at < len(data):
        inner.kind, inner.left, at = data[at] & 0xF, data[at] >> 4, at + 1
        if inner.left == LONG_LIST:
            inner.left, at = varint(data, at)
        return 0, at if 0 <= inner.left <= len(data) and (inner.kind != STOP or inner.left == 0) else IRREGULAR
    if I16 <= kind <= I64:
        number, at = varint(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == BINARY:
        length, at = varint(data, at)
        return at << 32 | length, at + length if at >= 0 and 0 <= length <= len(data) else IRREGULAR
    if TRUE <= kind <= BYTE or kind == DOUBLE:
        return 0, at + (8 if kind == DOUBLE else 1)
    return 1, at if kind == STRUCT else IRREGULAR


@jit.kernel
def _walking() -> Loop:
    def walk_footer(
        data_at: int, data_bytes: int, paths_at: int, fields: int, out_at: int, groups: int, leaves: int
    ) -> bool:
        data, paths = view(data_at, data_bytes, np.uint8), view(paths_at, fields, np.int64)
        out = view(out_at, (1 + groups) * leaves * (2 + fields), np.int64)
        levels = view(on_stack(_LEVELS_BYTES), MAX_DEPTH, _LEVEL)
        levels[0].kind, levels[0].left, levels[0].path, levels[0].id = STOP, 1, 0, 0
        # Numba would compile the subroutines anew for a literal.
        at: Any = np.int64(0)
        depth, group, leaf, is_leaf = 0, 0, 0, False
        while depth >= 0:
            level, first = levels[depth], (group * leaves + leaf) * (2 + fields)
            is_expected = group <= groups and leaf < leaves
            if level.left == 0:
                if (
                    level.kind == STOP
                    and is_expected
                    and (level.path == _CHUNK or (level.path == _ELEMENT and is_leaf))
                ):
                    out[first], out[first + 1] = level.start, at
                    leaf, is_leaf = leaf + 1, False
                depth -= 1
                continue
            if not 0 <= at < data_bytes or depth + 1 == MAX_DEPTH:
                return False
            kind, path, at = _next_item(data, at, level)
            # The type of a field that is true or false is all there is of it.
            if at < 0 or (level.kind == STOP and kind <= FALSE):
                continue
            value, at = _enter(data, at, kind, levels[depth + 1])
            if kind in (LIST, STRUCT):
                depth += 1
                levels[depth].path = path
            if path == _GROUP and kind == STRUCT:
                group, leaf = group + 1, 0
            elif path in (_ELEMENT_TYPE, _ELEMENT_CHILDREN):
                is_leaf = path == _ELEMENT_TYPE or (is_leaf and value == 0)
            for field in range(fields if is_expected else 0):
                if paths[field] == path:
                    out[first + 2 + field] |= value if level.kind == STOP else 1 << (value & 31)
        return bool(group == groups)

    return walk_footer
