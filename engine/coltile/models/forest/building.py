"""Lay out trees, as any trainer describes them, in the form that the kernels take.

A node's set is the side of its split that missing values do not take. A code past a feature's last is in no set,
and so is read as missing. The kernels check no bounds, so all that could lead one astray is refused here.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FEATURE, FIRST, COUNT, CHILD = range(4)
"""The fields of a node."""
LEAF = -1
_MAX_INDEX = 2**31 - 1
_MAX_DEPTH = 4096
"""The trainers explain a tree by recursion, in memory that grows with the square of its depth."""

Numbers = NDArray[Any]


class Trees(NamedTuple):
    """One or more decision trees over codes, as host arrays.

    A row goes from a node to ``CHILD + 1`` if its code of `FEATURE` is inside the node's set, and else to `CHILD`.
    The set is the `COUNT` codes from `FIRST` on. Where `FIRST` is negative, it is those codes below `COUNT` whose
    bit is 1 in the bytes that start at ``sets[~FIRST]``. A leaf has an empty set and is its own child.
    """

    nodes: NDArray[Any]
    """int32, nodes by fields. Each tree's nodes lie together, level by level."""
    sets: NDArray[Any]
    """uint8, least significant bit first."""
    values: NDArray[Any]
    """float32 or float64, nodes by the outputs that one tree adds to."""
    roots: NDArray[Any]
    """int32: each tree's first node, and then the number of nodes."""
    outputs: NDArray[Any]
    """int32: each tree's first output."""


Move = Callable[[int, float], int | None]
"""From a split's feature and the bins on its left, the bins that are to be there. None leaves it as it is."""


class Inexpressible(Exception):
    """A model has something that a forest over codes cannot say, so its trainer has to score it."""


def require(condition: object, problem: str) -> None:
    """For the readers of saved models."""
    if not condition:
        raise ValueError(problem)


def checked_outputs(count: int, allowed: Container[int], reached: Iterable[int]) -> int:
    """Before anything of that size is made. `reached` has the outputs that some tree adds to."""
    require(count in allowed, f"its classes and offsets do not allow {count:,} outputs")
    require(len(set(reached)) in (0, count), f"not all of its {count:,} outputs have a tree")
    return count


class Tree(NamedTuple):
    """Arrays with an item for each node. Node 0 is the root, and nodes that it does not reach are ignored."""

    left: Numbers
    """The left child, or `LEAF`."""
    right: Numbers
    feature: Numbers
    last_left: Numbers
    """The greatest code that goes left. It may be a whole float, and lie outside the feature's codes."""
    missing_left: NDArray[np.bool_]
    values: Numbers
    """Nodes by outputs. Only those of leaves count."""
    subsets: Mapping[int, tuple[Numbers, bool]]
    """For the nodes that split by category: some codes, and whether they go left. The others go the other way."""
    output: int = 0

    @property
    def arrays(self) -> tuple[Numbers, ...]:
        return self[:6]


def lay_out(trees: Sequence[Tree], num_codes: Sequence[int], base: Numbers) -> tuple[Trees, list[int]]:
    """The trees, and the features that they use, by whose places in that list the nodes name them."""
    trees = trees or [_bare_leaf()]
    for tree in trees:
        _check(tree, len(base))
    sizes = np.array([len(tree.left) for tree in trees])
    if sizes.sum() > _MAX_INDEX:
        raise Inexpressible("it has too many nodes")
    roots = np.cumsum(sizes) - sizes
    left, right, feature, last_left, missing_left, values = map(
        np.concatenate, zip(*(tree.arrays for tree in trees), strict=True)
    )
    own_root, is_split = np.repeat(roots, sizes), left != LEAF
    outside = own_root + np.where(missing_left, left, right)
    inside = own_root + np.where(missing_left, right, left)
    order = _level_order(roots, is_split, outside, inside)
    order = order[np.argsort(own_root[order], kind="stable")]
    places = np.full(len(left), -1)
    places[order] = np.arange(len(order))

    splits = order[is_split[order]]
    used, renumbered = np.unique(feature[splits], return_inverse=True)
    if ((used < 0) | (used >= len(num_codes))).any():
        raise ValueError("a tree splits on a feature that the model lacks")
    last = np.asarray(num_codes)[feature[splits]] - 1
    cut = np.clip(last_left[splits], 0, last).astype(np.int64)
    nodes = np.zeros((len(order), 4), np.int32)
    nodes[:, CHILD] = np.arange(len(order))
    nodes[places[splits], CHILD] = places[outside[splits]]
    nodes[places[splits], FEATURE] = renumbered
    nodes[places[splits], FIRST] = np.where(missing_left[splits], cut + 1, 1)
    nodes[places[splits], COUNT] = np.where(missing_left[splits], last - cut, cut)

    sets = _write_sets(trees, np.split(places, roots[1:]), num_codes, nodes)
    starts = np.append(places[roots], len(order)).astype(np.int32)
    outputs = np.array([tree.output for tree in trees], np.int32)
    return Trees(nodes, sets, values[order].astype(base.dtype), starts, outputs), used.tolist() or [0]


def _bare_leaf() -> Tree:
    leaf, zero = np.array([LEAF]), np.zeros(1, np.int32)
    return Tree(leaf, leaf, zero, zero, np.zeros(1, np.bool_), np.zeros((1, 1)), {})


def _check(tree: Tree, outputs: int) -> None:
    size, is_split = len(tree.left), tree.left != LEAF
    if not size or any(len(array) != size for array in tree.arrays):
        raise ValueError("the arrays of a tree differ in length")
    require([array.ndim for array in tree.arrays] == [1, 1, 1, 1, 1, 2], "a tree has nested arrays")
    require(not np.isnan(tree.last_left[is_split]).any(), "a threshold of a tree is no number")
    children = np.concatenate([tree.left[is_split], tree.right[is_split]])
    # With at most one parent for each node and none for the root, no path from the root can come round.
    if ((children <= 0) | (children >= size)).any() or np.bincount(children).max(initial=0) > 1:
        raise ValueError("some nodes do not form a tree")
    if not 0 <= tree.output <= outputs - tree.values.shape[1]:
        raise ValueError("a tree adds to an output that the model lacks")


def _level_order(roots: Numbers, is_split: Numbers, outside: Numbers, inside: Numbers) -> Numbers:
    """The nodes of all trees, a level at a time, with the two children of a split side by side."""
    levels = [roots]
    while len(parents := levels[-1][is_split[levels[-1]]]):
        levels.append(np.stack([outside[parents], inside[parents]], axis=1).reshape(-1))
        require(len(levels) <= _MAX_DEPTH, f"a tree has more than {_MAX_DEPTH:,} levels")
    return np.concatenate(levels)


def _write_sets(
    trees: Sequence[Tree], places: Sequence[Numbers], num_codes: Sequence[int], nodes: Numbers
) -> Numbers:
    """The bits of all splits by category, at which their nodes are made to point."""
    sets = bytearray(1)
    for tree, own_places in zip(trees, places, strict=True):
        for node, (codes, go_left) in tree.subsets.items():
            if (place := own_places[node]) >= 0 and tree.left[node] != LEAF:
                members = _members(codes, num_codes[tree.feature[node]], go_left != tree.missing_left[node])
                if len(sets) + len(members) > _MAX_INDEX:
                    raise Inexpressible("its sets of categories are too large")
                nodes[place, FIRST], nodes[place, COUNT] = ~len(sets), len(members)
                sets += np.packbits(members, bitorder="little").tobytes()
    return np.frombuffer(sets, np.uint8)


def _members(codes: Numbers, num_codes: int, inside: bool) -> NDArray[np.bool_]:
    """For each code up to the last that can be inside, whether it is. `inside` says which side `codes` are on."""
    codes = codes[codes < num_codes]
    members = np.full(int(codes.max(initial=0)) + 1 if inside else num_codes, not inside)
    members[codes] = inside
    members[0] = False
    return members
