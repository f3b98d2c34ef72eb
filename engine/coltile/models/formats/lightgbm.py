"""LightGBM's text model: its parts, and as a forest. LightGBM sums leaves in float64."""

import re
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.errors import ArgumentError
from coltile.models.forest import Forest, Link, Shape
from coltile.models.forest.building import LEAF, Inexpressible, Move, Tree, checked_outputs, require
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
CATEGORICAL, DEFAULT_LEFT, MISSING = 0b0001, 0b0010, 0b1100
MISSING_IS_ZERO, MISSING_IS_NAN = 0b0100, 0b1000
ZERO = float(np.float32(1e-35))
"""LightGBM reads anything of at most this size as 0."""

_OF_SPLITS = (
    "split_feature split_gain threshold decision_type left_child right_child "
    "internal_value internal_weight internal_count"
)
_END = "end of trees\n"
_SECTION = re.compile(r"(?:\w+=[-+.\w ]*\n){1,20}\n+", re.ASCII)
_TAIL = re.compile(
    r"\nfeature_importances:\n(?:.+=\d+\n)*"
    r"(?:\nparameters:\n(?:\[\w+: .*\]\n)*\nend of parameters\n)?"
    r"\npandas_categorical:.*\n"
)

Fields = dict[str, str]


class Text(NamedTuple):
    """A model in its three parts. Each tree is its lines, without the one that numbers it."""

    head: str
    trees: list[str]
    tail: str

    @classmethod
    def of(cls, text: str) -> "Text":
        body, _, tail = text.partition(_END)
        head, *trees = re.split(r"^Tree=\d+\n", body, flags=re.MULTILINE)
        # With this line LightGBM parses trees in threads, where any error, as from a stale size, ends the process.
        return cls(re.sub(r"^tree_sizes=.*\n", "", head, flags=re.MULTILINE), trees, tail)

    @property
    def header(self) -> Fields:
        return fields_of(self.head)

    @property
    def outputs(self) -> int:
        return int(self.header["num_tree_per_iteration"])

    def __str__(self) -> str:
        numbered = "".join(f"Tree={number}\n{tree}" for number, tree in enumerate(self.trees))
        return f"{self.head}{numbered}{_END}{self.tail}"


def check_continuable(text: str, objective: str) -> None:
    """`objective` is as a header would have it. With another link, the trees so far would mean something else."""
    header = Text.of(text).header
    if "average_output" in header:
        raise ArgumentError("init_model is a random forest, which averages its trees and cannot be continued")
    earlier = header.get("objective", "custom")
    if "custom" not in (earlier, objective) and _link_of(earlier) != _link_of(objective):
        raise ArgumentError(
            f"init_model has the objective {earlier!r}, whose margins {objective!r} would misread: "
            "pass the objective and its parameters as they were"
        )


def _parsed(objective: str) -> tuple[str, Fields]:
    """The name and the options in a header's objective."""
    name, *words = objective.split()
    return name, dict(word.partition(":")[::2] for word in words)


def _link_of(objective: str) -> tuple[Shape | None, bool, float]:
    name, options = _parsed(objective)
    return _SHAPES.get(name), "sqrt" in options, float(f"{float(options.get('sigmoid', 1)):g}")


def feature_info(bin_count: int, nominal: bool) -> str:
    """What a header says of the values of a feature, when they are its codes less one."""
    return ":".join(map(str, range(-1, bin_count))) if nominal else f"[0:{bin_count - 1}]"


def fields_of(lines: str) -> Fields:
    return dict(line.partition("=")[::2] for line in lines.split("\n") if line)


def with_fields(lines: str, **fields: Iterable[object]) -> str:
    """A head or a tree in which some fields have other values."""
    for name, values in fields.items():
        before, found, rest = lines.partition(f"\n{name}=")
        if found:
            lines = before + found + " ".join(map(str, values)) + "\n" + rest.partition("\n")[2]
    return lines


def read(text: str, bins: Bins, allowed: Container[int]) -> Forest:
    head, sections, tail = Text.of(text)
    header = fields_of(head)
    is_laid_out = "Tree" not in header and _TAIL.fullmatch(tail) and all(map(_SECTION.fullmatch, sections))
    require(is_laid_out and "\0" not in text and "\r" not in text, "it is not laid out as a model is")
    outputs = int(header["num_tree_per_iteration"])
    checked_outputs(outputs, allowed, range(min(len(sections), outputs)))
    require(len(sections) % outputs == 0, "its last round lacks trees")
    require(int(header["max_feature_idx"]) == len(bins) - 1, "it has other features")
    name, options = _parsed(header.get("objective", "custom"))
    require(int(header["num_class"]) == int(options.get("num_class", outputs)) == outputs, "it has other classes")
    trees = [_tree(fields_of(section), place % outputs) for place, section in enumerate(sections)]
    shape = _SHAPES.get(name, "identity")
    if shape == "identity" and "sqrt" in options:
        shape = "signed square"
    averaged = max(len(trees) // outputs, 1) if "average_output" in header else 1
    forest = Forest.of(trees, bins, np.zeros(outputs), Link(shape, averaged, float(options.get("sigmoid", 1))))
    if name not in _SHAPES:
        raise Inexpressible("its objective is unknown")
    return forest


def objective(text: str) -> str:
    return _parsed(Text.of(text).header.get("objective", "custom"))[0]


def with_splits(text: str, bins: Bins, move: Move) -> str:
    def rewritten(tree: str) -> str:
        fields = fields_of(tree)
        cuts = fields["threshold"].split()
        for node, place in enumerate(map(int, fields["split_feature"].split())):
            if bins_left := move(place, np.floor(float(cuts[node])) + 1):
                cuts[node] = repr(bins_left - 0.5)
        return with_fields(tree, threshold=cuts)

    head, trees, tail = Text.of(text)
    return str(Text(head, list(map(rewritten, trees)), tail))


def rounds(text: str) -> int:
    model = Text.of(text)
    return len(model.trees) // model.outputs


def gains(text: str, features: int) -> NDArray[np.float64]:
    """For each feature, by how much its splits have lowered the loss."""
    sums = np.zeros(features)
    for tree in map(fields_of, Text.of(text).trees):
        np.add.at(sums, _numbers(tree, "split_feature", np.int32), _numbers(tree, "split_gain", np.float64))
    return sums


def _numbers(fields: Fields, name: str, dtype: type) -> NDArray[Any]:
    return np.array(fields.get(name, "").split(), dtype)


def _tree(fields: Fields, output: int) -> Tree:
    """LightGBM numbers splits and leaves apart. Here the leaves follow the splits."""
    leaves, kinds = _numbers(fields, "leaf_value", np.float64), _numbers(fields, "decision_type", np.int32)
    thresholds, categorical = _numbers(fields, "threshold", np.float64), kinds & CATEGORICAL > 0
    _check_tree(fields, len(leaves))
    require((kinds[~categorical] & MISSING != MISSING_IS_ZERO).all(), "it takes zero for missing")
    # A split that has no side for NaN reads it as 0, and a split by category sends it right.
    missing_left = np.where(kinds & MISSING == MISSING_IS_NAN, kinds & DEFAULT_LEFT > 0, thresholds >= 0)

    def with_leaves(values: NDArray[Any], filler: int = 0) -> NDArray[Any]:
        return np.concatenate([values, np.full(len(leaves), filler, values.dtype)])

    def children(name: str) -> NDArray[Any]:
        child = _numbers(fields, name, np.int32)
        return with_leaves(np.where(child < 0, len(kinds) + ~child, child), LEAF)

    words, bounds = _numbers(fields, "cat_threshold", np.uint32), _numbers(fields, "cat_boundaries", np.int64)
    require(len(bounds) == int(fields["num_cat"]) + bool(len(bounds)), "the sets of a tree are miscounted")
    require(
        (np.diff(bounds, prepend=0) >= 0).all() and bounds.max(initial=0) == len(words), "a set is out of range"
    )
    subsets = {}
    for node in np.flatnonzero(categorical).tolist():
        require(0 <= thresholds[node] < len(bounds) - 1, "a split lacks categories")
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


def _check_tree(fields: Fields, leaves: int) -> None:
    require(int(fields["num_leaves"]) == leaves and fields.get("is_linear", "0") == "0", "a tree has other leaves")
    counts = dict.fromkeys(_OF_SPLITS.split(), leaves - 1) | {"leaf_count": leaves, "leaf_weight": leaves}
    for name, count in counts.items():
        # LightGBM reads no more of a tree that has no split.
        require(leaves == 1 or len(fields[name].split()) == count, f"the {name} of a tree is miscounted")
    children = np.sort([*_numbers(fields, "left_child", np.int32), *_numbers(fields, "right_child", np.int32)])
    require(leaves == 1 or children.tolist() == [*range(-leaves, 0), *range(1, leaves - 1)], "a tree lacks nodes")
