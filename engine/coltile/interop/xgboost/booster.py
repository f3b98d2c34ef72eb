"""XGBoost behind a Model: scores and SHAP values on codes, and the booster in raw units."""

import json
import math
import re
from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from coltile.columns.batch import Batch
from coltile.devices import backend_for
from coltile.interop.xgboost.matrix import RELEASE, feature_info, xgb, xgboost_device
from coltile.models.adapter import Adapter, Thresholds, blurred_edges, booster_frame, rounded_edges
from coltile.models.file import Trained
from coltile.models.formats import not_on_codes
from coltile.models.formats.xgboost import sets_of, splits_of, trees_of
from coltile.models.targets import offset_values
from coltile.training.inputs import bin_count, float_positions, missing_position, positions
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
"""What the installed release calls the bytes of a feature's categories."""


class Booster(Adapter):
    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        self._boosters: dict[tuple[str, int], Any] = {}

    def in_raw_units(self) -> Any:
        return _RawBooster(model_file=bytearray(_raw_json(self.trained.text, self.bins).encode()))

    def input_of(self, rows: Any, names: Mapping[str, str]) -> Any:
        return booster_frame(rows, self.bins, names, named=_categories(self.bins) is not None)

    def _on_codes(self, device: str, threads: int) -> Any:
        if (device, threads) not in self._boosters:
            # Threads may share it once it is in the dict, so it is set up first.
            booster = booster_of(self.trained.text)
            booster.set_param({"device": device, "nthread": threads})
            booster.save_config()
            self._boosters[device, threads] = booster
        return self._boosters[device, threads]

    def _scores(self, batch: Batch, margin: bool) -> Any:
        device = xgboost_device(batch.backend)
        batch = batch.to_backend(backend_for(device))
        with batch.backend.activate():
            scores = self._on_codes(device, 1).inplace_predict(
                positions(batch, self.bins),
                missing=missing_position(self.bins),
                base_margin=self._base_margin(batch),
                predict_type="margin" if margin else "value",
                validate_features=False,
            )
            return batch.backend.download(scores)

    def _contributions(self, batch: Batch, threads: int) -> Any:
        batch = batch.to_backend(backend_for("cpu"))
        options = {"nthread": threads, "enable_categorical": True, **feature_info(self.bins)}
        rows = xgb.DMatrix(float_positions(batch, self.bins), base_margin=self._base_margin(batch), **options)
        return self._on_codes("cpu", threads).predict(rows, pred_contribs=True)

    def _base_margin(self, batch: Batch) -> Any:
        return offset_values(batch, self.trained.offsets) if self.trained.offsets else None


class _RawBooster(xgb.Booster):  # type: ignore[misc]
    """XGBoost dumps an infinite threshold as `inf`, which no JSON parser takes, and ONNX export reads that dump."""

    def get_dump(self, fmap: Any = "", with_stats: bool = False, dump_format: str = "text") -> list[str]:
        trees: list[str] = super().get_dump(fmap, with_stats, dump_format)
        return [re.sub(r'(?<="split_condition": )(-?)inf\b', r"\1Infinity", tree) for tree in trees]

    def __deepcopy__(self, memo: object) -> "_RawBooster":
        return _RawBooster(model_file=self)

    def __reduce__(self) -> tuple[Any, ...]:
        # It must load where coltile is not installed.
        return xgb.Booster, (), self.__getstate__()


def booster_of(text: str) -> Any:
    return xgb.Booster(model_file=bytearray(text.encode()))


def _raw_json(text: str, bins: Bins) -> str:
    """The model that gives on raw values what `text` gives on codes less one."""
    document = json.loads(text)
    model = trees_of(document["learner"])
    edges = partial(rounded_edges, dtype=np.float32)
    thresholds = Thresholds(bins, edges, blurred_edges, "XGBoost reads values as float32")
    categorical = [feature.nominal for feature in bins.values()]
    for tree in model["trees"]:
        _rewrite(tree, thresholds, categorical)
    if (categories := _categories(bins)) is not None:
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
    for tree in trees_of(learner)["trees"]:
        for node, place in splits_of(tree):
            (name, feature), cut = features[place], tree["split_conditions"][node]
            if not feature.nominal and not _is_cut(cut, bin_count(feature)):
                raise not_on_codes(f"it splits {name!r} at {cut}")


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
    for node, place in splits_of(tree):
        if categorical[place]:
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
    moved = sorted((other[node], categories) for node, categories in sets_of(tree).items())
    tree["categories_nodes"] = [node for node, _ in moved]
    tree["categories"] = [category for _, categories in moved for category in categories]
    tree["categories_sizes"] = [len(categories) for _, categories in moved]
    tree["categories_segments"] = list(accumulate(tree["categories_sizes"], initial=0))[:-1]


def _categories(bins: Bins) -> dict[str, Any] | None:
    """The categories by which XGBoost maps a frame's categorical columns, or None if it cannot hold them all."""
    encodings = [_encoding(feature) for feature in bins.values()]
    counts = [len(feature.points) if feature.nominal else 0 for feature in bins.values()]
    if None in encodings or not any(counts):
        return None
    return {
        "enc": encodings,
        "feature_segments": list(accumulate(counts, initial=0)),
        "sorted_idx": [place for f in bins.values() if f.nominal for place in np.argsort(f.categories).tolist()],
    }


def _encoding(feature: FeatureBins) -> dict[str, Any] | None:
    if not feature.nominal:
        return {"offsets": [], _TEXT_KEY: []}
    if feature.merges_categories:
        return None
    values = feature.categories.tolist()
    if values and str(feature.type) in _INTEGER_TYPES:
        return {"type": _INTEGER_TYPES[str(feature.type)], "values": values}
    # XGBoost measures a frame's text in characters and reads it in bytes, so it would match no other.
    if values and kind_of(feature.type) == "text" and (joined := "".join(values)).isascii() and "\0" not in joined:
        return {"offsets": list(accumulate(map(len, values), initial=0)), _TEXT_KEY: list(joined.encode())}
    return None
