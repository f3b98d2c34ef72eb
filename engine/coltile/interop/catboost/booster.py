"""CatBoost behind a Model: scores and SHAP values on codes, and the booster in raw units."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.devices import backend_for
from coltile.interop.catboost.container import cb, every_category, pd, pool_of, temporary_file
from coltile.models.adapter import Adapter, Thresholds, blurred_edges, booster_frame, rounded_edges
from coltile.models.formats import not_on_codes
from coltile.models.formats.catboost import compact, link_of, spelled_categories, with_borders
from coltile.models.scorer import by_rows
from coltile.training.inputs import host_codes
from coltile.types.bins import Bins, FeatureBins

_LOWEST = np.finfo(np.float32).min
_LEAST_VALUE = float(np.nextafter(_LOWEST, np.float32(0)))
"""The raw model takes anything lower for missing, since no border lies below -inf."""


class Booster(Adapter):
    def in_raw_units(self) -> Any:
        return booster_of(_raw_json(self.trained.text, self.bins))

    def input_of(self, rows: Any, names: Mapping[str, str]) -> Any:
        frame = booster_frame(rows, self.bins, names, named=True)
        for name, feature in zip(frame.columns, self.bins.values(), strict=True):
            if feature.nominal:
                codes = frame[name].cat.codes.to_numpy(np.int32) + 1
                frame[name] = pd.Categorical.from_codes(codes, spelled_categories(feature))
            else:
                frame[name] = frame[name].clip(lower=_LEAST_VALUE)
        return frame

    @cached_property
    def _on_codes(self) -> Any:
        return booster_of(self.trained.text)

    def own_importances(self) -> Any:
        return self._on_codes.get_feature_importance(type="PredictionValuesChange")

    def _scores(self, batch: Batch, margin: bool) -> Any:
        margins = self._on_codes.predict(self._pool(batch), thread_count=1) + self._host_offsets(batch)
        if margin:
            return margins
        link = link_of(self._on_codes.get_all_params().get("loss_function", ""))
        return by_rows(link(backend_for("cpu"), np.ascontiguousarray(margins.reshape(batch.rows, -1).T)))

    def _contributions(self, batch: Batch, threads: int) -> Any:
        parts = self._on_codes.get_feature_importance(self._pool(batch), "ShapValues", thread_count=threads or -1)
        parts[..., -1] += self._host_offsets(batch)
        return parts

    def _pool(self, batch: Batch) -> Any:
        return pool_of(host_codes(batch, self.bins), self.bins)


def booster_of(text: str) -> Any:
    with temporary_file() as path:
        path.write_text(text, "utf-8")
        return cb.CatBoost().load_model(str(path), "json")


def text_of(booster: Any, bins: Bins) -> str:
    with temporary_file() as path:
        categories = every_category(bins)
        categories.set_feature_names(booster.feature_names_)
        booster.save_model(str(path), "json", pool=categories)
        return compact(json.loads(path.read_text("utf-8")))


def check_splits_on_codes(booster: Any, bins: Bins) -> None:
    """Refuse a model that cannot have come from a Pool of these bins."""
    borders, categorical = booster.get_borders(), booster.get_cat_feature_indices()
    for place, (name, feature) in enumerate(bins.items()):
        if feature.nominal != (place in categorical):
            raise not_on_codes(f"only one of the two has {name!r} as categorical")
        if any(border % 1 != 0.5 or not 0 < border < feature.num_codes - 1 for border in borders.get(place, ())):
            raise not_on_codes(f"a border of {name!r} does not lie between two codes")


def _raw_json(text: str, bins: Bins) -> str:
    """The model that gives on raw values what `text` gives on codes."""
    numeric = Bins({name: feature for name, feature in bins.items() if not feature.nominal})
    thresholds = Thresholds(numeric, _raw_borders, blurred_edges, "CatBoost reads values as float32")

    def raw(place: int, border: float) -> float:
        return thresholds.at(place, int(border), float(_LOWEST), -float(_LOWEST))

    return with_borders(text, raw, has_nans=True, nan_value_treatment="AsFalse")


def _raw_borders(feature: FeatureBins) -> NDArray[np.float32]:
    """For each edge, the greatest float32 below it."""
    with np.errstate(over="ignore"):
        below = np.nextafter(rounded_edges(feature, np.float32), np.float32(-np.inf))
    return np.asarray(np.maximum(below, _LEAST_VALUE))
