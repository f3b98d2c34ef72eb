"""Count codes and sum their weights, with one vector addition for each code.

Rows are added to four small tables at once, for four columns or for one column's rows in turn. That shares
the loading of weights, and a run of equal codes does not make every addition wait for the one before.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.addresses import aligned
from coltile.devices.intrinsics import INT32, INT64, Emitter, Value
from coltile.devices.jit import Input, Loop, Output, address, ir, least, pointer, types

_TABLES = 4
_WEIGHTS_PER_PASS = 3
# Few enough for the weights to stay in the cache while the columns take their turns.
_BLOCK_ROWS = 1 << 15
# Past this, or with fewer rows than codes, clearing and merging the tables costs more than they save.
_MAX_TABLE_CODES = 1024
# A cache line between tables takes stray codes, and keeps equal codes out of one cache set.
_SPARE = 8


def count_on_cpu(
    columns: Sequence[NDArray[Any]],
    spans: Sequence[range],
    weights: Sequence[NDArray[Any]],
    cells: NDArray[Any],
) -> None:
    stride, cells_at = cells.shape[1], address(cells)
    by_size: dict[int, list[tuple[int, int, int]]] = {}
    large_columns, large_spans = [], []
    for codes, span in zip(columns, spans, strict=True):
        if len(span) <= min(_MAX_TABLE_CODES, len(codes)):
            entry = address(codes), cells_at + 8 * stride * span.start, len(span)
            by_size.setdefault(codes.itemsize, []).append(entry)
        else:
            large_columns.append(codes)
            large_spans.append(span)

    # All is compiled before any cell changes, so that the plain form can still take over.
    passes = []
    for size, entries in by_size.items():
        for first in range(0, max(len(weights), 1), _WEIGHTS_PER_PASS):
            add = _kernel(jit.UNSIGNED[size], min(_WEIGHTS_PER_PASS, len(weights) - first))
            passes.append((add, np.array(entries, np.int64), first))
    weight_table = jit.addresses(weights)
    scratch = aligned((8 * _TABLES * (_MAX_TABLE_CODES * (1 + _WEIGHTS_PER_PASS) + _SPARE),), np.uint8)
    for add, table, first in passes:
        add(address(table), len(table), len(columns[0]), stride, address(weight_table), first, address(scratch))
    for codes, span in zip(large_columns, large_spans, strict=True):
        _count(codes, cells[span.start : span.stop])
        for slot, weight in enumerate(weights, 1):
            _sum(codes, weight, slot, cells[span.start : span.stop])


@jit.loop
def _count(codes: Input, cells: Output) -> None:
    for row in range(len(codes)):
        if codes[row] < len(cells):
            cells[codes[row], 0] += 1


@jit.loop
def _sum(codes: Input, weight: Input, slot: int, cells: Output) -> None:
    for row in range(len(codes)):
        if codes[row] < len(cells):
            cells[codes[row], slot] += weight[row]


@jit.intrinsic
def _add_rows(
    _: Any, codes: Any, limits: Any, weights: Any, count: Any, row: Any, step: Any, table: Any, gap: Any
) -> Any:
    """Add (1, *weights) of row ``row + i * step`` of ``codes[i]`` to table i, where tables are `gap` apart.

    A wide code past ``limits[i]`` goes to that cell. A table has a cell for every one-byte code.
    """
    num_weights = count.literal_value
    cell = ir.VectorType(ir.DoubleType(), 1 << num_weights.bit_length())

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        codes, limits, weights = (Emitter(builder).items(group) for group in arguments[:3])
        row, _, table, gap = arguments[4:]
        emitter, item = Emitter(builder), context.get_value_type(signature.args[0].dtype.dtype)
        # All loads come first, since LLVM cannot merge or move them past a store that might alias.
        additions: list[tuple[Value, Value]] = []
        for i, (column, limit) in enumerate(zip(codes, limits, strict=True)):
            place, addend = builder.add(row, INT64(i * step.literal_value)), cell(1.0)
            for lane, weight in enumerate(weights[:num_weights], 1):
                addend = builder.insert_element(addend, emitter.load(cell.element, weight, place), INT32(lane))
            code = builder.zext(emitter.load(item, column, place), INT64)
            if item.width > 8:
                code = builder.select(builder.icmp_unsigned("<", code, limit), code, limit)
            additions.append(
                (builder.add(builder.mul(gap, INT64(i)), builder.mul(code, INT64(cell.count))), addend)
            )
        for offset, addend in additions:
            emitter.store(builder.fadd(emitter.load(cell, table, offset), addend), table, offset)

    return types.void(codes, limits, weights, count, types.int64, step, table, types.int64), emit


@jit.kernel
def _kernel(item: Any, num_weights: int) -> Loop:
    lanes = 1 << num_weights.bit_length()
    one_byte = item is np.uint8

    def add_by_tables(
        columns_at: int, count: int, rows: int, stride: int, weights_at: int, skipped: int, tables_at: int
    ) -> None:
        """Add the weights that follow the `skipped` ones, and the counts if there are none such."""
        tables, places = pointer(tables_at, np.float64), pointer(weights_at + 8 * skipped, np.int64)
        weights = (
            pointer(places[0] if num_weights > 0 else 0, np.float64),
            pointer(places[1] if num_weights > 1 else 0, np.float64),
            pointer(places[2] if num_weights > 2 else 0, np.float64),
        )
        gap = (256 if one_byte else _MAX_TABLE_CODES) * lanes + _SPARE
        for start in range(0, rows, _BLOCK_ROWS):
            stop = least(start + _BLOCK_ROWS, rows)
            column = 0
            while column < count:
                entries = pointer(columns_at + 24 * column, np.int64)
                # The distance between the entries of two tables: a column that is left over takes them all.
                apart = 3 if column + _TABLES <= count else 0
                a, b, c, d = 0, apart, 2 * apart, 3 * apart
                codes = (
                    pointer(entries[a], item),
                    pointer(entries[b], item),
                    pointer(entries[c], item),
                    pointer(entries[d], item),
                )
                limits = entries[a + 2], entries[b + 2], entries[c + 2], entries[d + 2]
                for table in range(_TABLES):
                    for index in range(least(entries[table * apart + 2] * lanes, gap)):
                        tables[table * gap + index] = 0

                row = start
                if apart:
                    while row < stop:
                        _add_rows(codes, limits, weights, num_weights, row, 0, tables, gap)
                        row += 1
                while row + _TABLES <= stop:
                    _add_rows(codes, limits, weights, num_weights, row, 1, tables, gap)
                    row += _TABLES
                while row < stop:
                    _add_rows((codes[0],), (limits[0],), weights, num_weights, row, 0, tables, gap)
                    row += 1

                for table in range(_TABLES):
                    cells = pointer(entries[table * apart + 1], np.float64)
                    for code in range(least(entries[table * apart + 2], 256 if one_byte else _MAX_TABLE_CODES)):
                        cell = table * gap + code * lanes
                        if not skipped:
                            cells[code * stride] += tables[cell]
                        for lane in range(1, 1 + num_weights):
                            cells[code * stride + skipped + lane] += tables[cell + lane]
                column += _TABLES if apart else 1

    return add_by_tables
