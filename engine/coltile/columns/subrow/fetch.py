"""Copy rows one by one, in any order, for one column or a few side by side."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.jit import Loop, address, ir, pointer, types
from coltile.devices.vectors import INT32, INT64, STREAMS, Emitter, prefetch

_STEP_ROWS = 8


def fetch(
    pairs: NDArray[np.int64],
    item: Any,
    rows: NDArray[Any],
    start: int,
    *,
    side_by_side: bool = False,
    ahead_rows: int = 0,
    preload_bytes: int = 0,
) -> None:
    """Between pairs of (source, out) addresses, copy `rows` to the places from `start` on.

    Two hints serve one column at a time: `ahead_rows` for rows that climb too unevenly for the CPU to
    foresee, and `preload_bytes` to stream a column into the cache before scattered rows miss all its lines.
    """
    loop = _kernel(item, rows.dtype.type)
    loop(address(pairs), len(pairs), side_by_side, address(rows), len(rows), start, ahead_rows, preload_bytes)


@jit.intrinsic
def _read_step(_: Any, rows: Any, start: Any) -> Any:
    """The next few row numbers, as a tuple that stays in registers."""
    step = types.UniTuple(rows.dtype, _STEP_ROWS)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return Emitter(builder).load(context.get_value_type(step), *arguments)

    return step(rows, types.int64), emit


@jit.intrinsic
def _fetch_step(_: Any, source: Any, rows: Any, out: Any, place: Any) -> Any:
    """Copy a tuple of rows to `out` from `place` on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, rows, out, place = arguments
        emitter, item = Emitter(builder), context.get_value_type(signature.args[0].dtype)
        rows = [builder.zext(row, INT64) for row in emitter.items(rows)]
        items = ir.VectorType(item, len(rows))(None)
        for lane, row in enumerate(rows):
            items = builder.insert_element(items, emitter.load(item, source, row), INT32(lane))
        emitter.store(items, out, place)

    return types.void(source, rows, out, types.int64), emit


@jit.kernel
def _kernel(item: Any, index: Any) -> Loop:
    item_bytes = np.dtype(item).itemsize

    def fetch_rows(
        pairs_at: int,
        columns: int,
        side_by_side: int,
        rows_at: int,
        count: int,
        start: int,
        ahead_rows: int,
        preload_bytes: int,
    ) -> None:
        pairs, rows = pointer(pairs_at, np.int64), pointer(rows_at, index)
        whole = count & -_STEP_ROWS
        left = 0
        while left < columns:
            width = STREAMS if side_by_side and left + STREAMS <= columns else 1
            source_at, out = pairs[2 * left], pointer(pairs[2 * left + 1], item)
            i = 0
            if width == 1:
                for line in range(0, preload_bytes, 64):
                    prefetch(source_at + line)
                while i < whole:
                    if ahead_rows:
                        prefetch(source_at + (rows[i] + ahead_rows) * item_bytes)
                        prefetch(source_at + (rows[i + _STEP_ROWS // 2] + ahead_rows) * item_bytes)
                    _fetch_step(pointer(source_at, item), _read_step(rows, i), out, start + i)
                    i += _STEP_ROWS
            while i < whole:
                step = _read_step(rows, i)
                for stream in range(STREAMS):
                    pair = 2 * (left + stream)
                    source, out = pointer(pairs[pair], item), pointer(pairs[pair + 1], item)
                    _fetch_step(source, step, out, start + i)
                i += _STEP_ROWS
            for column in range(left, left + width):
                source, out = pointer(pairs[2 * column], item), pointer(pairs[2 * column + 1], item)
                for i in range(whole, count):
                    out[start + i] = source[rows[i]]
            left += width

    return fetch_rows
