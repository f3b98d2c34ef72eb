"""Grow one tree, best split first, in few passes over the rows.

A pass, or wave, splits the best leaf and with it those that are likely to follow. Their splits enter the tree only
when their turn comes, so the tree is the one that a pass for each split would give.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.boosting import splits
from coltile.boosting.blocks import Threads
from coltile.boosting.parameters import Parameters
from coltile.boosting.tree import (
    NO_ROUTES,
    OUT_OF_BAG,
    ROOT,
    ROW_COUNT,
    SUMS,
    Features,
    Node,
    Routes,
    Split,
    Tree,
    Wave,
)
from coltile.columns.hashing import mix, salt
from coltile.devices.addresses import aligned

_THREAD_CELLS = 1 << 14
"""Waking a thread takes about as long as searching so many."""

_Entry = tuple[float, int, int, Node]
"""A leaf in the queue: by falling gain, and then as LightGBM breaks ties, by feature and by the leaf's number."""


class HistogramPool:
    """The histograms of leaves that may yet be split. With a parent's at hand, only its smaller child is summed."""

    def __init__(self, slots: int, cells: int) -> None:
        self.cells = aligned((slots, cells, 2), np.int64, np.zeros)
        self.slots: dict[Node, int] = {}
        self._free: list[int] = []

    def clear(self) -> None:
        self.slots.clear()
        self._free = list(reversed(range(len(self.cells))))

    def free_slot(self) -> int:
        """If there is none, the leaf that is least likely to be split loses its histogram."""
        if not self._free:
            self.release(min(self.slots, key=lambda node: node.split.gain if node.split else 0))
        return self._free.pop()

    def release(self, node: Node) -> None:
        self._free.append(self.slots.pop(node))


class Grower:
    def __init__(
        self,
        params: Parameters,
        features: Features,
        sum_wave: Callable[[Wave], NDArray[np.int64]],
        threads: Threads,
        pool_slots: int,
        wave_nodes: int,
    ) -> None:
        """`sum_wave` gives the histograms of a wave's nodes. The constraints of `params` are by position."""
        self._params, self._features, self._sum_wave, self._threads = params, features, sum_wave, threads
        self._pool, self._wave_nodes = HistogramPool(pool_slots, features.cells), wave_nodes
        self._rules = np.array([tuple(getattr(params, name) for name in splits.RULES.names or ())], splits.RULES)
        self._table = np.zeros(len(features.nominal), splits.FEATURE)
        self._table["first_cell"], self._table["num_codes"] = (
            features.first_cells[:-1],
            np.diff(features.first_cells),
        )
        self._table["nominal"], self._table["direction"] = features.nominal, params.monotone_constraints or 0
        self._most_categories = min(params.max_cat_threshold, int(self._table["num_codes"].max()))
        self._runs = features.runs(threads.count)
        self._weakest_gains: dict[int, float] = {}

    def grow(self, number: int, output: int, scales: tuple[float, float]) -> Tree:
        """`number` counts the model's trees."""
        self._number, self._next_node = number, OUT_OF_BAG + 1
        everything = np.ones(len(self._table), np.bool_)
        candidates = self._sample(everything, self._params.feature_fraction, "tree")
        self._wave = Wave(output, NO_ROUTES, np.array([ROOT]), np.flatnonzero(candidates), scales)
        self._sampled = candidates.copy()
        leaves, parents, unrouted = [self._root(candidates)], list[Node](), list[Node]()
        queue = _entries([(0, leaves[0])])
        while queue and (splits_left := self._params.num_leaves - len(leaves)):
            node = queue[0][-1]
            if node.children is None and splits_left > 1 and self._has_room_below(node):
                self._split(self._next_wave(queue, splits_left))
            elif node.children is None:
                self._add_children(node)
                unrouted.append(node)
            assert node.children is not None
            place = heapq.heappop(queue)[2]
            parents.append(node)
            leaves[place], right = node.children
            leaves.append(right)
            for entry in _entries([(place, leaves[place]), (len(leaves) - 1, right)]):
                heapq.heappush(queue, entry)
        gains = [node.split.gain for node in parents if node.split] if queue else [0.0]
        self._weakest_gains[output] = min(gains)
        return Tree(parents, leaves, unrouted, scales)

    def _root(self, candidates: NDArray[np.bool_]) -> Node:
        self._pool.clear()
        sums = self._sum_wave(self._wave)
        (gradient, hessian), (rows, _) = sums[0, [SUMS, ROW_COUNT]].tolist()
        self._table["has_missing"] = sums[0, self._table["first_cell"]].any(axis=1)
        gradient_scale, hessian_scale = self._wave.scales
        weight = max(hessian, 0) / hessian_scale + splits.TINY + self._params.lambda_l2
        limits = self._params.lambda_l1, self._params.max_delta_step, -math.inf, math.inf
        output = splits.leaf_output(gradient / gradient_scale, weight, *limits)
        root = Node(ROOT, 1, gradient, hessian, float(output), rows, candidates=candidates)
        self._search([(root, self._pool.free_slot(), 0, False)], sums)
        return root

    def _has_room_below(self, node: Node) -> bool:
        """Whether its children could be split."""
        return node.depth + 1 != self._params.max_depth and node.rows > 2 * self._params.min_data_in_leaf

    def _next_wave(self, queue: Sequence[_Entry], splits_left: int) -> list[Node]:
        """The leaves that would be split if no unknown child came first, and that beat the last tree's worst."""
        waiting, wave, free_nodes = list(queue), list[Node](), self._wave_nodes
        # Each guess may be wrong, and takes two numbers of nodes. The splits that are still to come need theirs.
        guesses = 3 * self._params.num_leaves - self._next_node // 2 - splits_left
        weakest = self._weakest_gains.get(self._wave.output, 0.0)
        for _ in range(splits_left - 1):
            if not waiting or (wave and (-waiting[0][0] < weakest or len(wave) > guesses)):
                break
            node = heapq.heappop(waiting)[-1]
            if node.children is not None:
                for entry in _entries([(-child.number, child) for child in node.children]):
                    heapq.heappush(waiting, entry)
            elif self._has_room_below(node):
                free_nodes -= 1 if node in self._pool.slots else 2
                if free_nodes < 0 or 2 * (len(wave) + 1) > len(self._pool.cells):
                    break
                wave.append(node)
        return wave

    def _add_children(self, node: Node) -> tuple[Node, Node]:
        assert node.split is not None
        split, number, used = node.split, self._next_node, node.used
        if self._params.interaction_constraints:
            used = used | {split.feature}
        child = partial(Node, least=node.least, most=node.most, used=used, candidates=node.candidates)
        gradient, hessian = split.left_gradient, split.left_hessian
        left = child(number, 2 * node.path, gradient, hessian, split.left_output)
        right = child(
            number + 1, left.path + 1, node.gradient - gradient, node.hessian - hessian, split.right_output
        )
        if self._params.monotone_constraints and (direction := self._params.monotone_constraints[split.feature]):
            lower, upper = (left, right) if direction > 0 else (right, left)
            lower.most = upper.least = (left.output + right.output) / 2
        node.children, node.candidates, self._next_node = (left, right), None, number + 2
        return left, right

    def _split(self, parents: Sequence[Node]) -> None:
        """One pass over the rows, and a search of all the new children."""
        slots = [self._pool.slots.pop(parent, None) for parent in parents]
        summed, children = list[int](), list[tuple[Node, int, int, bool]]()
        for parent, slot in zip(parents, slots, strict=True):
            left, right = self._add_children(parent)
            smaller, larger = (left, right) if left.hessian <= right.hessian else (right, left)
            children.append((smaller, self._pool.free_slot(), len(summed), False))
            summed.append(smaller.number)
            if slot is None:
                children.append((larger, self._pool.free_slot(), len(summed), False))
                summed.append(larger.number)
            else:
                children.append((larger, slot, len(summed) - 1, True))
        routes = Routes.of(parents, self._features)
        sums = self._sum_wave(self._wave._replace(routes=routes, nodes=np.array(summed)))
        counts = sums[:, ROW_COUNT, 0].tolist()
        for place, (child, _, source, subtracts) in enumerate(children):
            child.rows = parents[place // 2].rows - counts[source] if subtracts else counts[source]
        self._search(children, sums)

    def _search(self, nodes: Sequence[tuple[Node, int, int, bool]], sums: NDArray[np.int64]) -> None:
        """Each node comes with the first three fields of its `splits.NODE`."""
        units = 1 / self._wave.scales[0], 1 / self._wave.scales[1]
        table = np.array(
            [
                (*place, each.gradient, each.hessian, each.rows, each.least, each.most, *units)
                for each, *place in nodes
            ],
            splits.NODE,
        )
        candidates = np.array([node.candidates for node, *_ in nodes])
        is_large = len(nodes) * self._features.cells >= _THREAD_CELLS * len(self._runs)
        runs = self._runs if is_large else [range(len(self._table))]
        search = partial(self._search_run, table, sums, candidates, self._allowed(nodes, candidates))
        found = self._threads.map(search, runs)
        for place, (node, slot, *_) in enumerate(nodes):
            self._pool.slots[node], node.candidates = slot, candidates[place]
            node.split = max((each[place] for each in found), key=lambda split: split.gain if split else 0)
            if node.split is None or not self._has_room_below(node):
                self._pool.release(node)

    def _search_run(
        self, table: Any, sums: Any, candidates: Any, allowed: Any, thread: int, run: range
    ) -> list[Any]:
        best = np.zeros(len(table) + 1, splits.BEST)
        categories = np.empty((len(table) + 2, self._most_categories + 1), np.int64)
        outputs = self._pool.cells, candidates, allowed, best, categories, np.empty(categories.shape[1])
        splits.search(self._rules, self._table, run.start, run.stop, table, sums, *outputs)
        return [
            Split._make((gain, *sides, left, right, categories[place, :count].tolist())) if gain else None
            for place, (*sides, count, gain, left, right) in enumerate(best[:-1].tolist())
        ]

    def _allowed(self, nodes: Sequence[tuple[Node, int, int, bool]], candidates: Any) -> Any:
        """For each node and feature, whether the constraints and the node's sample let one split the other."""
        groups, fraction = self._params.interaction_constraints, self._params.feature_fraction_bynode
        if not groups and fraction == 1:
            return candidates
        allowed = np.full(candidates.shape, not groups)
        for place, (node, *_) in enumerate(nodes):
            for group in groups:
                if node.used <= group:
                    allowed[place, list(group)] = True
            allowed[place] = self._sample(allowed[place] & self._sampled, fraction, f"node {node.path:x}")
        return allowed

    def _sample(self, features: NDArray[np.bool_], fraction: float, purpose: str) -> NDArray[np.bool_]:
        """A share of the features, and at least one."""
        if fraction == 1:
            return features
        params, numbers = self._params, np.flatnonzero(features)
        seed = params.seed if params.feature_fraction_seed is None else params.feature_fraction_seed
        shuffled = numbers[np.argsort(mix(numbers, salt(seed, f"features of a {purpose}", self._number)))]
        sample = np.zeros_like(features)
        sample[shuffled[: max(int(len(numbers) * fraction + 0.5), 1)]] = True
        return sample


def _entries(leaves: Sequence[tuple[int, Node]]) -> list[_Entry]:
    return [(-leaf.split.gain, leaf.split.feature, place, leaf) for place, leaf in leaves if leaf.split]
