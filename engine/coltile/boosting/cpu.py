"""The CPU's work on blocks: split ranges of their rows, sum their gradients by code, and add leaves to margins.

The inner loops index pointers, since an array's check for a negative index would cost a third of their time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.boosting.blocks import LEAST_TILE_LANES, START, STOP, STRIDE, TILE_FEATURES, WIDTH, Share, View
from coltile.boosting.tree import FEATURE, FIRST_SIDE, LEFT_CHILD, PARENT, ROW_COUNT, SUMS, Features, Wave
from coltile.devices import jit
from coltile.devices.addresses import aligned
from coltile.devices.intrinsics import prefetch
from coltile.devices.jit import Input, Output, ir, pointer, types

MOST_BLOCK_ROWS = 2**16 - 64
"""Rows are uint16. Columns that lay a power of two apart would compete for the same sets of the cache."""
EXPONENTS = 256

COLUMNS, DENSE, ENTRY_ROWS, ENTRY_CODES, ROW_STARTS, ROW_CELLS, GRADIENTS, ORDER, RANGES, ROWS, ENTRIES = range(11)
"""The fields of a block in a table: the addresses of a `View`'s arrays, and two lengths."""

_CELL_BYTES, _COLUMN_BYTES = 16, 24
_PAIR = ir.VectorType(ir.IntType(64), 2)
_AHEAD_ROWS = 40
_SPLIT_ROWS = 8
_SHUFFLES = np.array(
    [
        [
            2 * row + byte
            for row in sorted(range(_SPLIT_ROWS), key=lambda row: ~chosen >> row & 1)
            for byte in (0, 1)
        ]
        for chosen in range(1 << _SPLIT_ROWS)
    ],
    np.uint8,
)
"""For each choice among eight rows, the order of their bytes that has the chosen ones first."""


class _Table(NamedTuple):
    fields: NDArray[np.int64]
    views: Sequence[View]
    """They keep the addresses valid."""


class Kernels:
    """Each thread has its own scratch, and each `Share` its own cells."""

    row_type = np.uint16

    def __init__(self, features: Features, block_rows: int, threads: int, copies: int, wave_nodes: int) -> None:
        self._features = features
        self._cells = aligned((copies, wave_nodes, features.cells, 2), np.int64, np.zeros)
        shapes = {
            "rows": ((block_rows + _AHEAD_ROWS,), np.uint16),
            "widened codes": ((block_rows + 4,), np.uint8),
            "pairs": ((block_rows, 2), np.int64),
            "counts": ((wave_nodes + TILE_FEATURES * 2,), np.int64),
            "cells of unwanted features": ((256, 2), np.int64),
        }
        self._scratch = [[aligned(*each, np.zeros) for each in shapes.values()] for _ in range(threads)]

    def store_gradients(self, gradients: Any, hessians: Any, weights: Any, out: Any, exponents: Any) -> None:
        """Weigh them, round them to float32 pairs, and count each one's exponent. None is all ones."""
        nothing = gradients[:0]
        given = nothing if hessians is None else hessians, nothing if weights is None else weights
        _store_gradients(gradients, *given, out, np.zeros((4, 2, EXPONENTS), np.int64), exponents)

    def prepared(self, views: Sequence[View]) -> _Table:
        """Blocks in the form in which `advance` takes them, any number in one call."""
        fields = [
            (*map(jit.address, (*view.codes, *view[1:])), len(view.order), len(view.codes.row_cells))
            for view in views
        ]
        return _Table(np.array(fields, np.int64).reshape(-1, ENTRIES + 1), views)

    def clear(self, wave: Wave, share: Share) -> None:
        first, stop = self._features.first_cells[[share.features.start, share.features.stop]]
        self._cells[share.copy, : len(wave.nodes), first if share.features.start else 0 : stop] = 0

    def advance(self, thread: int, blocks: Any, defaults: Any, wave: Wave, share: Share) -> None:
        """Split by the wave's routes, and sum its nodes but for the default codes of sparse features."""
        features = wave.features, share.features.start, share.features.stop, self._features.first_cells
        sums = *wave.scales, wave.nodes, *features, self._cells[share.copy]
        _advance(blocks.fields, defaults, *wave.routes, _SHUFFLES, *sums, *self._scratch[thread])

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
def _code_at(_: Any, place: Any, width: Any) -> Any:
    """A code of one, two or four bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place, width = arguments
        word, whole = ir.IntType(32), place.type
        mask = builder.sub(builder.shl(whole(1), builder.mul(width, whole(8))), whole(1))
        return builder.and_(
            builder.zext(builder.load(builder.inttoptr(place, word.as_pointer()), align=1), whole), mask
        )

    return types.int64(types.int64, types.int64), emit


@jit.intrinsic
def _deal_rows(_: Any, source: Any, left: Any, left_order: Any, right: Any, right_order: Any) -> Any:
    """Store eight rows in two places, each in an order of `_SHUFFLES`. LLVM makes one instruction of a shuffle."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.IntType(8), 2 * _SPLIT_ROWS)
        source, *targets = (builder.inttoptr(each, vector.as_pointer()) for each in arguments)
        rows = builder.load(source, align=1)
        for target, order in (targets[:2], targets[2:]):
            places, shuffled = builder.load(order, align=1), vector(None)
            for lane in map(ir.IntType(32), range(vector.count)):
                place = builder.zext(builder.extract_element(places, lane), lane.type)
                shuffled = builder.insert_element(shuffled, builder.extract_element(rows, place), lane)
            builder.store(shuffled, target, align=1)

    return types.void(*[types.int64] * 5), emit


def _emit_load_pair(builder: Any, pair: Any) -> Any:
    return builder.load(builder.inttoptr(pair, _PAIR.as_pointer()), align=16)


def _emit_sum(builder: Any, first_cell: Any, code: Any, amount: Any) -> None:
    """Add a gradient and a hessian to a code's cell, in one operation."""
    cell = builder.gep(builder.inttoptr(first_cell, _PAIR.as_pointer()), [code])
    builder.store(builder.add(builder.load(cell, align=16), amount), cell, align=16)


@jit.intrinsic
def _add_to_cell(_: Any, first_cell: Any, code: Any, pair: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first_cell, code, pair = arguments
        _emit_sum(builder, first_cell, code, _emit_load_pair(builder, pair))

    return types.void(types.int64, types.int64, types.int64), emit


@jit.intrinsic
def _add_to_tile(_: Any, first_cells: Any, codes: Any, pair: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first_cells, codes, pair = arguments
        amount, first_code = _emit_load_pair(builder, pair), builder.inttoptr(codes, ir.IntType(8).as_pointer())
        for lane in range(TILE_FEATURES):
            code = builder.zext(builder.load(builder.gep(first_code, [codes.type(lane)])), codes.type)
            _emit_sum(builder, builder.extract_value(first_cells, lane), code, amount)

    return types.void(first_cells, types.int64, types.int64), emit


@jit.loop
def _advance(
    blocks: Input,
    defaults: Input,
    table: Input,
    sides: Input,
    shuffles: Input,
    gradient_scale: float,
    hessian_scale: float,
    nodes: Input,
    features: Input,
    first_feature: int,
    stop_feature: int,
    first_cells: Input,
    cells: Output,
    gathered: Output,
    widened: Output,
    fixed: Output,
    counts: Output,
    unwanted: Output,
) -> None:
    """A block is summed right after it is split, while its rows and codes are in the cache."""
    rows, pairs = pointer(gathered.ctypes.data, np.uint16), np.int64(fixed.ctypes.data)
    for block in blocks:
        for route in table:
            _split(block, route, defaults[route[FEATURE]], sides, np.int64(shuffles.ctypes.data), gathered, widened)
        if not len(nodes):
            continue
        _gather(block, gradient_scale, hessian_scale, nodes, rows, pairs, counts, cells, first_feature == 0)
        summed = rows, pairs, counts[: len(nodes)], np.int64(cells.ctypes.data), cells.strides[0]
        lanes, spare = counts[len(counts) - 2 * TILE_FEATURES :], np.int64(unwanted.ctypes.data)
        _sum_dense(block, features, first_feature, stop_feature, first_cells, lanes, spare, summed)
        if block[ENTRIES]:
            _sum_sparse(block, first_cells[first_feature], first_cells[stop_feature], summed)


@jit.subroutine
def _split(block: Any, route: Any, default: int, sides: Any, shuffles: int, spare: Any, scratch: Any) -> None:
    """Rows keep their order within each child, so that the codes of a node are read from low to high."""
    rows, rights = pointer(block[ORDER], np.uint16), pointer(spare.ctypes.data, np.uint16)
    ranges, column = (
        pointer(block[RANGES], np.int32),
        pointer(block[COLUMNS] + _COLUMN_BYTES * route[FEATURE], np.int64),
    )
    start, stop = np.int64(ranges[2 * route[PARENT]]), np.int64(ranges[2 * route[PARENT] + 1])
    codes, width, stride = block[DENSE] + column[START], column[WIDTH], column[STRIDE]
    if not width and start < stop:
        entry_rows, entry_codes = pointer(block[ENTRY_ROWS], np.uint16), pointer(block[ENTRY_CODES], np.uint8)
        codes, width, stride = np.int64(scratch.ctypes.data), 1, 1
        widened = pointer(codes, np.uint8)
        for row in range(block[ROWS]):
            widened[row] = default
        for entry in range(column[START], column[STOP]):
            widened[entry_rows[entry]] = entry_codes[entry]
    goes_left = pointer(np.int64(sides.ctypes.data) + route[FIRST_SIDE], np.uint8)
    place = middle = start
    while place + _SPLIT_ROWS <= stop:
        chosen = lefts = 0
        ahead = jit.least(place + _AHEAD_ROWS, stop - _SPLIT_ROWS)
        for lane in range(_SPLIT_ROWS):
            prefetch(codes + stride * rows[ahead + lane])
            side = goes_left[_code_at(codes + stride * rows[place + lane], width)]
            chosen, lefts = chosen | side << lane, lefts + side
        left, right = block[ORDER] + 2 * middle, np.int64(spare.ctypes.data) + 2 * (place - middle)
        _deal_rows(block[ORDER] + 2 * place, left, shuffles + 16 * chosen, right, shuffles + 16 * (255 - chosen))
        place, middle = place + _SPLIT_ROWS, middle + lefts
    while place < stop:
        row = rows[middle] = rights[place - middle] = rows[place]
        place, middle = place + 1, middle + goes_left[_code_at(codes + stride * row, width)]
    for right_place in range(stop - middle):
        rows[middle + right_place] = rights[right_place]
    left = 2 * route[LEFT_CHILD]
    ranges[left], ranges[left + 1], ranges[left + 2], ranges[left + 3] = start, middle, middle, stop


@jit.subroutine
def _gather(
    block: Any,
    gradient_scale: float,
    hessian_scale: float,
    nodes: Any,
    rows: Any,
    fixed: int,
    counts: Any,
    cells: Any,
    adds_totals: bool,
) -> None:
    """Put the rows of the nodes end to end, with their gradients in fixed point."""
    order, ranges, first = pointer(block[ORDER], np.uint16), pointer(block[RANGES], np.int32), 0
    for node in range(len(nodes)):
        start = ranges[2 * nodes[node]]
        counts[node] = ranges[2 * nodes[node] + 1] - start
        for place in range(counts[node]):
            rows[first + place] = order[start + place]
        first += counts[node]
    gradients, pairs, first = block[GRADIENTS], pointer(fixed, np.int64), 0
    for node in range(len(nodes)):
        gradient_sum = hessian_sum = np.int64(0)
        for place in range(first, first + counts[node]):
            prefetch(gradients + 8 * rows[place + _AHEAD_ROWS])
            floats = pointer(gradients + 8 * rows[place], np.float32)
            gradient = pairs[2 * place] = np.int64(np.rint(floats[0] * gradient_scale))
            hessian = pairs[2 * place + 1] = np.int64(np.rint(floats[1] * hessian_scale))
            gradient_sum, hessian_sum = gradient_sum + gradient, hessian_sum + hessian
        first += counts[node]
        if adds_totals:
            cells[node, SUMS, 0] += gradient_sum
            cells[node, SUMS, 1] += hessian_sum
            cells[node, ROW_COUNT, 0] += counts[node]


@jit.subroutine
def _sum_dense(
    block: Any, features: Any, first: int, stop: int, first_cells: Any, lanes: Any, unwanted: int, summed: Any
) -> None:
    """A tile at a time goes through all nodes, so that its codes and cells stay in the nearest caches."""
    tile, wanted = -1, 0
    for turn in range(len(features) + 1):
        # One more turn ends the last tile.
        start = -TILE_FEATURES
        if turn < len(features):
            feature = features[turn]
            column = pointer(block[COLUMNS] + _COLUMN_BYTES * feature, np.int64)
            if not (first <= feature < stop and column[WIDTH]):
                continue
            start, offset = column[START], first_cells[feature] * _CELL_BYTES
            if column[STRIDE] != TILE_FEATURES:
                _sum_column(block[DENSE] + start, column[WIDTH], column[STRIDE], offset, summed)
                continue
        if start - start % TILE_FEATURES != tile:
            if wanted >= LEAST_TILE_LANES:
                _sum_tile(block[DENSE] + tile, lanes, unwanted, summed)
            for lane in range(TILE_FEATURES):
                if 0 < wanted < LEAST_TILE_LANES and lanes[lane]:
                    _sum_column(block[DENSE] + tile + lane, 1, TILE_FEATURES, lanes[lane], summed)
                lanes[lane] = 0
            tile, wanted = start - start % TILE_FEATURES, 0
        if start >= 0:
            lanes[start - tile], wanted = offset, wanted + 1


@jit.subroutine
def _sum_column(codes: int, width: int, stride: int, offset: int, summed: Any) -> None:
    rows, pairs, counts, cells, node_bytes = summed
    first = 0
    for node in range(len(counts)):
        for place in range(first, first + counts[node]):
            prefetch(codes + stride * rows[place + _AHEAD_ROWS])
            code = _code_at(codes + stride * rows[place], width)
            _add_to_cell(cells + node * node_bytes + offset, code, pairs + _CELL_BYTES * place)
        first += counts[node]


@jit.subroutine
def _sum_tile(codes: int, lanes: Any, unwanted: int, summed: Any) -> None:
    """`lanes` has the offset of each wanted feature's cells, and 0 for another. Its second half is scratch."""
    rows, pairs, counts, cells, node_bytes = summed
    own, first = lanes[TILE_FEATURES:], 0
    for node in range(len(counts)):
        for lane in range(TILE_FEATURES):
            own[lane] = cells + node * node_bytes + lanes[lane] if lanes[lane] else unwanted
        first_cells = own[0], own[1], own[2], own[3], own[4], own[5], own[6], own[7]
        for place in range(first, first + counts[node]):
            prefetch(codes + TILE_FEATURES * rows[place + _AHEAD_ROWS])
            _add_to_tile(first_cells, codes + TILE_FEATURES * rows[place], pairs + _CELL_BYTES * place)
        first += counts[node]


@jit.subroutine
def _sum_sparse(block: Any, first_cell: int, stop_cell: int, summed: Any) -> None:
    rows, pairs, counts, cells, node_bytes = summed
    starts, row_cells, first = pointer(block[ROW_STARTS], np.uint32), pointer(block[ROW_CELLS], np.uint32), 0
    last_row = block[ROWS] - 1
    for node in range(len(counts)):
        for place in range(first, first + counts[node]):
            # The rows past the last that was gathered are of another block.
            row, near = np.int64(rows[place]), jit.least(np.int64(rows[place + _AHEAD_ROWS // 4]), last_row)
            prefetch(block[ROW_STARTS] + 4 * rows[place + _AHEAD_ROWS // 2])
            prefetch(block[ROW_CELLS] + 4 * starts[near])
            prefetch(block[ROW_CELLS] + 4 * starts[near + 1])
            for entry in range(starts[row], starts[row + 1]):
                if first_cell <= row_cells[entry] < stop_cell:
                    _add_to_cell(cells + node * node_bytes, row_cells[entry], pairs + _CELL_BYTES * place)
        first += counts[node]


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
