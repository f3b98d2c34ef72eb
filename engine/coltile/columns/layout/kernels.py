"""Move a matrix between orders, through a row-major block of 32 columns that stays in the cache.

Columns enter and leave the block by transposing squares of 16-byte vectors, which every CPU has. Tiles enter
and leave it as runs of neighbouring columns, placed by the order's table of offsets.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.addresses import aligned
from coltile.devices.intrinsics import BIT, BYTE, INT64, Emitter, prefetch
from coltile.devices.jit import Loop, address, ir, least, pointer, types
from coltile.types.layouts import GROUP_COLUMNS, Layout, tile_offsets

_VECTOR_BYTES = 16
# One column's share of a block. For every item size, it holds a whole number of tiles' rows.
_STRIP_BYTES = 256
_BLOCK_BYTES = GROUP_COLUMNS * _STRIP_BYTES
_SHORT_RUN = 4

_COLUMNS, _ROWS, _WHOLE_RUNS, _SHORT_RUNS = range(4)


class _Side(NamedTuple):
    """How the source or the target of a move is stored."""

    kind: int
    start: int
    ld: int
    table: NDArray[np.int64]
    """The address of each column, or the offset of each run of a block."""


def pack_on_cpu(columns: Sequence[NDArray[Any]], layout: Layout, out: NDArray[Any]) -> None:
    if layout.order == "col":
        for column, place in zip(columns, out.reshape(layout.columns, layout.rows), strict=True):
            place[:] = column.view(out.dtype)
    else:
        _move(_Side(_COLUMNS, 0, 0, jit.addresses(columns)), layout, out)


def relayout_on_cpu(data: NDArray[Any], source: Layout, target: Layout, out: NDArray[Any]) -> None:
    if source.order == target.order and not target.tiled:
        out[:] = data.view(out.dtype)
    else:
        _move(_side(data, source), target, out)


def _side(data: NDArray[Any], layout: Layout) -> _Side:
    if layout.tiled:
        kind, runs = _runs(layout.order, data.itemsize)
        return _Side(kind, address(data), layout.ld, runs)
    if layout.order == "row":
        return _Side(_ROWS, address(data), layout.ld, np.zeros(0, np.int64))
    starts = np.arange(layout.columns, dtype=np.int64) * layout.ld * data.itemsize
    return _Side(_COLUMNS, 0, 0, address(data) + starts)


@cache
def _runs(order: str, item_bytes: int) -> tuple[int, NDArray[np.int64]]:
    """The longest kind of run that an order keeps together, and where each run of a block goes, in bytes."""
    tile = tile_offsets(order)
    tiles = np.arange(0, _BLOCK_BYTES // item_bytes, tile.size, dtype=np.int64)
    offsets = (tiles[:, None] + tile.ravel()).ravel()
    for kind, length in (_WHOLE_RUNS, GROUP_COLUMNS), (_SHORT_RUNS, _SHORT_RUN):
        if (np.diff(offsets.reshape(-1, length)) == 1).all():
            return kind, offsets[::length] * item_bytes
    raise NotImplementedError(f"the order {order!r} does not keep {_SHORT_RUN} neighbouring columns together")


def _move(source: _Side, layout: Layout, out: NDArray[Any]) -> None:
    target = _side(out, layout)
    sides = np.array([(*side[:3], address(side.table)) for side in (source, target)], np.int64)
    scratch = aligned((_BLOCK_BYTES + _VECTOR_BYTES * _STRIP_BYTES,), np.uint8)
    # Long strips suit columns and tiles. Rows are best finished while their cache lines are at hand.
    pass_rows = 2 * _STRIP_BYTES if _ROWS in (source.kind, target.kind) else layout.rows
    move = _kernel(jit.UNSIGNED[out.itemsize])
    move(address(sides), layout.rows, layout.columns, pass_rows, address(scratch))


@jit.intrinsic
def _size_of(_: Any, item: Any) -> Any:
    """The bytes in an item of a NumPy scalar type, as a constant."""
    return types.int64(item), lambda *_: INT64(item.instance_type.bitwidth // 8)


@jit.intrinsic
def _transpose(_: Any, item: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Transpose a square whose lines are one vector each, from address to address."""
    bits = item.instance_type.bitwidth
    lanes = 8 * _VECTOR_BYTES // bits
    half = lanes // 2
    zips = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target = (builder.inttoptr(place, BYTE.as_pointer()) for place in arguments[1::2])
        source_stride, target_stride = arguments[2::2]
        emitter, vector = Emitter(builder), ir.VectorType(ir.IntType(bits), lanes)
        lines = [emitter.load(vector, source, builder.mul(source_stride, INT64(i))) for i in range(lanes)]
        # Each round of interleaving rotates the bits of (line, lane) by one.
        for _ in range(half.bit_length()):
            lines = [emitter.shuffle(lines[i], lines[i + half], order) for i in range(half) for order in zips]
        for i, line in enumerate(lines):
            emitter.store(line, target, builder.mul(target_stride, INT64(i)))

    return types.void(item, *[types.int64] * 4), emit


@jit.intrinsic
def _exchange(_: Any, leaving: Any, inside: Any, outside: Any, count: Any) -> Any:
    """Copy bytes from the scratch space to the matrix if `leaving`, and the other way if not."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        leaving, *ends, count = arguments
        inside, outside = (builder.inttoptr(end, BYTE.as_pointer()) for end in ends)
        target, source = builder.select(leaving, outside, inside), builder.select(leaving, inside, outside)
        # A constant count becomes plain moves.
        Emitter(builder).call("llvm.memcpy.p0.p0.i64", ir.VoidType(), target, source, count, BIT(0))

    return types.void(types.boolean, types.int64, types.int64, types.int64), emit


@jit.subroutine
def _exchange_columns(
    leaving: bool, block_at: int, item: Any, table: Any, top: int, height: int, left: int, width: int
) -> None:
    """Strips in between keep ragged ends, and columns that share cache sets, away from the transposes."""
    size = _size_of(item)
    lanes, strips_at, line_bytes = _VECTOR_BYTES // size, block_at + _BLOCK_BYTES, GROUP_COLUMNS * size
    for column in range(0, width, lanes):
        square_at = block_at + column * size
        if leaving:
            for row in range(0, height, lanes):
                _transpose(item, square_at + row * line_bytes, line_bytes, strips_at + row * size, _STRIP_BYTES)
        for lane in range(least(lanes, width - column)):
            outside = table[left + column + lane] + top * size
            for line in range(0, _STRIP_BYTES, 64):
                prefetch(outside + _STRIP_BYTES + line)
            _exchange(leaving, strips_at + lane * _STRIP_BYTES, outside, height * size)
        if not leaving:
            for row in range(0, height, lanes):
                _transpose(item, strips_at + row * size, _STRIP_BYTES, square_at + row * line_bytes, line_bytes)


@jit.subroutine
def _exchange_rows(leaving: bool, block_at: int, item: Any, first: int, end: int, stride: int, height: int) -> None:
    """Whole lines move even in a narrow group, as far as the matrix's `end`: a constant size is faster."""
    line_bytes = GROUP_COLUMNS * _size_of(item)
    for row in range(height):
        inside, outside = block_at + row * line_bytes, first + row * stride
        if outside + line_bytes <= end:
            _exchange(leaving, inside, outside, line_bytes)
        else:
            _exchange(leaving, inside, outside, end - outside)


@jit.subroutine
def _exchange_runs(leaving: bool, block_at: int, item: Any, kind: int, table: Any, first: int, lines: int) -> None:
    line_bytes, run_bytes = GROUP_COLUMNS * _size_of(item), _SHORT_RUN * _size_of(item)
    runs = GROUP_COLUMNS // _SHORT_RUN
    for row in range(lines):
        inside = block_at + row * line_bytes
        prefetch(first + row * line_bytes + _BLOCK_BYTES)
        if kind == _WHOLE_RUNS:
            _exchange(leaving, inside, first + table[row], line_bytes)
        else:
            for run in range(runs):
                _exchange(leaving, inside + run * run_bytes, first + table[row * runs + run], run_bytes)


@jit.kernel
def _kernel(item: Any) -> Loop:
    size = np.dtype(item).itemsize
    strip_rows = _STRIP_BYTES // size

    def move(sides_at: int, rows: int, columns: int, pass_rows: int, block_at: int) -> None:
        block = pointer(block_at, item)
        for first_row in range(0, rows, pass_rows):
            # Backwards, so that what a narrow last group spills into the next row is then overwritten.
            for left in range((columns - 1) & -GROUP_COLUMNS, -1, -GROUP_COLUMNS):
                width = least(GROUP_COLUMNS, columns - left)
                for top in range(first_row, least(first_row + pass_rows, rows), strip_rows):
                    height = least(strip_rows, rows - top)
                    for leaving in False, True:
                        side = pointer(sides_at + 32 * leaving, np.int64)
                        kind, start, ld, table = side[0], side[1], side[2], pointer(side[3], np.int64)
                        if kind == _COLUMNS:
                            _exchange_columns(leaving, block_at, item, table, top, height, left, width)
                        elif kind == _ROWS:
                            first, end = start + (top * ld + left) * size, start + rows * ld * size
                            _exchange_rows(leaving, block_at, item, first, end, ld * size, height)
                        else:
                            lines = least(strip_rows, ld // GROUP_COLUMNS - top)
                            if leaving and (width < GROUP_COLUMNS or height < lines):
                                for row in range(lines):
                                    kept = np.uint8(width if row < height else 0)
                                    for column in range(GROUP_COLUMNS):
                                        block[row * GROUP_COLUMNS + column] *= np.uint8(column) < kept
                            first = start + (left // GROUP_COLUMNS * ld + top * GROUP_COLUMNS) * size
                            _exchange_runs(leaving, block_at, item, kind, table, first, lines)

    return move
