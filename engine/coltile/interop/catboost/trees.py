"""Save and load CatBoost's JSON model, and rewrite it from codes to raw units."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from coltile.interop.catboost.container import cb, every_label, temporary_file
from coltile.interop.training.names import not_on_codes
from coltile.interop.training.thresholds import blurs_an_edge, rounded_edges, warn_inexact, warn_of_merged_labels
from coltile.types.bins import Bins, FeatureBins

_LOWEST = np.finfo(np.float32).min
LEAST_VALUE = float(np.nextafter(_LOWEST, np.float32(0)))
"""The raw model takes anything lower for missing, since no border lies below -inf."""


def booster_of(text: str) -> Any:
    with temporary_file() as path:
        path.write_text(text, "utf-8")
        return cb.CatBoost().load_model(str(path), "json")


def text_of(booster: Any, bins: Bins) -> str:
    with temporary_file() as path:
        booster.save_model(str(path), "json", pool=every_label(bins))
        return _compact(json.loads(path.read_text("utf-8")))


def _compact(document: Any) -> str:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def check_splits_on_codes(booster: Any, bins: Bins) -> None:
    """Refuse a model that cannot have come from a Pool of these bins."""
    borders, categorical = booster.get_borders(), booster.get_cat_feature_indices()
    for place, (name, feature) in enumerate(bins.items()):
        if feature.categorical != (place in categorical):
            raise not_on_codes(f"only one of the two has {name!r} as categorical")
        if any(border % 1 != 0.5 or not 0 < border < feature.num_codes - 1 for border in borders.get(place, ())):
            raise not_on_codes(f"a border of {name!r} does not lie between two codes")


def warn_where_inexact(bins: Bins) -> None:
    warn_of_merged_labels(bins)
    warn_inexact(
        [name for name, feature in bins.items() if blurs_an_edge(feature, np.float32)],
        "CatBoost cannot tell two bins apart, since it reads values as float32",
    )
    warn_inexact(
        [name for name, feature in bins.items() if feature.zero_as_missing and not feature.categorical],
        "zero is missing, which CatBoost's trees cannot say: give the booster zeros as NaN",
    )


def raw_json(text: str, bins: Bins) -> str:
    """The model that gives on raw values what `text` gives on codes."""
    tables = [_raw_borders(feature) for feature in bins.values() if not feature.categorical]

    def rewrite(record: dict[str, Any]) -> dict[str, Any]:
        if "float_feature_index" in record:
            # A split of a tree, or one that a counter combines with categories.
            record["border"] = tables[record["float_feature_index"]][int(record["border"])]
        elif "nan_value_treatment" in record:
            borders = [tables[record["feature_index"]][int(border)] for border in record["borders"]]
            record |= {"borders": borders, "has_nans": True, "nan_value_treatment": "AsFalse"}
        return record

    document = json.loads(text, object_hook=rewrite)
    _rewrite_counters(document, lambda key: _compact(json.loads(key, object_hook=rewrite)))
    return _compact(document)


def _rewrite_counters(document: dict[str, Any], rewrite: Callable[[str], str]) -> None:
    """A counter finds its table by a key that is JSON itself, and has borders in it."""
    for counter in document["features_info"].get("ctrs", ()):
        counter["identifier"] = rewrite(counter["identifier"])
    if "ctr_data" in document:
        document["ctr_data"] = {rewrite(key): table for key, table in document["ctr_data"].items()}


def _raw_borders(feature: FeatureBins) -> list[float]:
    """For each code but the last, the greatest float32 that has at most that code."""
    with np.errstate(over="ignore"):
        below = np.nextafter(rounded_edges(feature, np.float32), np.float32(-np.inf))
    borders: list[float] = np.append(_LOWEST, np.maximum(below, LEAST_VALUE)).tolist()
    return borders
