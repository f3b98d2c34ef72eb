"""CatBoost's JSON model as a forest. Unlike the other trainers, it is given the codes themselves."""

import json
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.models.forest import Forest, Link, Shape
from coltile.models.forest.building import LEAF, Inexpressible, Move, Tree, checked_outputs, require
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


def spelled_categories(feature: FeatureBins) -> list[str]:
    """For each code, the text that CatBoost is given. It has no missing category, so that gets a text too."""
    named = range(feature.num_codes - 1) if feature.merges_categories else feature.categories
    texts, missing = [str(each) for each in named], "(missing)"
    while missing in texts:
        missing = f"({missing})"
    return [missing, *texts]


class _Split(NamedTuple):
    """Rows go right if their code is above `last_left`, or else if it is among `right_codes`."""

    feature: int = 0
    last_left: int = 0
    right_codes: NDArray[Any] | None = None


_COMBINED = _Split(-1)
"""Stands for a split by a counter that only CatBoost can work out."""


def read(text: str, bins: Bins, allowed: Container[int]) -> Forest:
    document = json.loads(text)
    # At what only Python takes for JSON, such as NaN, CatBoost stops reading and goes on with half a model.
    json.dumps(document, allow_nan=False, ensure_ascii=False).encode()
    (scale, bias), symmetric = document["scale_and_bias"], document.get("oblivious_trees", [])
    require(("trees" in document) != ("oblivious_trees" in document), "it needs trees of one kind")
    outputs, splits = checked_outputs(len(bias), allowed, ()), _splits(document, list(bins.values()))
    for tree in symmetric:
        leaves = 1 << len([splits[split["split_index"]] for split in tree["splits"] or ()])
        sizes = np.shape(tree["leaf_values"]), np.shape(tree["leaf_weights"])
        require(sizes == ((leaves * outputs,), (leaves,)), "the leaves of a tree are miscounted")
    trees = [_nested(tree, splits, outputs) for tree in document.get("trees", ())]
    is_large = sum(len(tree["leaf_weights"]) for tree in symmetric) > _MOST_LEAVES
    if is_large or any(split is _COMBINED for split in splits.values()):
        raise Inexpressible("it counts combinations of features, or is too large")
    trees += [_symmetric(tree, splits) for tree in symmetric]
    trees = [tree._replace(values=float(scale) * tree.values) for tree in trees]
    # The bias is added last, and also to offsets.
    trees.append(_symmetric({"splits": [], "leaf_values": bias}, splits))
    return Forest.of(trees, bins, np.zeros(outputs), link_of(_loss(document)))


def _loss(document: Record) -> str:
    return str(document["model_info"].get("params", {}).get("loss_function", {}).get("type", "custom"))


def objective(text: str) -> str:
    return _loss(json.loads(text))


def compact(document: Any) -> str:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def with_borders(text: str, change: Callable[[int, float], float], **of_features: Any) -> str:
    """`change` gets the place among the numeric features and a border. Each of those also gets `of_features`."""

    def rewrite(record: Record) -> Record:
        if "float_feature_index" in record:
            # A split of a tree, or one that a counter combines with categories.
            record["border"] = change(record["float_feature_index"], record["border"])
        elif "nan_value_treatment" in record:
            borders = [change(record["feature_index"], border) for border in record["borders"]]
            record |= {"borders": borders, **of_features}
        return record

    def rewrite_key(key: str) -> str:
        """A counter finds its table by a key that is JSON itself, and has borders in it."""
        return compact(json.loads(key, object_hook=rewrite))

    document = json.loads(text, object_hook=rewrite)
    for counter in document["features_info"].get("ctrs", ()):
        counter["identifier"] = rewrite_key(counter["identifier"])
    if "ctr_data" in document:
        document["ctr_data"] = {rewrite_key(key): table for key, table in document["ctr_data"].items()}
    return compact(document)


def with_splits(text: str, bins: Bins, move: Move) -> str:
    places = [place for place, feature in enumerate(bins.values()) if not feature.nominal]
    return with_borders(text, lambda number, border: (move(places[number], int(border)) or int(border)) + 0.5)


def has_counters(text: str) -> bool:
    return bool(json.loads(text)["features_info"].get("ctrs"))


def rounds(text: str) -> int:
    document = json.loads(text)
    return len(document.get("oblivious_trees") or document.get("trees", ()))


def _splits(document: Record, features: Sequence[FeatureBins]) -> dict[int, _Split]:
    """All that the trees use, by the numbers that CatBoost gives them."""
    info = document["features_info"]
    hash_of = {each["value"]: each["hash"] for each in info.get("cat_features_hash") or ()}
    categorical = {
        index: (
            place,
            np.array([hash_of[text] for text in spelled_categories(features[place])], np.uint32).view(np.int32),
        )
        for index, place in enumerate(_places(info, "categorical_features", features))
    }
    splits = [
        _Split(place, int(border))
        for place, each in zip(
            _places(info, "float_features", features), info.get("float_features", ()), strict=True
        )
        for border in each["borders"] or ()
    ]
    require(all(0 <= at < features[place].num_codes - 1 for place, at, _ in splits), "a border is out of range")
    for each in info.get("categorical_features", ()):
        place, hashes = categorical[each["feature_index"]]
        chosen = np.array(each.get("values", ()), np.int64).astype(np.int32)
        splits += [_Split(place, 0, np.flatnonzero(hashes == value)) for value in chosen]
    for counter in info.get("ctrs", ()):
        table = document["ctr_data"][counter["identifier"]]
        _check_counter(counter, table, info)
        if len(counter["elements"]) > 1 or counter["ctr_type"] not in ("Borders", "Buckets", "Counter"):
            splits += [_COMBINED] * len(counter["borders"])
            continue
        place, hashes = categorical[counter["elements"][0]["cat_feature_index"]]
        values = _counter_values(counter, table, hashes)
        splits += [_Split(place, 0, np.flatnonzero(values > np.float32(border))) for border in counter["borders"]]
    return dict(enumerate(splits))


def _places(info: Record, kind: str, features: Sequence[FeatureBins]) -> list[int]:
    """Where the numeric or the categorical features are among all."""
    places = [place for place, each in enumerate(features) if each.nominal == (kind != "float_features")]
    listed = [(each["feature_index"], each["flat_feature_index"]) for each in info.get(kind, ())]
    require(listed == list(enumerate(places)), "it has other features")
    return places


def _check_counter(counter: Record, table: Record, info: Record) -> None:
    key, stride = json.loads(counter["identifier"]), table["hash_stride"]
    require(
        key == {"identifier": counter["elements"], "type": counter["ctr_type"]}, "a counter has another's table"
    )
    require(stride >= 2 and len(table["hash_map"]) % stride == 0, "the table of a counter is miscounted")
    require(0 <= counter["target_border_idx"] < stride - 1, "a counter is of a class that the model lacks")
    for element in counter["elements"]:
        if "float_feature_index" in element:
            is_known = element["border"] in info["float_features"][element["float_feature_index"]]["borders"]
        else:
            is_known = element["cat_feature_index"] in range(len(info["categorical_features"]))
        require(is_known, "a counter is of a feature that the model lacks")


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
        case _:
            part, whole = counts[:, 0], np.array(table["counter_denominator"])
    # Python's numbers join the arithmetic as float32, which is CatBoost's.
    share = (part.astype(np.float32) + counter["prior_numerator"]) / (
        whole.astype(np.float32) + counter["prior_denomerator"]
    )
    values: NDArray[np.float32] = (share + counter["shift"]) * counter["scale"]
    return values


def _symmetric(record: Record, splits: Mapping[int, _Split]) -> Tree:
    """A leaf's number has a bit for each split, the first one's lowest. So the last split is the root."""
    levels = [splits[split["split_index"]] for split in reversed(record["splits"] or ())]
    leaves = np.array(record["leaf_values"], np.float64).reshape(1 << len(levels), -1)
    nodes = np.arange(2 * len(leaves) - 1)
    left = np.where(nodes < len(leaves) - 1, 2 * nodes + 1, LEAF)
    level = np.repeat(np.arange(len(levels) + 1), 1 << np.arange(len(levels) + 1))
    return _tree(left, [*levels, _Split()], level, np.concatenate([np.zeros_like(leaves[1:]), leaves]))


def _nested(root: Record, splits: Mapping[int, _Split], outputs: int) -> Tree:
    nodes, left = [root], []
    for node in nodes:
        left.append(len(nodes) if "split" in node else LEAF)
        nodes += [node["left"], node["right"]] if "split" in node else []
    own = [splits[node["split"]["split_index"]] if "split" in node else _Split() for node in nodes]
    leaves = np.array([node["value"] for node in nodes if "split" not in node], np.float64)
    values = np.zeros((len(nodes), outputs))
    values[np.array(left) == LEAF] = leaves.reshape(left.count(LEAF), outputs)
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
