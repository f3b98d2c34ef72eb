"""A tree as it grows, the forms in which the rows learn of it, and LightGBM's text, in which a model keeps it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.boosting.objectives import Objective
from coltile.models.arithmetic import Floats
from coltile.models.formats.lightgbm import CATEGORICAL, DEFAULT_LEFT, MISSING_IS_NAN, Text, feature_info
from coltile.types.bins import Bins

ROOT, OUT_OF_BAG = 0, 1
"""The numbers of the two nodes that all rows start in. The others follow in pairs, left before right."""

SUMS, ROW_COUNT = 0, 1
"""A histogram is cells of two int64: a gradient and a hessian. The first two are of the whole node."""

PARENT, LEFT_CHILD, FEATURE, FIRST_SIDE = range(4)
"""The fields of a route."""


def most_nodes(num_leaves: int) -> int:
    """The grower may split three times as many nodes as it keeps."""
    return 6 * num_leaves


class Features(NamedTuple):
    first_cells: NDArray[np.int64]
    """Where each one's codes begin in a histogram, and then the number of cells."""
    nominal: NDArray[np.bool_]

    @classmethod
    def of(cls, bins: Bins) -> "Features":
        first_cells = np.cumsum([ROW_COUNT + 1, *(feature.num_codes for feature in bins.values())])
        return cls(first_cells, np.array([feature.nominal for feature in bins.values()]))

    @property
    def cells(self) -> int:
        return int(self.first_cells[-1])

    def num_codes(self, feature: int) -> int:
        return int(self.first_cells[feature + 1] - self.first_cells[feature])

    def runs(self, count: int) -> list[range]:
        """At most so many runs of features, with near-equal cells."""
        bounds = np.searchsorted(self.first_cells[:-1], np.arange(1, count) * self.cells // count).tolist()
        bounds = sorted({0, *bounds, len(self.nominal)})
        return list(map(range, bounds, bounds[1:]))


class Split(NamedTuple):
    gain: float
    feature: int
    last_left: int
    """The greatest code that goes left."""
    missing_left: bool
    left_gradient: int
    left_hessian: int
    left_output: float
    right_output: float
    categories: Sequence[int]
    """The codes that go left, if the feature is nominal."""


@dataclass(slots=True, eq=False)
class Node:
    number: int
    path: int
    """1 for the root, and one more bit for each turn."""
    gradient: int
    hessian: int
    """Both are in the tree's fixed point."""
    output: float
    rows: int = 0
    least: float = -np.inf
    most: float = np.inf
    """What monotone constraints allow of the outputs below it."""
    used: frozenset[int] = frozenset()
    """The features on its path."""
    candidates: Any = None
    """For each feature, whether it can split the node. One that cannot is not tried further down."""
    split: Split | None = None
    """The best one, whether or not the tree takes it."""
    children: "tuple[Node, Node] | None" = None

    @property
    def depth(self) -> int:
        return self.path.bit_length() - 1


class Routes(NamedTuple):
    """Splits as the kernels take them, each after that of its parent."""

    table: NDArray[np.int64]
    sides: NDArray[np.uint8]
    """From a route's `FIRST_SIDE` on, 1 for each code that goes left."""

    @classmethod
    def of(cls, parents: Iterable[Node], features: Features) -> "Routes":
        table, sides = [], bytearray()
        for parent in parents:
            assert parent.split is not None
            assert parent.children is not None
            split, first = parent.split, len(sides)
            table.append((parent.number, parent.children[0].number, split.feature, first))
            sides += bytes([split.missing_left]) + b"\1" * split.last_left
            sides += bytes(features.num_codes(split.feature) - 1 - split.last_left)
            for code in split.categories:
                sides[first + code] = 1
        return cls(np.array(table, np.int64).reshape(-1, 4), np.frombuffer(sides, np.uint8))


NO_ROUTES = Routes(np.empty((0, 4), np.int64), np.empty(0, np.uint8))


class Wave(NamedTuple):
    """One pass over the rows: split some leaves, and sum the histograms of some nodes."""

    output: int
    routes: Routes
    nodes: NDArray[np.int64]
    features: NDArray[np.int64]
    """Those whose cells are wanted, rising."""
    scales: tuple[float, float]
    """The powers of two that turn a gradient and a hessian into fixed point."""

    @classmethod
    def splitting(cls, routes: Routes) -> "Wave":
        return cls(0, routes, np.empty(0, np.int64), np.empty(0, np.int64), (1.0, 1.0))


class Tree(NamedTuple):
    parents: Sequence[Node]
    """In the order in which they were split."""
    leaves: Sequence[Node]
    """As LightGBM numbers them: a left child takes its parent's place, and a right one comes last."""
    unrouted: Sequence[Node]
    """The parents whose rows have not been split yet, since no histogram of their children was needed."""
    scales: tuple[float, float]


def _lines(fields: dict[str, Iterable[object]]) -> str:
    return "".join(f"{name}={' '.join(map(str, values))}\n" for name, values in fields.items())


def _words(split: Split) -> list[int]:
    """The categories that go left, as bits."""
    words = [0] * ((max(split.categories) - 1) // 32 + 1)
    for code in split.categories:
        words[(code - 1) // 32] |= 1 << (code - 1) % 32
    return words


def tree_text(tree: Tree, values: Floats, learning_rate: float, bias: float) -> str:
    """`values` are the leaves' without the bias, which only a first tree has."""
    parents, splits = tree.parents, [parent.split for parent in tree.parents if parent.split]
    places = {leaf: ~place for place, leaf in enumerate(tree.leaves)} | {each: n for n, each in enumerate(parents)}
    children = [parent.children for parent in parents if parent.children]
    sets = [_words(split) for split in splits if split.categories]
    set_numbers = iter(range(len(sets)))
    fields: dict[str, Iterable[object]] = {
        "num_leaves": [len(tree.leaves)],
        "num_cat": [len(sets)],
        "split_feature": [split.feature for split in splits],
        "split_gain": [f"{min(split.gain, 3e38):g}" for split in splits],
        "threshold": [next(set_numbers) if split.categories else split.last_left - 0.5 for split in splits],
        "decision_type": [
            MISSING_IS_NAN | (CATEGORICAL if split.categories else DEFAULT_LEFT * split.missing_left)
            for split in splits
        ],
        "left_child": [places[left] for left, _ in children],
        "right_child": [places[right] for _, right in children],
        "leaf_value": (values + bias).tolist(),
        "leaf_weight": [f"{leaf.hessian / tree.scales[1]:.9g}" for leaf in tree.leaves],
        "leaf_count": [leaf.rows for leaf in tree.leaves],
        "internal_value": [f"{parent.output * learning_rate + bias:g}" for parent in parents],
        "internal_weight": [f"{parent.hessian / tree.scales[1]:g}" for parent in parents],
        "internal_count": [parent.rows for parent in parents],
    }
    if sets:
        fields |= {"cat_boundaries": accumulate(map(len, sets), initial=0), "cat_threshold": chain(*sets)}
    return _lines(fields | {"is_linear": [0], "shrinkage": [1 if bias else learning_rate]}) + "\n\n"


def model_text(objective: Objective, names: Sequence[str], features: Features, trees: Sequence[str]) -> str:
    """`names` are spelled so that LightGBM accepts them. The trees split on codes less one."""
    bins = [max(features.num_codes(feature) - 1, 1) for feature in range(len(names))]
    header: dict[str, Iterable[object]] = {
        "version": ["v4"],
        "num_class": [objective.outputs],
        "num_tree_per_iteration": [objective.outputs],
        "label_index": [0],
        "max_feature_idx": [len(names) - 1],
        **({} if objective.name == "custom" else {"objective": [objective.header]}),
        "feature_names": names,
        "feature_infos": map(feature_info, bins, features.nominal),
    }
    return str(
        Text(f"tree\n{_lines(header)}\n", list(trees), "\nfeature_importances:\n\npandas_categorical:null\n")
    )
