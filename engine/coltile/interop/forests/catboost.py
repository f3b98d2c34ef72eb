"""CatBoost's JSON model as a forest. Unlike the other trainers, it is given the codes themselves."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.trees.building import LEAF, Inexpressible, Tree
from coltile.trees.forest import Forest
from coltile.trees.links import Link, Shape
from coltile.types.bins import Bins, FeatureBins

_LOSSES: dict[Shape, str] = {
    "sigmoid": "Logloss CrossEntropy Focal MultiLogloss MultiCrossEntropy MultiClassOneVsAll",
    "softmax": "MultiClass",
    "exp": "Poisson Tweedie",
}
_SHAPES = {name: shape for shape, names in _LOSSES.items() for name in names.split()}
_HASH_FACTOR = 0x4906BA494954CB65
_MOST_LEAVES = 1 << 22
"""A symmetric tree is written out in full here, which past this size is not worth its memory."""

Record = dict[str, Any]


def link_of(loss: str) -> Link:
    return Link(_SHAPES.get(loss.partition(":")[0], "identity"))


def spelled_labels(feature: FeatureBins) -> list[str]:
    """For each code, the text that CatBoost is given. It has no missing category, so that gets a label too."""
    named = range(feature.num_codes - 1) if feature.merges_labels else feature.categories
    labels, missing = [str(label) for label in named], "(missing)"
    while missing in labels:
        missing = f"({missing})"
    return [missing, *labels]


class _Split(NamedTuple):
    """Rows go right if their code is above `last_left`, or else if it is among `right_codes`."""

    feature: int = 0
    last_left: int = 0
    right_codes: NDArray[Any] | None = None


def read(text: str, bins: Bins) -> Forest:
    document = json.loads(text)
    splits, (scale, bias) = _splits(document, list(bins.values())), document["scale_and_bias"]
    if sum(1 << len(tree["splits"] or ()) for tree in document.get("oblivious_trees", ())) > _MOST_LEAVES:
        raise Inexpressible("it is too large")
    trees = [_symmetric(tree, splits) for tree in document.get("oblivious_trees", ())]
    trees += [_nested(tree, splits, len(bias)) for tree in document.get("trees", ())]
    trees = [tree._replace(values=scale * tree.values) for tree in trees]
    # The bias is added last, and also to offsets.
    trees.append(_symmetric({"splits": [], "leaf_values": bias}, splits))
    loss = document["model_info"].get("params", {}).get("loss_function", {}).get("type", "")
    return Forest.of(trees, bins, np.zeros(len(bias)), link_of(loss))


def _splits(document: Record, features: Sequence[FeatureBins]) -> list[_Split]:
    """All that the trees use, in the order in which CatBoost numbers them."""
    info = document["features_info"]
    hash_of = {each["value"]: each["hash"] for each in info.get("cat_features_hash") or ()}
    categorical = [
        (place, np.array([hash_of[label] for label in spelled_labels(feature)], np.uint32).view(np.int32))
        for place, feature in enumerate(features)
        if feature.categorical
    ]
    splits = [
        _Split(each["flat_feature_index"], int(border))
        for each in info.get("float_features", ())
        for border in each["borders"] or ()
    ]
    for each in info.get("categorical_features", ()):
        place, hashes = categorical[each["feature_index"]]
        chosen = np.array(each.get("values", ()), np.int64).astype(np.int32)
        splits += [_Split(place, 0, np.flatnonzero(hashes == value)) for value in chosen]
    for counter in info.get("ctrs", ()):
        if len(counter["elements"]) > 1:
            raise Inexpressible("it counts combinations of features")
        place, hashes = categorical[counter["elements"][0]["cat_feature_index"]]
        values = _counter_values(counter, document["ctr_data"][counter["identifier"]], hashes)
        splits += [_Split(place, 0, np.flatnonzero(values > np.float32(border))) for border in counter["borders"]]
    return splits


def _counter_values(counter: Record, table: Record, hashes: NDArray[np.int32]) -> NDArray[np.float32]:
    """What a counter makes of each category: a smoothed share of the training rows, by class or in all."""
    stride, cells = table["hash_stride"], table["hash_map"]
    known = {int(cells[start]): cells[start + 1 : start + stride] for start in range(0, len(cells), stride)}
    keys = (_HASH_FACTOR**2 * each % 2**64 for each in hashes.tolist())
    counts, target = np.array([known.get(key, [0] * (stride - 1)) for key in keys]), counter["target_border_idx"]
    match counter["ctr_type"]:
        case "Borders":
            part, whole = counts[:, target + 1 :].sum(axis=1), counts.sum(axis=1)
        case "Buckets":
            part, whole = counts[:, target], counts.sum(axis=1)
        case "Counter":
            part, whole = counts[:, 0], np.array(table["counter_denominator"])
        case _:
            raise Inexpressible("it has an unknown kind of counter")
    # Python's numbers join the arithmetic as float32, which is CatBoost's.
    share = (part.astype(np.float32) + counter["prior_numerator"]) / (
        whole.astype(np.float32) + counter["prior_denomerator"]
    )
    values: NDArray[np.float32] = (share + counter["shift"]) * counter["scale"]
    return values


def _symmetric(record: Record, splits: Sequence[_Split]) -> Tree:
    """A leaf's number has a bit for each split, the first one's lowest. So the last split is the root."""
    levels = [splits[split["split_index"]] for split in reversed(record["splits"] or ())]
    leaves = np.array(record["leaf_values"], np.float64).reshape(1 << len(levels), -1)
    nodes = np.arange(2 * len(leaves) - 1)
    left = np.where(nodes < len(leaves) - 1, 2 * nodes + 1, LEAF)
    level = np.repeat(np.arange(len(levels) + 1), 1 << np.arange(len(levels) + 1))
    return _tree(left, [*levels, _Split()], level, np.concatenate([np.zeros_like(leaves[1:]), leaves]))


def _nested(root: Record, splits: Sequence[_Split], outputs: int) -> Tree:
    nodes, left = [root], []
    for node in nodes:
        left.append(len(nodes) if "split" in node else LEAF)
        nodes += [node["left"], node["right"]] if "split" in node else []
    own = [splits[node["split"]["split_index"]] if "split" in node else _Split() for node in nodes]
    values = np.array([np.broadcast_to(node.get("value", 0.0), outputs) for node in nodes], np.float64)
    return _tree(np.array(left), own, np.arange(len(nodes)), values)


def _tree(left: NDArray[Any], splits: Sequence[_Split], chosen: NDArray[Any], values: NDArray[Any]) -> Tree:
    """`chosen` has each node's place among `splits`. A right child follows the left one."""
    subsets = {
        node: (split.right_codes, False)
        for place, split in enumerate(splits)
        if split.right_codes is not None
        for node in np.flatnonzero(chosen == place).tolist()
    }
    return Tree(
        left=left,
        right=left + 1,
        feature=np.array([split.feature for split in splits])[chosen],
        last_left=np.array([split.last_left for split in splits])[chosen],
        missing_left=np.array([split.right_codes is None or 0 not in split.right_codes for split in splits])[
            chosen
        ],
        values=values,
        subsets=subsets,
    )
