"""XGBoost's JSON model as a forest. XGBoost sums leaves in float32."""

import json
from collections.abc import Container
from itertools import accumulate
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import backend_for
from coltile.errors import ArgumentError
from coltile.limits import MAX_BINS
from coltile.models.forest import Forest, Link, Shape, apply
from coltile.models.forest.building import LEAF, Inexpressible, Move, Tree, checked_outputs, require
from coltile.types.bins import Bins

_OBJECTIVES: dict[Shape, str] = {
    "identity": "reg:squarederror reg:squaredlogerror reg:pseudohubererror reg:absoluteerror reg:quantileerror "
    "reg:expectileerror binary:logitraw rank:ndcg rank:map rank:pairwise",
    "sigmoid": "binary:logistic reg:logistic",
    "exp": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    "softmax": "multi:softprob",
    "argmax": "multi:softmax",
    "step": "binary:hinge",
}
_SHAPES = {name: shape for shape, names in _OBJECTIVES.items() for name in names.split()}


def read(text: str, bins: Bins, allowed: Container[int]) -> Forest:
    document = json.loads(text, object_hook=lambda record: _tree_or_dict(record, bins))
    learner, name = document["learner"], document["learner"]["objective"]["name"]
    booster, sizes = learner["gradient_booster"], learner["learner_model_param"]
    model = trees_of(learner)
    numbered = zip(model["trees"], model["tree_info"], strict=True)
    require(
        [tree.output for tree in model["trees"]] == list(range(len(model["trees"]))), "its trees are out of order"
    )
    trees = [tree._replace(output=index(output)) for tree, output in numbered]
    reached = (tree.output + each for tree in trees for each in range(tree.values.shape[1]))
    outputs = checked_outputs(max(int(sizes["num_class"]), int(sizes["num_target"])), allowed, reached)
    _check_sizes(learner, model, len(bins), outputs)
    shape = _SHAPES.get(name, "identity")
    if name == "reg:quantileerror" and document["version"] >= [3, 4]:
        shape = "sorted"
    base = _base(json.loads(sizes["base_score"]), outputs, shape)
    if weights := tree_weights(booster):
        rounding = base if document["version"] < [3, 3] else np.zeros_like(base)
        trees = [_weighed(tree, weight, rounding) for tree, weight in zip(trees, weights, strict=True)]
    forest = Forest.of(trees, bins, base, Link(shape))
    if name not in _SHAPES or (name == "reg:expectileerror" and outputs > 1):
        raise Inexpressible("its link is unknown")
    return forest


def _check_sizes(learner: dict[str, Any], model: dict[str, Any], features: int, outputs: int) -> None:
    booster, sizes, trees = learner["gradient_booster"], learner["learner_model_param"], len(model["trees"])
    counts, starts = model["gbtree_model_param"], model["iteration_indptr"]
    classes = learner["objective"].get("softmax_multiclass_param", {}).get("num_class", outputs)
    require(min(int(sizes["num_class"]), int(sizes["num_target"]) - 1) == 0, "it has both classes and targets")
    require(int(classes) == outputs, "its objective has other classes")
    require(int(sizes["num_feature"]) == len(learner["feature_names"]) == features, "it has other features")
    require(int(counts["num_trees"]) == trees, "its trees are miscounted")
    require(1 <= int(counts["num_parallel_tree"]) <= (trees or MAX_BINS), "its parallel trees are miscounted")
    require(starts == sorted(starts) and (starts[0], starts[-1]) == (0, trees), "its rounds are miscounted")
    require(booster["name"] != "dart" or len(tree_weights(booster)) == trees, "its trees have no weights")
    require(not any(model.get("cats", {}).values()), "it is not trained on codes")


def trees_of(learner: dict[str, Any]) -> dict[str, Any]:
    """The part of a model that has its trees, which in a DART lies deeper."""
    booster = learner["gradient_booster"]
    model: dict[str, Any] = booster.get("gbtree", booster)["model"]
    return model


def splits_of(tree: dict[str, Any]) -> list[tuple[int, int]]:
    """Each node that is no leaf, with its feature."""
    nodes = zip(tree["left_children"], tree["split_indices"], strict=True)
    return [(node, feature) for node, (left, feature) in enumerate(nodes) if left != LEAF]


def sets_of(tree: dict[str, Any]) -> dict[int, list[int]]:
    """For each node that splits by category, those that go right."""
    segments = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    return {node: tree["categories"][start : start + size] for node, start, size in segments}


def objective(text: str) -> str:
    return str(json.loads(text)["learner"]["objective"]["name"])


def check_continuable(earlier: str, objective: str) -> None:
    """Of two objectives. With another link, the trees so far would mean something else."""
    links = {"softmax" if name.startswith("multi:") else _SHAPES.get(name, name) for name in (earlier, objective)}
    if len(links) > 1:
        raise ArgumentError(
            f"xgb_model has the objective {earlier!r}, whose margins {objective!r} would misread: keep to that"
        )


def with_splits(text: str, bins: Bins, move: Move) -> str:
    document = json.loads(text)
    for tree in trees_of(document["learner"])["trees"]:
        cuts = tree["split_conditions"]
        for node, place in splits_of(tree):
            if bins_left := move(place, np.ceil(cuts[node])):
                cuts[node] = float(bins_left)
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def rounds(text: str) -> int:
    return len(trees_of(json.loads(text)["learner"])["iteration_indptr"]) - 1


def gains(text: str, features: int) -> NDArray[np.float64]:
    """For each feature, by how much its splits have lowered the loss."""
    sums = np.zeros(features)
    for tree in trees_of(json.loads(text)["learner"])["trees"]:
        splits = np.array(tree["left_children"]) != LEAF
        np.add.at(sums, np.array(tree["split_indices"])[splits], np.array(tree["loss_changes"])[splits])
    return sums


def tree_weights(booster: dict[str, Any]) -> list[float]:
    """Those of a DART's `gradient_booster`, which later releases keep in its model. Empty for any other."""
    weights: list[float] = booster.get("weight_drop") or booster.get("model", {}).get("weight_drop", [])
    return weights


def _weighed(tree: Tree, weight: float, base: NDArray[np.float32]) -> Tree:
    """A tree of DART. Up to 3.2, XGBoost adds the base to a leaf and takes it off again, which rounds it."""
    own = base[tree.output :][: tree.values.shape[1]]
    return tree._replace(values=(tree.values + own - own) * np.float32(weight))


def _base(saved: Any, outputs: int, shape: Shape) -> NDArray[np.float32]:
    """The model has the base score from after the link."""
    score, cpu = np.full(outputs, saved, np.float32), backend_for("cpu")
    if shape == "sigmoid":
        score = -apply(cpu, "log", 1 / np.clip(score, 1e-6, 1 - 1e-6) - 1)
    elif shape == "exp":
        score = apply(cpu, "log", score)
    return score


def _tree_or_dict(record: dict[str, Any], bins: Bins) -> Any:
    """Each tree becomes arrays as soon as it is parsed, which takes a fraction of the memory of lists."""
    if "split_conditions" not in record:
        return record
    left, right = np.array(record["left_children"], np.int32), np.array(record["right_children"], np.int32)
    conditions = np.array(record["split_conditions"], np.float32)
    _check_tree(record, left, right, len(bins))
    width = int(record["tree_param"]["size_leaf_vector"])
    if width <= 1:
        values = conditions[:, None]
    else:
        # A leaf's right child is its place among the leaves.
        values = np.array(record["leaf_weights"], np.float32).reshape(-1, width)[np.where(left == LEAF, right, 0)]
    return Tree(
        left=left,
        right=right,
        feature=np.array(record["split_indices"], np.int32),
        # A row goes left if its code less one is below the condition.
        last_left=np.ceil(conditions),
        missing_left=np.array(record["default_left"], np.bool_),
        values=values,
        subsets={node: (np.array(members, np.int64) + 1, False) for node, members in sets_of(record).items()},
        # Until the model tells its output.
        output=record["id"],
    )


def _check_tree(record: dict[str, Any], left: NDArray[np.int32], right: NDArray[np.int32], features: int) -> None:
    sizes, splits = record["tree_param"], np.flatnonzero(left != LEAF)
    parents, width = np.array(record["parents"], np.int64), int(sizes["size_leaf_vector"])
    require((int(sizes["num_nodes"]), int(sizes["num_feature"])) == (len(left), features), "a tree is miscounted")
    require(width >= 0 and len(record["base_weights"]) == len(left) * max(width, 1), "a tree lacks weights")
    require(len(record["sum_hessian"]) == len(record["loss_changes"]) == len(left), "a tree lacks statistics")
    require((right[splits] == left[splits] + 1).all(), "the children of a node are apart")
    require((parents[[left[splits], right[splits]]] == splits).all(), "a node has the wrong parent")
    require(
        parents[0] in (-1, 2**31 - 1) and ((parents[1:] >= 0) & (parents[1:] < len(left))).all(), "a parent is lost"
    )
    require(
        (right[left == LEAF] >= 0).all() if width > 1 else (right[left == LEAF] == LEAF).all(), "a leaf has a child"
    )
    by_category = np.flatnonzero(record["split_type"]).tolist()
    counts = record["categories_sizes"]
    require(
        record["categories_nodes"] == by_category and all(count > 0 for count in counts), "a split lacks categories"
    )
    starts = [*record["categories_segments"], len(record["categories"])]
    require(starts == list(accumulate(counts, initial=0)), "the categories of a tree are miscounted")
    require(all(0 <= category < MAX_BINS for category in record["categories"]), "a category is out of range")
