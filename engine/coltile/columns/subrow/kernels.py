"""Copy chosen rows of many columns, eight rows at a step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.intrinsics import INT32, STREAMS, Emitter
from coltile.devices.jit import Loop, address, ir, pointer, types

_STEP_ROWS = 8
# Few enough for the row numbers to stay in the cache while the columns take their turns.
_SORTED_CHUNK_ROWS = 1 << 15
_ORDER_PROBES = 16


def gather_on_cpu(sources: Sequence[NDArray[Any]], rows: NDArray[np.int64], outs: Sequence[NDArray[Any]]) -> None:
    """Rows in order are read from a few columns side by side. Scattered ones need the cache for one column."""
    by_size: dict[int, list[tuple[int, int]]] = {}
    for source, out in zip(sources, outs, strict=True):
        by_size.setdefault(source.itemsize, []).append((address(source), address(out)))

    # A wrong guess at the order costs only time.
    probes = rows[:: len(rows) // _ORDER_PROBES + 1].tolist()
    is_ordered = sorted(probes) in (probes, probes[::-1])
    chunk_rows = _SORTED_CHUNK_ROWS if is_ordered else len(rows)
    for size, places in by_size.items():
        pairs, fetch = np.array(places, np.int64), _kernel(jit.UNSIGNED[size])
        for start in range(0, len(rows), chunk_rows):
            chunk = rows[start : start + chunk_rows]
            fetch(address(pairs), len(pairs), is_ordered, address(chunk), len(chunk), start)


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
        rows = emitter.items(rows)
        items = ir.VectorType(item, len(rows))(None)
        for lane, row in enumerate(rows):
            items = builder.insert_element(items, emitter.load(item, source, row), INT32(lane))
        emitter.store(items, out, place)

    return types.void(source, rows, out, types.int64), emit


@jit.kernel
def _kernel(item: Any) -> Loop:
    def fetch_rows(pairs_at: int, columns: int, side_by_side: int, rows_at: int, count: int, start: int) -> None:
        """Between pairs of (source, out) addresses, copy some rows to the places from `start` on."""
        pairs, rows = pointer(pairs_at, np.int64), pointer(rows_at, np.int64)
        whole = count & -_STEP_ROWS
        left = 0
        while left < columns:
            width = STREAMS if side_by_side and left + STREAMS <= columns else 1
            source_at, out = pairs[2 * left], pointer(pairs[2 * left + 1], item)
            i = 0
            if width == 1:
                while i < whole:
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
