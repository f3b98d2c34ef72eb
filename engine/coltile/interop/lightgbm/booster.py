"""LightGBM behind a Model: scores and SHAP values on codes, and the booster in raw units."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.errors import ArgumentError, warn
from coltile.interop.lightgbm.container import lgb, pandas_categories
from coltile.models.adapter import Adapter, Thresholds, blurred_edges, booster_frame, rounded_edges
from coltile.models.formats import not_on_codes
from coltile.models.formats.lightgbm import (
    MISSING,
    MISSING_IS_ZERO,
    ZERO,
    Text,
    feature_info,
    fields_of,
    with_fields,
)
from coltile.training.inputs import bin_count, float_positions
from coltile.types.bins import Bins, FeatureBins


class Booster(Adapter):
    def in_raw_units(self) -> Any:
        booster = lgb.Booster(model_str=_raw_text(self.trained.text, self.bins))
        if self.trained.best_iteration is not None:
            booster.best_iteration = self.trained.best_iteration
        _warn_of_float32_exports(self.bins)
        return booster

    def input_of(self, rows: Any, names: Mapping[str, str]) -> Any:
        frame = booster_frame(rows, self.bins, names, named=True)
        for name, feature in zip(frame.columns, self.bins.values(), strict=True):
            if not feature.nominal:
                frame[name] = _clear_of_zero(frame[name].to_numpy(), feature)
        return frame

    @cached_property
    def _on_codes(self) -> Any:
        return lgb.Booster(model_str=str(Text.of(self.trained.text)))

    def _scores(self, batch: Batch, margin: bool) -> Any:
        if self.trained.offsets and not margin:
            raise ArgumentError(
                "coltile does not know this objective, and LightGBM cannot score with an offset: pass margin=True"
            )
        scores = self._on_codes.predict(float_positions(batch, self.bins), raw_score=margin, num_threads=1)
        return scores + self._host_offsets(batch)

    def _contributions(self, batch: Batch, threads: int) -> Any:
        parts = self._on_codes.predict(float_positions(batch, self.bins), pred_contrib=True, num_threads=threads)
        if (outputs := self._on_codes.num_model_per_iteration()) > 1:
            parts = parts.reshape(batch.rows, outputs, len(self.bins) + 1)
        parts[..., -1] += self._host_offsets(batch)
        return parts


def check_splits_on_codes(text: str, bins: Bins) -> None:
    """Refuse a model that cannot have come from a Dataset of these bins."""
    model, features = Text.of(text), list(bins.items())
    trees = list(map(fields_of, model.trees))
    if any(tree["is_linear"] == "1" for tree in trees):
        raise not_on_codes("its leaves are linear")
    for (name, feature), found in zip(features, model.header["feature_infos"].split(), strict=True):
        count = bin_count(feature)
        if set(found.split(":")) != set(feature_info(count, feature.nominal).split(":")):
            raise not_on_codes(f"{name!r} had other values there than its {count:,} bins")
    for tree in trees:
        for place, cut in zip(tree["split_feature"].split(), map(float, tree["threshold"].split()), strict=True):
            name, feature = features[int(place)]
            if not (feature.nominal or cut == ZERO or cut >= 1e300 or abs(cut % 1 - 0.5) < 1e-6):
                raise not_on_codes(f"it splits {name!r} at {cut}")


def _blurred_edges(feature: FeatureBins) -> NDArray[np.bool_]:
    edges = rounded_edges(feature, np.float64)
    # The lower edge of the bin of 0 itself does no harm.
    beside_zero = (np.abs(edges) <= ZERO) & (edges != _edge_below_zero(feature))
    return np.asarray(blurred_edges(feature, np.float64) | beside_zero)


def _edge_below_zero(feature: FeatureBins) -> float:
    """The lower edge of the bin of 0."""
    edges = rounded_edges(feature, np.float64)
    return float(edges[edges <= 0].max(initial=-np.inf))


def _thresholds(feature: FeatureBins) -> NDArray[np.float64]:
    """For each edge, the greatest value that LightGBM is to count below it."""
    edges = rounded_edges(feature, np.float64)
    with np.errstate(over="ignore"):
        below = np.nextafter(edges, -np.inf)
    return np.where(np.abs(edges) <= ZERO, -ZERO, below)


def _clear_of_zero(values: NDArray[np.float64], feature: FeatureBins) -> NDArray[np.float64]:
    """With those that LightGBM would read as 0, and that do not have the code of 0, moved just out of its reach."""
    is_tiny = (np.abs(values) <= ZERO) & (values != 0)
    differs = feature.zero_as_missing | (values < _edge_below_zero(feature))
    return np.where(is_tiny & differs, np.copysign(np.nextafter(ZERO, 1), values), values)


def _warn_of_float32_exports(bins: Bins) -> None:
    if names := [
        name for name, feature in bins.items() if not feature.categorical and _rounds_past_an_edge(feature)
    ]:
        warn(
            f"in {', '.join(map(repr, names))}, an export that rounds thresholds to float32, as ONNX does, sends "
            "a value on an edge the wrong way: for that, cast the column to float32 before fit_bins(). "
            "The booster itself is exact"
        )


def _rounds_past_an_edge(feature: FeatureBins) -> bool:
    """Whether a threshold rounds up to an edge that is a short decimal, and so is likely to have rows on it."""
    edges, cuts = rounded_edges(feature, np.float64), _thresholds(feature)
    with np.errstate(over="ignore"):
        short = edges.astype(np.float32).astype(str).astype(np.float64) == edges
        return feature.points.dtype == np.float64 and bool((short & (cuts.astype(np.float32) > cuts)).any())


def _raw_text(text: str, bins: Bins) -> str:
    """The model that gives on raw values what `text` gives on codes less one."""
    features = list(bins.values())
    reads = "LightGBM reads values as float64, and those within 1e-35 of 0 as 0"
    thresholds = Thresholds(bins, _thresholds, _blurred_edges, reads)

    def rewrite(tree: str) -> str:
        fields = fields_of(tree)
        cuts, kinds = fields["threshold"].split(), [int(kind) for kind in fields["decision_type"].split()]
        for node, place in enumerate(map(int, fields["split_feature"].split())):
            if not features[place].nominal:
                cuts[node] = repr(thresholds.at(place, np.floor(float(cuts[node])) + 1, -math.inf, math.inf))
                if features[place].zero_as_missing:
                    # LightGBM then reads NaN as 0, so both take the missing side.
                    kinds[node] = kinds[node] & ~MISSING | MISSING_IS_ZERO
        return with_fields(tree, threshold=cuts, decision_type=kinds)

    model = Text.of(text)
    infos = zip(features, model.header["feature_infos"].split(), strict=True)
    ranges = [info if feature.nominal else _edge_range(feature) for feature, info in infos]
    notes = model.tail.rpartition("\npandas_categorical:")[0]
    tail = f"{notes}\npandas_categorical:{json.dumps(pandas_categories(bins))}\n"
    return str(Text(with_fields(model.head, feature_infos=ranges), list(map(rewrite, model.trees)), tail))


def _edge_range(feature: FeatureBins) -> str:
    """What the model shows as a feature's range. The bins know only their edges."""
    edges = np.clip(rounded_edges(feature, np.float64), -1e300, 1e300).tolist() or [0.0]
    return f"[{edges[0]!r}:{edges[-1]!r}]"
