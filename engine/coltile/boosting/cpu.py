"""The CPU's work on one block: split ranges of its rows, sum their gradients by code, and add leaves to margins.

The inner loops index pointers, since an array's check for a negative index would cost a third of their time.
"""

import threading
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.boosting.blocks import START, STOP, WIDTH, Codes, aligned_zeros
from coltile.boosting.tree import FEATURE, FIRST_SIDE, LEFT_CHILD, PARENT, ROW_COUNT, SUMS, Features, Routes, Wave
from coltile.devices import jit
from coltile.devices.jit import Input, Output, ir, pointer, types
from coltile.devices.vectors import prefetch

MOST_BLOCK_ROWS = 2**16 - 64
"""Rows are uint16. Columns that lay a power of two apart would compete for the same sets of the cache."""
EXPONENTS = 256

_CELL_BYTES = 16
_SIDE_BY_SIDE = 4
_LINE_BYTES = 64
_AHEAD_ROWS = 32


class Kernels:
    """Each of `threads` has its own scratch. Those that share a copy of the histograms take turns at its runs."""

    row_type = np.uint16

    def __init__(self, features: Features, block_rows: int, threads: int, copies: int, wave_nodes: int) -> None:
        self._features = features
        self._runs = features.runs(1 if copies == threads else 2 * -(-threads // copies))
        self._locks = [[threading.Lock() for _ in self._runs] for _ in range(copies)]
        self._cells = aligned_zeros((copies, wave_nodes, features.cells, 2), np.int64)
        self._rows = aligned_zeros((threads, block_rows), np.uint16)
        self._bytes = aligned_zeros((threads, 2, block_rows + 4), np.uint8)
        self._pairs = aligned_zeros((threads, block_rows, 2), np.int64)

    def store_gradients(self, gradients: Any, hessians: Any, weights: Any, out: Any, exponents: Any) -> None:
        """Weigh them, round them to float32 pairs, and count each one's exponent. None is all ones."""
        nothing = gradients[:0]
        given = nothing if hessians is None else hessians, nothing if weights is None else weights
        _store_gradients(gradients, *given, out, np.zeros((4, 2, EXPONENTS), np.int64), exponents)

    def split(self, thread: int, codes: Codes, defaults: Any, routes: Routes, order: Any, ranges: Any) -> None:
        _split(*codes[:4], defaults, *routes, order, ranges, self._rows[thread], self._bytes[thread])

    def clear(self, wave: Wave) -> None:
        self._cells[:, : len(wave.nodes)] = 0

    def sum(self, thread: int, codes: Codes, wave: Wave, gradients: Any, order: Any, ranges: Any) -> None:
        """Add the rows of the wave's nodes to their histograms, but for the default codes of sparse features."""
        rows, pairs = self._rows[thread], self._pairs[thread]
        totals = np.empty((len(wave.nodes), 2, 2), np.int64)
        _gather(gradients, *wave.scales, order, ranges, wave.nodes, rows, pairs, totals)
        cells, locks = self._cells[thread % len(self._locks)], self._locks[thread % len(self._locks)]
        first_cells, first_run = self._features.first_cells, thread // len(self._locks) * 2
        for turn in range(first_run, first_run + len(locks)):
            run = self._runs[turn % len(locks)]
            with locks[turn % len(locks)]:
                _sum_dense(*codes[:2], wave.features, run.start, run.stop, first_cells, rows, pairs, totals, cells)
        if len(codes.row_cells):
            with ExitStack() as stack:
                for lock in locks:
                    stack.enter_context(lock)
                _sum_sparse(codes.row_starts, codes.row_cells, rows, pairs, totals, cells)

    def histograms(self, wave: Wave) -> NDArray[np.int64]:
        """They last until the next wave."""
        first, *others = self._cells[:, : len(wave.nodes)]
        for other in others:
            first += other
        return np.asarray(first)

    def add_leaves(self, leaves: Any, values: Any, order: Any, ranges: Any, margins: Any) -> None:
        _add_leaves(leaves, values, order, ranges, margins)


@jit.loop
def _store_gradients(
    gradients: Input, hessians: Input, weights: Input, out: Output, counts: Output, exponents: Output
) -> None:
    for row in range(len(gradients)):
        weight = weights[row] if len(weights) else 1.0
        out[row, 0] = gradients[row] * weight
        out[row, 1] = hessians[row] * weight if len(hessians) else weight
    # Neighbours count apart, or each would wait for the one before it.
    bits, tallies = pointer(out.ctypes.data, np.uint32), pointer(counts.ctypes.data, np.int64)
    for item in range(2 * len(gradients)):
        tallies[(item & 7) * EXPONENTS + (bits[item] >> 23 & 255)] += 1
    for item in range(8 * EXPONENTS):
        exponents[item // EXPONENTS & 1, item % EXPONENTS] += tallies[item]


@jit.intrinsic
def _code_at(_: Any, column: Any, width: Any, row: Any) -> Any:
    """A code of one, two or four bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        column, width, row = arguments
        word, whole = ir.IntType(32), column.type
        place = builder.inttoptr(builder.add(column, builder.mul(width, row)), word.as_pointer())
        mask = builder.sub(builder.shl(whole(1), builder.mul(width, whole(8))), whole(1))
        return builder.and_(builder.zext(builder.load(place, align=1), whole), mask)

    return types.int64(types.int64, types.int64, types.int64), emit


@jit.intrinsic
def _add_to_cell(_: Any, first_cell: Any, code: Any, pairs: Any, place: Any) -> Any:
    """Add a gradient and a hessian in one operation."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pair = ir.VectorType(ir.IntType(64), 2)
        cell, amount = (
            builder.gep(builder.inttoptr(start, pair.as_pointer()), [index])
            for start, index in (arguments[:2], arguments[2:])
        )
        builder.store(builder.add(builder.load(cell, align=16), builder.load(amount, align=16)), cell, align=16)

    return types.void(types.int64, types.int64, types.int64, types.int64), emit


@jit.loop
def _split(
    columns: Input,
    dense: Input,
    entry_rows: Input,
    entry_codes: Input,
    defaults: Input,
    table: Input,
    sides: Input,
    order: Output,
    ranges: Output,
    spare: Output,
    scratch: Output,
) -> None:
    """Rows keep their order within each child, so that the codes of a node are read from low to high."""
    rows, rights = pointer(order.ctypes.data, np.uint16), pointer(spare.ctypes.data, np.uint16)
    goes_left, widened = pointer(scratch[0].ctypes.data, np.uint8), pointer(scratch[1].ctypes.data, np.uint8)
    for route in table:
        start, stop = np.int64(ranges[route[PARENT], 0]), np.int64(ranges[route[PARENT], 1])
        feature = route[FEATURE]
        width, column = columns[feature, WIDTH], np.int64(dense.ctypes.data) + columns[feature, START]
        if not width:
            default = defaults[feature]
            for row in range(len(order)):
                widened[row] = default
            for entry in range(columns[feature, START], columns[feature, STOP]):
                widened[entry_rows[entry]] = entry_codes[entry]
            width, column = 1, np.int64(scratch[1].ctypes.data)
        side_of = pointer(np.int64(sides.ctypes.data) + route[FIRST_SIDE], np.uint8)
        # In a loop of their own, the misses of the cache overlap.
        for place in range(start, stop):
            goes_left[place] = side_of[_code_at(column, width, rows[place])]
        middle = start
        for place in range(start, stop):
            row = rows[place]
            rows[middle] = rights[place - middle] = row
            middle += goes_left[place]
        for place in range(stop - middle):
            rows[middle + place] = rights[place]
        left = route[LEFT_CHILD]
        ranges[left, 0], ranges[left, 1], ranges[left + 1, 0], ranges[left + 1, 1] = start, middle, middle, stop


@jit.loop
def _gather(
    gradients: Input,
    gradient_scale: float,
    hessian_scale: float,
    order: Input,
    ranges: Input,
    nodes: Input,
    gathered: Output,
    fixed: Output,
    totals: Output,
) -> None:
    """Put the rows of the nodes end to end, with their gradients in fixed point."""
    floats, source = pointer(gradients.ctypes.data, np.float32), pointer(order.ctypes.data, np.uint16)
    rows, pairs = pointer(gathered.ctypes.data, np.uint16), pointer(fixed.ctypes.data, np.int64)
    first = np.int64(0)
    for node in range(len(nodes)):
        start, count = np.int64(ranges[nodes[node], 0]), np.int64(ranges[nodes[node], 1] - ranges[nodes[node], 0])
        gradient_sum = hessian_sum = np.int64(0)
        for place in range(count):
            row = np.int64(source[start + place])
            prefetch(
                np.int64(gradients.ctypes.data) + 8 * source[start + jit.least(place + _AHEAD_ROWS, count - 1)]
            )
            gradient = np.int64(np.rint(floats[2 * row] * gradient_scale))
            hessian = np.int64(np.rint(floats[2 * row + 1] * hessian_scale))
            rows[first + place] = row
            pairs[2 * (first + place)], pairs[2 * (first + place) + 1] = gradient, hessian
            gradient_sum, hessian_sum = gradient_sum + gradient, hessian_sum + hessian
        totals[node, SUMS, 0], totals[node, SUMS, 1] = gradient_sum, hessian_sum
        totals[node, ROW_COUNT, 0], totals[node, ROW_COUNT, 1] = count, 0
        first += count


@jit.loop
def _sum_dense(
    columns: Input,
    dense: Input,
    features: Input,
    first_feature: int,
    stop_feature: int,
    first_cells: Input,
    gathered: Input,
    fixed: Input,
    totals: Input,
    cells: Output,
) -> None:
    """A few columns at a time go through all nodes, so that their codes and cells stay in the nearest caches."""
    rows, pairs, codes = pointer(gathered.ctypes.data, np.uint16), np.int64(fixed.ctypes.data), dense.ctypes.data
    summed_rows = 0
    for node in range(len(totals)):
        summed_rows += totals[node, ROW_COUNT, 0]
        for item in range(0 if first_feature else 4):
            cells[node, item >> 1, item & 1] += totals[node, item >> 1, item & 1]
    # Up to three one-byte features wait for a fourth.
    a = b = c = -1
    for turn in range(len(features) + _SIDE_BY_SIDE - 1):
        if turn >= len(features):
            d, a, b, c = a, b, c, -1
        else:
            d = features[turn]
            if not (first_feature <= d < stop_feature and columns[d, WIDTH]):
                continue
            if columns[d, WIDTH] == 1:
                if a < 0:
                    a, b, c = b, c, d
                    continue
                _sum_four(
                    columns, np.int64(codes), first_cells, a, b, c, d, rows, pairs, totals, summed_rows, cells
                )
                a = b = c = -1
                continue
        if d >= 0:
            column, width, first = np.int64(codes) + columns[d, START], columns[d, WIDTH], 0
            for node in range(len(totals)):
                cell = np.int64(cells.ctypes.data) + node * cells.strides[0] + first_cells[d] * _CELL_BYTES
                for place in range(first, first + totals[node, ROW_COUNT, 0]):
                    _add_to_cell(cell, _code_at(column, width, rows[place]), pairs, place)
                first += totals[node, ROW_COUNT, 0]


@jit.subroutine
def _sum_four(
    columns: Any,
    dense: int,
    first_cells: Any,
    a: int,
    b: int,
    c: int,
    d: int,
    rows: Any,
    pairs: int,
    totals: Any,
    summed_rows: int,
    cells: Any,
) -> None:
    codes_a, codes_b = pointer(dense + columns[a, START], np.uint8), pointer(dense + columns[b, START], np.uint8)
    codes_c, codes_d = pointer(dense + columns[c, START], np.uint8), pointer(dense + columns[d, START], np.uint8)
    # The next columns are fetched at the pace at which these are used up. Scattered reads would wait for each line.
    ahead = dense + columns[d, STOP]
    pace = _SIDE_BY_SIDE * (columns[d, STOP] - columns[d, START]) // (summed_rows + 1) + 1
    pace = 0 if pace > 2 * _LINE_BYTES else pace
    first = 0
    for node in range(len(totals)):
        own = np.int64(cells.ctypes.data) + node * cells.strides[0]
        cells_a, cells_b = own + first_cells[a] * _CELL_BYTES, own + first_cells[b] * _CELL_BYTES
        cells_c, cells_d = own + first_cells[c] * _CELL_BYTES, own + first_cells[d] * _CELL_BYTES
        for place in range(first, first + totals[node, ROW_COUNT, 0]):
            row = rows[place]
            code_a, code_b, code_c, code_d = codes_a[row], codes_b[row], codes_c[row], codes_d[row]
            prefetch(ahead)
            ahead += pace
            _add_to_cell(cells_a, code_a, pairs, place)
            _add_to_cell(cells_b, code_b, pairs, place)
            _add_to_cell(cells_c, code_c, pairs, place)
            _add_to_cell(cells_d, code_d, pairs, place)
        first += totals[node, ROW_COUNT, 0]


@jit.loop
def _sum_sparse(
    row_starts: Input, row_cells: Input, gathered: Input, fixed: Input, totals: Input, cells: Output
) -> None:
    first, pairs = 0, np.int64(fixed.ctypes.data)
    for node in range(len(totals)):
        own = np.int64(cells.ctypes.data) + node * cells.strides[0]
        last = first + totals[node, ROW_COUNT, 0] - 1
        for place in range(first, last + 1):
            row = gathered[place]
            near, far = (
                gathered[jit.least(place + _AHEAD_ROWS // 4, last)],
                gathered[jit.least(place + _AHEAD_ROWS // 2, last)],
            )
            prefetch(np.int64(row_starts.ctypes.data) + 4 * far)
            prefetch(np.int64(row_cells.ctypes.data) + 4 * row_starts[near])
            prefetch(np.int64(row_cells.ctypes.data) + 4 * row_starts[near + np.uint32(1)])
            for entry in range(row_starts[row], row_starts[row + np.uint32(1)]):
                _add_to_cell(own, row_cells[entry], pairs, place)
        first += totals[node, ROW_COUNT, 0]


@jit.loop
def fill_defaults(cells: Output, first_cells: Input, defaults: Input) -> None:
    """Give each sparse feature's default code the rows that its other codes lack."""
    for node in range(len(cells)):
        for feature in range(len(defaults)):
            if defaults[feature] >= 0:
                for part in range(2):
                    rest = cells[node, SUMS, part]
                    for cell in range(first_cells[feature], first_cells[feature + 1]):
                        rest -= cells[node, cell, part]
                    cells[node, first_cells[feature] + defaults[feature], part] += rest


@jit.loop
def _add_leaves(leaves: Input, values: Input, order: Input, ranges: Input, margins: Output) -> None:
    rows = pointer(order.ctypes.data, np.uint16)
    for leaf in range(len(leaves)):
        value = values[leaf]
        for place in range(ranges[leaves[leaf], 0], ranges[leaves[leaf], 1]):
            margins[rows[place]] += value
