"""Make a Model of trees that XGBoost or LightGBM grew without coltile.

Each feature gets bins of the trees' own thresholds or categories, and each split is restated on the codes of those.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.errors import ArgumentError, DataError, SourceNotFoundError, StorageError, optional_module
from coltile.limits import MAX_BINS, check_limit
from coltile.models.file import Trained, is_model_file, local_path
from coltile.models.formats import lightgbm, read_forest, reading_trees, trainer_names
from coltile.models.formats.lightgbm import ZERO, Text, feature_info, fields_of, with_fields
from coltile.models.formats.xgboost import sets_of, splits_of, trees_of
from coltile.models.model import Model
from coltile.training.task import as_classes
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import STRINGS, arrow_type, dictionary_type, kind_of
from coltile.types.schema import as_names

_WORD_BITS = 32


def import_model(source: Any, *, names: Iterable[str] | None = None) -> Model:
    """The Model of an XGBoost or LightGBM booster, of a fitted scikit-learn wrapper, or of a file that they saved.

    It gives their scores, and a classifier's chances. `names` has a column for each feature, in the booster's
    order, in place of the booster's own names. What the forest cannot express is refused.
    """
    names = None if names is None else as_names(names)
    if isinstance(source, str | os.PathLike):
        trained = _of_file(source, names)
    elif _is_a(source, "lightgbm", "Booster"):
        trained = _of_lightgbm(source.model_to_string(), names)
    elif _is_a(source, "lightgbm", "LGBMModel") and source.__sklearn_is_fitted__():
        classes = as_classes(source.classes_.tolist()) if _is_a(source, "lightgbm", "LGBMClassifier") else None
        trained = replace(_of_lightgbm(source.booster_.model_to_string(), names), classes=classes)
    elif _is_a(source, "xgboost", "Booster"):
        trained = _of_xgboost(source, names, is_wrapped=False)
    elif _is_a(source, "xgboost", "XGBModel") and source.__sklearn_is_fitted__():
        if source.missing is not None and not np.isnan(source.missing):
            raise _refusal(f"it takes {source.missing} for missing", "import get_booster(), and pass nulls instead")
        trained = _of_xgboost(source.get_booster(), names, is_wrapped=True)
        if _is_a(source, "xgboost", "XGBClassifier") and _has_one_label(source.get_booster()):
            trained = replace(trained, classes=as_classes(source.classes_.tolist()))
    else:
        raise ArgumentError(
            "import_model() takes a booster of XGBoost or LightGBM, a fitted scikit-learn wrapper of theirs, or "
            f"the path of their file, not this {type(source).__name__}"
        )
    if read_forest(trained) is None:
        raise _refusal("coltile does not know its objective")
    # LightGBM's file is read without LightGBM.
    return Model(replace(trained, imported=True), is_compared=trained.trainer == "lightgbm")


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _has_one_label(booster: Any) -> bool:
    return bool(json.loads(booster.save_config())["learner"]["learner_model_param"]["num_target"] == "1")


def _refusal(cause: str, remedy: str = "score it with its own library") -> ArgumentError:
    return ArgumentError(f"cannot import this model, as {cause}: {remedy}")


def _of_file(given: str | os.PathLike[str], names: Sequence[str] | None) -> Trained:
    try:
        content = (path := local_path(given)).read_bytes()
    except FileNotFoundError as error:
        raise SourceNotFoundError(f"there is no model at {given}") from error
    except OSError as error:
        raise StorageError(f"cannot read the model at {given}: {error.strerror}") from error
    if content.startswith((b"tree\n", b"tree\r\n")):
        with reading_trees("lightgbm"):
            return _of_lightgbm(content.decode().replace("\r\n", "\n"), names)
    if is_model_file(path):
        raise ArgumentError(f"{path} is one of coltile's own models: open it with load_model()")
    if not content.lstrip().startswith(b"{"):
        raise DataError(
            f"{path} is neither LightGBM's text, nor XGBoost's JSON or UBJSON: a pickle is never opened"
        )
    library = optional_module("xgboost", "xgboost")
    with reading_trees("xgboost"):
        booster = library.Booster(model_file=bytearray(content))
    return _of_xgboost(booster, names, is_wrapped=booster.attr("scikit_learn") is not None)


def _named(own: Sequence[str], given: Sequence[str] | None, features: Sequence[FeatureBins]) -> Bins:
    if given is not None and len(given) != len(own):
        raise ArgumentError(
            f"names must have one for each of the model's {len(own):,} features, not {len(given):,}"
        )
    for feature in features:
        check_limit("bins of one feature", len(feature.points), MAX_BINS)
    return Bins(dict(zip(as_names(own) if given is None else given, features, strict=True)))


def _numeric(edges: NDArray[Any], zero_as_missing: bool = False) -> FeatureBins:
    points = np.unique(edges[np.isfinite(edges)]) + edges.dtype.type(0)
    return FeatureBins(arrow_type(edges.dtype), False, points, zero_as_missing)


def _of_categories(categories: Sequence[Any]) -> FeatureBins:
    """The categories of a pandas column, whose positions the trees know."""
    values = pa.array(categories, None if categories else pa.string())
    is_text = kind_of(values.type) in STRINGS
    points = values.cast(dictionary_type(values.type)) if is_text else values.to_numpy(zero_copy_only=False)
    return FeatureBins(values.type, True, points, extended=True)


def _numbered(sets: Iterable[Any]) -> FeatureBins:
    """Categories that the library was given as whole numbers. The trees tell no others apart."""
    points = np.unique(np.concatenate([[0], *sets]).astype(np.int64))
    return FeatureBins(pa.int64(), True, points, other=len(points) + 1)


def _positions(feature: FeatureBins, members: Any) -> Any:
    """Of a set that is in the library's numbers. Categories have kept theirs."""
    return np.asarray(members, np.int64) if feature.extended else np.searchsorted(feature.points, members)


def _of_lightgbm(text: str, names: Sequence[str] | None) -> Trained:
    model = Text.of(text)
    if not model.tail:
        raise DataError("this LightGBM model is cut short")
    trees = list(map(_LightGbmTree, model.trees))
    notes, _, categories = model.tail.partition("\npandas_categorical:")
    parameters = re.search(r"\nparameters:\n(?:\[\w+: .*\]\n)*\nend of parameters\n", notes)
    features = _lightgbm_features(model.header, trees, notes, json.loads(categories or "null") or [])
    bins = _named(model.header["feature_names"].split(" "), names, features)
    ranges = [feature_info(each.num_codes - 1, each.nominal) for each in features]
    head = with_fields(model.head, feature_names=trainer_names(bins, "lightgbm").values(), feature_infos=ranges)
    tail = f"\nfeature_importances:\n{parameters[0] if parameters else ''}\npandas_categorical:null\n"
    return Trained("lightgbm", bins, str(Text(head, [tree.on_codes(features) for tree in trees], tail)), None)


class _LightGbmTree:
    def __init__(self, text: str) -> None:
        self._text, fields = text, fields_of(text)
        if fields.get("is_linear") == "1":
            raise _refusal("its leaves are linear")
        self.features, self.kinds, bounds, words = (
            np.array(fields.get(name, "").split(), np.int64)
            for name in ("split_feature", "decision_type", "cat_boundaries", "cat_threshold")
        )
        self._cuts = cuts = np.array(fields.get("threshold", "").split(), np.float64)
        self.is_numeric = self.kinds & lightgbm.CATEGORICAL == 0
        # A value goes left if it is at most the threshold, and so if it is below this.
        beside_zero = np.where(cuts < 0, -ZERO, np.nextafter(ZERO, 1))
        self.edges = np.where(np.abs(cuts) <= ZERO, beside_zero, np.nextafter(cuts, np.inf))
        sets = [
            np.flatnonzero(np.unpackbits(words[start:stop].astype("<u4").view(np.uint8), bitorder="little"))
            for start, stop in pairwise(bounds)
        ]
        self.sets = {node: sets[int(cuts[node])] for node in np.flatnonzero(~self.is_numeric).tolist()}

    def on_codes(self, features: Sequence[FeatureBins]) -> str:
        cuts, words = self._cuts.copy(), []
        for node in np.flatnonzero(self.is_numeric).tolist():
            cuts[node] = np.searchsorted(features[self.features[node]].points, self.edges[node]) + 0.5
        for number, (node, members) in enumerate(self.sets.items()):
            positions = _positions(features[self.features[node]], members)
            bits = np.zeros((positions.max(initial=0) // _WORD_BITS + 1) * _WORD_BITS, np.bool_)
            bits[positions], cuts[node] = True, number
            words.append(np.packbits(bits, bitorder="little").view("<u4").tolist())
        # A split that has no side for missing values reads them as 0.
        has_side = self.kinds & lightgbm.MISSING > 0
        goes_left = np.where(has_side, self.kinds & lightgbm.DEFAULT_LEFT > 0, self._cuts >= 0)
        kinds = np.where(self.is_numeric, lightgbm.MISSING_IS_NAN | lightgbm.DEFAULT_LEFT * goes_left, self.kinds)
        return with_fields(
            self._text,
            threshold=[f"{cut:.17g}" for cut in cuts],
            decision_type=kinds.tolist(),
            cat_boundaries=accumulate(map(len, words), initial=0),
            cat_threshold=[word for each in words for word in each],
        )


def _lightgbm_features(
    header: lightgbm.Fields, trees: Sequence[_LightGbmTree], notes: str, categories: list[list[Any]]
) -> list[FeatureBins]:
    """`categories` has a list for each categorical column of pandas, but does not say which those were."""
    ranges = header["feature_infos"].split()
    edges, sets, are_zeros_missing = ([list[Any]() for _ in ranges] for _ in range(3))
    for tree in trees:
        for node, place in enumerate(tree.features.tolist()):
            if node in tree.sets:
                sets[place].append(tree.sets[node])
            else:
                edges[place].append(tree.edges[node])
                are_zeros_missing[place].append(tree.kinds[node] & lightgbm.MISSING == lightgbm.MISSING_IS_ZERO)
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]$", notes, re.MULTILINE)
    seen = {place: list(map(int, text.split(":"))) for place, text in enumerate(ranges) if text[0] not in "[n"}
    categorical = sorted({*seen, *map(int, declared[1].split(",") if declared else ())})
    named = dict(zip(categorical, categories, strict=False))
    has_strays = any(max(seen.get(place, [-1])) >= len(each) for place, each in named.items())
    if categories and (len(categories) != len(categorical) or has_strays):
        raise _refusal(
            "its categorical features are not just its unordered categories of pandas, and it does not say which",
            "train it with all of them in that type, or with none",
        )
    features = []
    for place in range(len(ranges)):
        if (edges[place] and (place in categorical or sets[place])) or len(set(are_zeros_missing[place])) > 1:
            raise _refusal(f"its trees read feature {place} in different ways")
        if place in named:
            features.append(_of_categories(named[place]))
        elif place in categorical or sets[place]:
            # LightGBM sends all other numbers the way of missing ones.
            features.append(replace(_numbered(sets[place]), other=0))
        else:
            features.append(_numeric(np.array(edges[place], np.float64), any(are_zeros_missing[place])))
    return features


def _of_xgboost(booster: Any, names: Sequence[str] | None, is_wrapped: bool) -> Trained:
    """After early stopping a wrapper predicts with the best round, and a booster with all."""
    document = json.loads(booster.save_raw("json"))
    if document["learner"]["gradient_booster"]["name"] == "gblinear":
        raise _refusal("it is linear")
    encodings = trees_of(document["learner"]).get("cats", {}).get("enc", [])
    best = int(booster.attr("best_iteration")) if is_wrapped and booster.attr("best_iteration") else None
    if best is not None:
        document = json.loads(booster[: best + 1].save_raw("json"))
    learner = document["learner"]
    if is_wrapped and learner["objective"]["name"] == "multi:softmax":
        # The booster gives classes, and the wrapper makes chances of its margins.
        learner["objective"]["name"] = "multi:softprob"
    model, count = trees_of(learner), int(learner["learner_model_param"]["num_feature"])
    features = _xgboost_features(model["trees"], learner["feature_types"] or ["q"] * count, encodings)
    bins = _named(learner["feature_names"] or [f"f{place}" for place in range(count)], names, features)
    for tree in model["trees"]:
        sets, cuts = sets_of(tree), tree["split_conditions"]
        for node, place in splits_of(tree):
            if node in sets:
                sets[node] = _positions(features[place], sets[node]).tolist()
            else:
                # A value goes left if it is below the threshold, as float32.
                cut = np.float32(cuts[node])
                cuts[node] = float(np.searchsorted(features[place].points, cut) + (cut > -np.inf))
        tree["categories"] = [position for members in sets.values() for position in members]
    model["cats"] = {"enc": [], "feature_segments": [], "sorted_idx": []}
    learner["attributes"], learner["feature_names"] = {}, list(trainer_names(bins, "xgboost").values())
    learner["feature_types"] = ["c" if feature.nominal else "q" for feature in features]
    return Trained("xgboost", bins, json.dumps(document, ensure_ascii=False, separators=(",", ":")), best)


def _xgboost_features(trees: Sequence[Any], types: Sequence[str], encodings: Sequence[Any]) -> list[FeatureBins]:
    edges, sets = ([list[Any]() for _ in types] for _ in range(2))
    for tree in trees:
        own = sets_of(tree)
        for node, place in splits_of(tree):
            (sets if node in own else edges)[place].append(own.get(node, tree["split_conditions"][node]))
    features = []
    for place, type in enumerate(types):
        if type != "c" and not sets[place]:
            features.append(_numeric(np.array(edges[place], np.float32)))
        elif edges[place]:
            raise _refusal(f"its trees read feature {place} in different ways")
        else:
            categories = _xgboost_categories(encodings[place]) if encodings else []
            features.append(_of_categories(categories) if categories else _numbered(sets[place]))
    return features


def _xgboost_categories(encoding: dict[str, Any]) -> list[Any]:
    if "offsets" not in encoding:
        return list(encoding["values"])
    content = bytes(byte % 256 for byte in encoding.get("utf8_bytes", encoding.get("values", ())))
    if not content.isascii():
        # It measures a frame's categories in characters, and reads them in bytes.
        raise _refusal("XGBoost has not kept its categories whole, some of which are not ASCII")
    return [content[start:stop].decode() for start, stop in pairwise(encoding["offsets"])]
