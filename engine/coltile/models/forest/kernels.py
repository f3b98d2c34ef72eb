"""Score rows with trees. A block of rows is swept through each tree's top levels, and walks what lies below.

A row's place in the top levels is a byte, its slot. The root has slot 0. A split's outside child keeps the slot,
and its inside child gets a new one, so a split is one move for each run of codes in its set: "the rows in this slot
whose code lies in this run go to that slot". A sweep of moves has no branch and no lookup, so LLVM does it for a
whole vector of rows at a time.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.addresses import LINE_BYTES, aligned
from coltile.devices.jit import Input, Output
from coltile.models.forest.building import CHILD, COUNT, FEATURE, FIRST, Trees

SLOTS = 256
MOVES_AT_ONCE = 4

_MOST_MOVES = 640
"""Every row pays for every move, but a step of a walk costs as much as some two hundred of them."""

Move = tuple[int, int, int, int, int]
"""A feature, the first code of a run and how many it has, the slot that rows leave and the one that they go to."""
_BLOCK_ROWS = 4096
_BLOCK_CELLS = 1 << 18


class TopLevels(NamedTuple):
    moves: NDArray[np.int32]
    """Moves by fields, parents first."""
    starts: NDArray[np.int64]
    """Each tree's first move, and then the number of moves. All are multiples of `MOVES_AT_ONCE`."""
    exits: NDArray[np.int32]
    """Trees by slots: the node where a row is after the moves."""
    whole: NDArray[np.bool_]
    """For each tree, whether all its exits are leaves."""


class Prepared:
    def __init__(self, trees: Trees) -> None:
        self.trees = trees
        self.flat = trees._replace(nodes=trees.nodes.reshape(-1))
        """The four fields of each node in a row, which spares a walk its multiplications."""

    @cached_property
    def top_levels(self) -> TopLevels:
        """Made when a batch first has enough rows to use them."""
        count = len(self.trees.outputs)
        exits, whole = np.zeros((count, SLOTS), np.int32), np.zeros(count, np.bool_)
        tables = [np.empty((0, 5), np.int32)]
        for tree in range(count):
            moves, nodes, whole[tree] = _moves_of(self.trees, tree)
            exits[tree, : len(nodes)] = nodes
            idle = [(0, 0, 0, 0, 0)] * (-len(moves) % MOVES_AT_ONCE)
            tables.append(np.array(moves + idle, np.int32).reshape(-1, 5))
        return TopLevels(np.concatenate(tables), np.cumsum([len(table) for table in tables]), exits, whole)


def _moves_of(trees: Trees, tree: int) -> tuple[list[Move], list[int], bool]:
    """The moves of a tree's first splits, the node of each slot, and whether that was the whole tree."""
    root, stop = trees.roots[tree : tree + 2].tolist()
    moves: list[Move] = []
    exits, slots = [root], {root: 0}
    for node, (feature, first, count, child) in enumerate(trees.nodes[root:stop][: 2 * SLOTS].tolist(), root):
        if child == node:
            continue
        runs = [(first, count)] if first >= 0 else _runs(trees.sets[~first:], count)
        if len(moves) + len(runs) > _MOST_MOVES or len(exits) == SLOTS:
            return moves, exits, False
        source, target = slots[node], len(exits)
        moves += [(feature, low, length, source, target) for low, length in runs]
        slots[child], slots[child + 1] = source, target
        exits[source] = child
        exits.append(child + 1)
    return moves, exits, stop - root < 2 * SLOTS


def _runs(bits: NDArray[Any], count: int) -> list[tuple[int, int]]:
    inside = np.zeros(count + 2, np.uint8)
    inside[1:-1] = np.unpackbits(bits[: count // 8 + 1], count=count, bitorder="little")
    changes = np.flatnonzero(inside[1:] != inside[:-1]).tolist()
    return [(low, high - low) for low, high in zip(changes[::2], changes[1::2], strict=True)]


def add_to_few_rows(prepared: Prepared, columns: Sequence[NDArray[Any]], totals: NDArray[Any]) -> None:
    _walk_each_row(*prepared.flat, np.ascontiguousarray(columns, np.uint32), totals)


def add_to_batch(prepared: Prepared, columns: Sequence[NDArray[Any]], totals: NDArray[Any]) -> None:
    rows = totals.shape[1]
    block_rows = min(rows, _BLOCK_ROWS, max(_BLOCK_CELLS // len(columns), 4 * LINE_BYTES))
    block_rows += -block_rows % LINE_BYTES
    sizes = np.array([column.itemsize for column in columns])
    block = aligned((len(columns), block_rows), jit.UNSIGNED[sizes.max()])
    slots, reached, walkers = (aligned((block_rows,), dtype) for dtype in (np.uint8, np.uint32, np.uint32))
    scratch = block, slots, reached, walkers, np.empty(SLOTS, totals.dtype)
    _score_blocks(*prepared.flat, *prepared.top_levels, jit.addresses(columns), sizes, *scratch, totals)


@jit.inlined
def _step(nodes: Any, sets: Any, node: Any, codes: Any, row: Any) -> Any:
    """The child that a row goes to."""
    code = np.int64(codes[np.uint32(nodes[4 * node + FEATURE]), row])
    first, count = nodes[4 * node + FIRST], nodes[4 * node + COUNT]
    if first >= 0:
        inside = np.uint64(code - first) < np.uint64(count)
    else:
        inside = code < count and (sets[np.uint64(~first + (code >> 3))] >> (code & 7)) & 1 == 1
    return np.uint32(nodes[4 * node + CHILD] + inside)


@jit.loop
def _walk_each_row(
    nodes: Input, sets: Input, values: Input, roots: Input, outputs: Input, codes: Input, totals: Output
) -> None:
    for tree in range(len(outputs)):
        for row in range(totals.shape[1]):
            node = np.uint32(roots[tree])
            while nodes[4 * node + CHILD] != node:
                node = _step(nodes, sets, node, codes, row)
            for k in range(values.shape[1]):
                totals[outputs[tree] + k, row] += values[node, k]


@jit.loop
def _score_blocks(
    nodes: Input,
    sets: Input,
    values: Input,
    roots: Input,
    outputs: Input,
    moves: Input,
    starts: Input,
    exits: Input,
    whole: Input,
    addresses: Input,
    sizes: Input,
    block: Output,
    slots: Output,
    reached: Output,
    walkers: Output,
    by_slot: Output,
    totals: Output,
) -> None:
    width = values.shape[1]
    for start in range(0, totals.shape[1], len(slots)):
        rows = jit.least(len(slots), totals.shape[1] - start)
        for feature in range(len(block)):
            _copy_codes(addresses[feature] + start * sizes[feature], sizes[feature], rows, block[feature])
        for tree in range(len(outputs)):
            for row in range(rows):
                slots[row] = 0
            for move in range(starts[tree], starts[tree + 1], MOVES_AT_ONCE):
                _sweep(moves[move:], block, rows, slots)
            exit = exits[tree]
            if not whole[tree]:
                for row in range(rows):
                    reached[row] = exit[slots[row]]
                _walk_block(nodes, sets, block, rows, reached, walkers)
            for k in range(width):
                total = totals[outputs[tree] + k, start:]
                if whole[tree]:
                    for slot in range(len(exit)):
                        by_slot[slot] = values[exit[slot], k]
                    for row in range(rows):
                        total[row] += by_slot[slots[row]]
                else:
                    for row in range(rows):
                        total[row] += values[reached[row], np.uint64(k)]


@jit.subroutine
def _copy_codes(address: int, size: int, rows: int, out: Any) -> None:
    """All features get one width, and lie close together in the cache."""
    if size == 1:
        _copy(jit.pointer(address, np.uint8), rows, out)
    elif size == 2:
        _copy(jit.pointer(address, np.uint16), rows, out)
    else:
        _copy(jit.pointer(address, np.uint32), rows, out)


@jit.inlined
def _copy(codes: Any, rows: int, out: Any) -> None:
    for row in range(rows):
        out[row] = codes[row]


@jit.subroutine
def _sweep(moves: Any, block: Any, rows: int, slots: Any) -> None:
    """Make the first `MOVES_AT_ONCE` moves, while a row's slot stays in a register."""
    a, b = _unpack(moves[0], block), _unpack(moves[1], block)
    c, d = _unpack(moves[2], block), _unpack(moves[3], block)
    for row in range(rows):
        slots[row] = _move(d, row, _move(c, row, _move(b, row, _move(a, row, slots[row]))))


@jit.inlined
def _unpack(move: Any, block: Any) -> Any:
    feature, first, count, source, target = move
    return block[feature], block.dtype.type(first), block.dtype.type(count), np.uint8(source), np.uint8(target)


@jit.inlined
def _move(move: Any, row: int, slot: Any) -> Any:
    codes, first, count, source, target = move
    inside = codes.dtype.type(codes[row] - first) < count
    return target if inside & (slot == source) else slot


@jit.subroutine
def _walk_block(nodes: Any, sets: Any, block: Any, rows: int, reached: Any, walkers: Any) -> None:
    """Take each row from the node that it has reached to its leaf.

    All rows take one step before any takes the next, so that none waits for its own last lookup.
    """
    for row in range(rows):
        walkers[row] = row
    listed = rows
    while True:
        walking = 0
        for place in range(listed):
            row = walkers[place]
            reached[row] = node = _step(nodes, sets, reached[row], block, row)
            walking += nodes[4 * node + CHILD] != node
        if not walking:
            return
        if 2 * walking < listed:
            listed = _strike_off_arrivals(nodes, reached, walkers, listed)


@jit.subroutine
def _strike_off_arrivals(nodes: Any, reached: Any, walkers: Any, listed: int) -> int:
    kept = 0
    for place in range(listed):
        row = walkers[place]
        walkers[np.uint64(kept)] = row
        kept += nodes[4 * reached[row] + CHILD] != reached[row]
    return kept
