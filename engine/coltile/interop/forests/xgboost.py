"""XGBoost's JSON model as a forest. XGBoost sums leaves in float32."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels import backend_for
from coltile.trees.building import LEAF, Inexpressible, Tree
from coltile.trees.forest import Forest
from coltile.trees.links import Link, Shape
from coltile.types.bins import Bins

_OBJECTIVES: dict[Shape, str] = {
    "identity": "reg:squarederror reg:squaredlogerror reg:pseudohubererror reg:absoluteerror reg:quantileerror "
    "binary:logitraw rank:ndcg rank:map rank:pairwise",
    "sigmoid": "binary:logistic reg:logistic",
    "exp": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    "softmax": "multi:softprob",
    "argmax": "multi:softmax",
    "step": "binary:hinge",
}
_SHAPES = {name: shape for shape, names in _OBJECTIVES.items() for name in names.split()}


def read(text: str, bins: Bins) -> Forest:
    document = json.loads(text, object_hook=_tree_or_dict)
    learner, objective = document["learner"], document["learner"]["objective"]["name"]
    if (shape := _SHAPES.get(objective)) is None:
        raise Inexpressible("its objective is unknown")
    if objective == "reg:quantileerror" and document["version"] >= [3, 4]:
        shape = "sorted"
    booster = learner["gradient_booster"]
    model = booster.get("gbtree", booster)["model"]
    trees = [tree._replace(output=output) for tree, output in zip(model["trees"], model["tree_info"], strict=True)]
    base = _base(learner["learner_model_param"], shape)
    if weights := tree_weights(booster):
        rounding = base if document["version"] < [3, 3] else np.zeros_like(base)
        trees = [_weighed(tree, weight, rounding) for tree, weight in zip(trees, weights, strict=True)]
    return Forest.of(trees, bins, base, Link(shape))


def tree_weights(booster: dict[str, Any]) -> list[float]:
    """Those of a DART's `gradient_booster`, which later releases keep in its model. Empty for any other."""
    weights: list[float] = booster.get("weight_drop") or booster.get("model", {}).get("weight_drop", [])
    return weights


def _weighed(tree: Tree, weight: float, base: NDArray[np.float32]) -> Tree:
    """A tree of DART. Up to 3.2, XGBoost adds the base to a leaf and takes it off again, which rounds it."""
    own = base[tree.output :][: tree.values.shape[1]]
    return tree._replace(values=(tree.values + own - own) * np.float32(weight))


def _base(parameters: dict[str, str], shape: Shape) -> NDArray[np.float32]:
    """The model has the base score from after the link."""
    outputs = max(int(parameters["num_class"]), int(parameters["num_target"]))
    score, cpu = np.full(outputs, json.loads(parameters["base_score"]), np.float32), backend_for("cpu")
    if shape == "sigmoid":
        score = -cpu.apply("log", 1 / np.clip(score, 1e-6, 1 - 1e-6) - 1)
    elif shape == "exp":
        score = cpu.apply("log", score)
    return score


def _tree_or_dict(record: dict[str, Any]) -> Any:
    """Each tree becomes arrays as soon as it is parsed, which takes a fraction of the memory of lists."""
    if "split_conditions" not in record:
        return record
    left, right = np.array(record["left_children"], np.int32), np.array(record["right_children"], np.int32)
    conditions = np.array(record["split_conditions"], np.float32)
    width = int(record["tree_param"]["size_leaf_vector"])
    if width <= 1:
        values = conditions[:, None]
    else:
        # A leaf's right child is its place among the leaves.
        values = np.array(record["leaf_weights"], np.float32).reshape(-1, width)[np.where(left == LEAF, right, 0)]
    right_codes = np.array(record["categories"], np.int64) + 1
    segments = zip(
        record["categories_nodes"], record["categories_segments"], record["categories_sizes"], strict=True
    )
    return Tree(
        left=left,
        right=right,
        feature=np.array(record["split_indices"], np.int32),
        # A row goes left if its code less one is below the condition.
        last_left=np.ceil(conditions),
        missing_left=np.array(record["default_left"], np.bool_),
        values=values,
        subsets={node: (right_codes[start : start + size], False) for node, start, size in segments},
    )
