"""Rewrite an XGBoost model's JSON from codes to raw units."""

import json
import math
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from coltile.interop.xgboost.matrix import RELEASE
from coltile.training.inputs import bin_count
from coltile.training.names import not_on_codes
from coltile.training.thresholds import Thresholds, blurred_edges, rounded_edges
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import kind_of

Tree = dict[str, Any]

_NODE_FIELDS = (
    *("base_weights", "default_left", "left_children", "right_children", "loss_changes", "parents"),
    *("split_conditions", "split_indices", "split_type", "sum_hessian"),
)
_RAW = "coltile_raw_units"
"""The attribute that marks a booster as rewritten."""
_INTEGER_TYPES = {"int8": 9, "uint8": 10, "int16": 11, "int32": 13, "int64": 15}
"""XGBoost's numbers for the types of integer category that it can both save and load."""
_TEXT_KEY = "utf8_bytes" if RELEASE >= (3, 5) else "values"
"""What the installed release calls the bytes of a feature's labels."""


def raw_json(text: str, bins: Bins) -> str:
    """The model that gives on raw values what `text` gives on codes less one."""
    document = json.loads(text)
    booster = document["learner"]["gradient_booster"]
    model = booster.get("gbtree", booster)["model"]
    edges = partial(rounded_edges, dtype=np.float32)
    thresholds = Thresholds(bins, edges, blurred_edges, "XGBoost reads values as float32")
    categorical = [feature.nominal for feature in bins.values()]
    for tree in model["trees"]:
        _rewrite(tree, thresholds, categorical)
    if (categories := booster_categories(bins)) is not None:
        model["cats"] = categories
    document["learner"]["attributes"][_RAW] = "1"
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def check_splits_on_codes(text: str, bins: Bins) -> None:
    """Refuse a model whose splits cannot have come from a matrix of these bins."""
    learner, features = json.loads(text)["learner"], list(bins.items())
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear" or _RAW in learner["attributes"]:
        raise not_on_codes("it is linear" if booster["name"] == "gblinear" else "it is in raw units already")
    if learner["feature_types"] != ["c" if feature.nominal else "q" for feature in bins.values()]:
        raise not_on_codes("its features are of other kinds")
    for tree in booster.get("gbtree", booster)["model"]["trees"]:
        for left, place, cut in zip(
            tree["left_children"], tree["split_indices"], tree["split_conditions"], strict=True
        ):
            if left != -1 and not (feature := features[place][1]).nominal and not _is_cut(cut, bin_count(feature)):
                raise not_on_codes(f"it splits {features[place][0]!r} at {cut}")


def _is_cut(cut: float, count: int) -> bool:
    """XGBoost cuts at each value but the least, at twice the greatest, and below the least: from 3.3 at -inf."""
    return (
        (cut % 1 == 0 and 0 < cut < count)
        or cut == -math.inf
        or math.isclose(cut, -1e-5, rel_tol=0.01)
        or 0 <= cut - 2 * (count - 1) < 0.01
    )


def _rewrite(tree: Tree, thresholds: Thresholds, categorical: list[bool]) -> None:
    mirrored, cuts = [], tree["split_conditions"]
    for node, place in enumerate(tree["split_indices"]):
        if tree["left_children"][node] == -1 or categorical[place]:
            continue
        cuts[node] = thresholds.at(place, np.ceil(cuts[node]), -math.inf, math.nan)
        if math.isnan(cuts[node]):
            cuts[node] = -math.inf
            mirrored.append(node)
    if mirrored:
        _mirror(tree, mirrored)


def _mirror(tree: Tree, nodes: list[int]) -> None:
    """Swap the sides of splits that send every present value left, as no threshold lies above infinity.

    XGBoost counts on a right child following the left one, so the two children trade numbers.
    """
    count = len(tree["parents"])
    other = list(range(count))
    for node in nodes:
        left, right = tree["left_children"][node], tree["right_children"][node]
        other[left], other[right] = right, left
        tree["default_left"][node] = int(not tree["default_left"][node])
    for name in _NODE_FIELDS:
        # A tree with vector leaves has several weights for each node.
        values, width = tree[name], len(tree[name]) // count
        tree[name] = [value for node in other for value in values[node * width : (node + 1) * width]]
    tree["parents"][1:] = [other[parent] for parent in tree["parents"][1:]]
    splits = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    moved = sorted((other[node], tree["categories"][start : start + size]) for node, start, size in splits)
    tree["categories_nodes"] = [node for node, _ in moved]
    tree["categories"] = [category for _, categories in moved for category in categories]
    tree["categories_sizes"] = [len(categories) for _, categories in moved]
    tree["categories_segments"] = list(accumulate(tree["categories_sizes"], initial=0))[:-1]


def booster_categories(bins: Bins) -> dict[str, Any] | None:
    """The labels by which XGBoost maps a frame's categorical columns, or None if it cannot hold them all."""
    labels = [_labels(feature) for feature in bins.values()]
    counts = [len(feature.points) if feature.nominal else 0 for feature in bins.values()]
    if None in labels or not any(counts):
        return None
    return {
        "enc": labels,
        "feature_segments": list(accumulate(counts, initial=0)),
        "sorted_idx": [place for f in bins.values() if f.nominal for place in np.argsort(f.categories).tolist()],
    }


def _labels(feature: FeatureBins) -> dict[str, Any] | None:
    if not feature.nominal:
        return {"offsets": [], _TEXT_KEY: []}
    if feature.merges_labels:
        return None
    labels = feature.categories.tolist()
    if labels and str(feature.type) in _INTEGER_TYPES:
        return {"type": _INTEGER_TYPES[str(feature.type)], "values": labels}
    # XGBoost measures a frame's labels in characters and reads them in bytes, so it would match no others.
    if labels and kind_of(feature.type) == "text" and (joined := "".join(labels)).isascii() and "\0" not in joined:
        return {"offsets": list(accumulate(map(len, labels), initial=0)), _TEXT_KEY: list(joined.encode())}
    return None
