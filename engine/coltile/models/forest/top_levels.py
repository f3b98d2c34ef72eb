"""Turn the top levels of each tree into a list of moves that all rows of a block can make at once.

A row's place in them is a byte, its slot. The root has slot 0. A split's outside child keeps the slot, and
its inside child gets a new one, so a split is one move for each run of codes in its set: "the rows in this slot
whose code lies in this run go to that slot".
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.models.forest.building import Trees

SLOTS = 256
MOVES_AT_ONCE = 4

_MOST_MOVES = 640
"""Every row pays for every move, but a step of a walk costs as much as some two hundred of them."""

Move = tuple[int, int, int, int, int]
"""A feature, the first code of a run and how many it has, the slot that rows leave and the one that they go to."""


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
