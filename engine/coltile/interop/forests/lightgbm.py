"""LightGBM's text model as a forest. LightGBM sums leaves in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.trees.building import LEAF, Inexpressible, Tree
from coltile.trees.forest import Forest
from coltile.trees.links import Link, Shape
from coltile.types.bins import Bins

_OBJECTIVES: dict[Shape, str] = {
    "identity": "regression regression_l1 huber fair quantile mape lambdarank rank_xendcg custom",
    "sigmoid": "binary multiclassova cross_entropy",
    "exp": "poisson gamma tweedie",
    "softmax": "multiclass",
    "softplus": "cross_entropy_lambda",
}
_SHAPES = {name: shape for shape, names in _OBJECTIVES.items() for name in names.split()}

# The bits of a split's `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _MISSING = 0b0001, 0b0010, 0b1100
_MISSING_IS_ZERO, _MISSING_IS_NAN = 0b0100, 0b1000

Fields = dict[str, str]


def read(text: str, bins: Bins) -> Forest:
    head, *sections = text.partition("\nend of trees")[0].split("\nTree=")
    header = _fields(head)
    outputs = int(header["num_tree_per_iteration"])
    trees = [_tree(_fields(section), place % outputs) for place, section in enumerate(sections)]
    rounds = max(len(trees) // outputs, 1) if "average_output" in header else 1
    return Forest.of(trees, bins, np.zeros(outputs), _link(header.get("objective", "custom"), rounds))


def _fields(section: str) -> Fields:
    return dict(line.partition("=")[::2] for line in section.split("\n"))


def _link(objective: str, divisor: int) -> Link:
    name, *words = objective.split()
    options = dict(word.partition(":")[::2] for word in words)
    if (shape := _SHAPES.get(name)) is None:
        raise Inexpressible("its objective is unknown")
    if shape == "identity" and "sqrt" in options:
        shape = "signed square"
    return Link(shape, divisor, float(options.get("sigmoid", 1)))


def _numbers(fields: Fields, name: str, dtype: type) -> NDArray[Any]:
    return np.array(fields.get(name, "").split(), dtype)


def _tree(fields: Fields, output: int) -> Tree:
    """LightGBM numbers splits and leaves apart. Here the leaves follow the splits."""
    leaves, kinds = _numbers(fields, "leaf_value", np.float64), _numbers(fields, "decision_type", np.int32)
    thresholds, categorical = _numbers(fields, "threshold", np.float64), kinds & _CATEGORICAL > 0
    if fields.get("is_linear", "0") != "0" or (kinds[~categorical] & _MISSING == _MISSING_IS_ZERO).any():
        raise Inexpressible("it has linear leaves, or takes zero for missing")
    # A split that has no side for NaN reads it as 0, and a split by category sends it right.
    missing_left = np.where(kinds & _MISSING == _MISSING_IS_NAN, kinds & _DEFAULT_LEFT > 0, thresholds >= 0)

    def with_leaves(values: NDArray[Any], filler: int = 0) -> NDArray[Any]:
        return np.concatenate([values, np.full(len(leaves), filler, values.dtype)])

    def children(name: str) -> NDArray[Any]:
        child = _numbers(fields, name, np.int32)
        return with_leaves(np.where(child < 0, len(kinds) + ~child, child), LEAF)

    words, bounds = _numbers(fields, "cat_threshold", np.uint32), _numbers(fields, "cat_boundaries", np.int64)
    subsets = {}
    for node in np.flatnonzero(categorical).tolist():
        start, stop = bounds[int(thresholds[node]) :][:2]
        bits = np.unpackbits(words[start:stop].view(np.uint8), bitorder="little")
        subsets[node] = np.flatnonzero(bits) + 1, True
    return Tree(
        left=children("left_child"),
        right=children("right_child"),
        feature=with_leaves(_numbers(fields, "split_feature", np.int32)),
        # A row goes left if its code less one is at most the threshold.
        last_left=with_leaves(np.floor(thresholds) + 1),
        missing_left=with_leaves(missing_left & ~categorical),
        values=np.concatenate([np.zeros(len(kinds)), leaves])[:, None],
        subsets=subsets,
        output=output,
    )
