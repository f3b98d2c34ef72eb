"""Check XGBoost's parameters, and read from them what kind of task a training is."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

from coltile.errors import ArgumentError
from coltile.interop.training.classes import Objective
from coltile.interop.training.parameters import FeatureOptions, Reserved, checked, refuse_unknown
from coltile.interop.xgboost.matrix import REJECTED, max_bin, xgb
from coltile.types.bins import Bins

_OBJECTIVES: tuple[dict[str, Any], ...] = (
    *({"objective": name} for name in ("binary:logistic", "count:poisson", "rank:ndcg", "survival:aft")),
    *({"objective": name} for name in ("reg:pseudohubererror", "reg:tweedie")),
    {"objective": "reg:quantileerror", "quantile_alpha": 0.5},
)
"""Between them, these have the parameters of all."""
_UNLISTED = ("eval_metric", "verbosity", "use_rmm", "use_cuda_async_pool", "objective", "booster", "updater")
_IDLE = ("enable_categorical", "importance_type", "missing", "silent", "use_label_encoder", "verbose")
"""XGBoost's scikit-learn classes and older releases have these, and leaving them unused changes no model."""


def checked_params(params: Mapping[str, Any], bins: Bins) -> dict[str, Any]:
    """The parameters to train with."""
    params = checked(params, _reserved(bins)) | {"tree_method": "hist", "max_bin": max_bin(bins)}
    if str(params.get("validate_parameters")).lower() not in ("false", "0"):
        refuse_unknown(params, _known_names(), "parameter of XGBoost", _reserved(bins))
    features = FeatureOptions(bins, REJECTED)
    if (option := "monotone_constraints") in params:
        params[option] = features.monotone(option, params[option])
    if (option := "interaction_constraints") in params and not isinstance(params[option], str):
        params[option] = json.dumps(features.sets(option, params[option]))
    return params


@cache
def _known_names() -> frozenset[str]:
    """XGBoost lists its parameters nowhere but in a booster's configuration."""
    boosters = (xgb.Booster({"booster": "dart", "num_feature": 1, **objective}) for objective in _OBJECTIVES)
    # Later releases warn of these boosters' parameters, which the user has not passed.
    with xgb.config_context(verbosity=0):
        listed = [name for booster in boosters for name in re.findall(r'"(\w+)":"', booster.save_config())]
    return frozenset([*listed, *_UNLISTED, *_IDLE])


def objective_of(params: Mapping[str, Any]) -> Objective:
    name, count = str(params.get("objective", "reg:squarederror")), int(params.get("num_class", 0)) or None
    match name.partition(":")[0]:
        case "binary":
            return Objective(name, "binary", soft=True, hard=name == "binary:hinge")
        case "multi":
            return Objective(name, "multiclass", count, hard=name == "multi:softmax")
        case "rank":
            return Objective(name, "ranking")
    quantiles = np.size(params.get("quantile_alpha", 0))
    return Objective(name, "other", count or (quantiles if quantiles > 1 else None))


def check_eval_names(names: Iterable[str]) -> None:
    for name in names:
        # XGBoost prints its scores as "name-metric:value" and parses that text.
        if not re.fullmatch(r"[^\s:-]+", name):
            raise ArgumentError(f"XGBoost cannot call an evaluation set {name!r}: use no space, colon or hyphen")


def _reserved(bins: Bins) -> list[Reserved]:
    histograms = "only XGBoost's hist method trains on given bins"
    return [
        Reserved("max_bin", "the bins are those of fit_bins(), so choose them there", (max_bin(bins),)),
        Reserved("tree_method", histograms, ("hist", "auto")),
        Reserved("updater", histograms),
        Reserved("process_type", histograms, ("default",)),
        Reserved("booster", "a linear model needs raw values", ("gbtree", "dart")),
        Reserved("n_estimators", "XGBoost would ignore it, so pass the argument num_boost_round"),
        Reserved("num_boost_round early_stopping_rounds", "XGBoost takes it as an argument, not in params"),
    ]
