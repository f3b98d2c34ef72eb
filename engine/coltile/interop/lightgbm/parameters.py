"""Check LightGBM's parameters, and read from them what kind of task a training is."""

import ctypes
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from coltile.errors import ArgumentError
from coltile.interop.lightgbm.container import LIBRARY, REJECTED, dataset_params
from coltile.interop.training.classes import Objective
from coltile.interop.training.parameters import FeatureOptions, Reserved, checked, refuse_unknown
from coltile.types.bins import Bins

RESERVED_ARGUMENTS = (
    Reserved("early_stopping_rounds", "LightGBM takes it in params"),
    Reserved("valid_sets valid_names", "pass evals=[(ds, name)]"),
)
_IDLE = ("importance_type", "silent")
"""LightGBM's scikit-learn classes and older releases have these, and leaving them unused changes no model."""
_FOR_EACH_FEATURE = {"feature_contri": 1.0, "cegb_penalty_feature_lazy": 0.0, "cegb_penalty_feature_coupled": 0.0}
_MULTICLASS = ("multiclass", "softmax", "multiclassova", "multiclass_ova", "ova", "ovr")
_RANKING = ("lambdarank", "rank_xendcg", "xendcg", "xe_ndcg", "xe_ndcg_mart", "xendcg_mart")


@cache
def _main_names() -> dict[str, str]:
    """For each of LightGBM's parameters and of their aliases, the parameter."""
    text, size = ctypes.create_string_buffer(1 << 20), ctypes.c_int64()
    LIBRARY.LGBM_DumpParamAliases(ctypes.c_int64(len(text)), ctypes.byref(size), text)
    return {alias: name for name, aliases in json.loads(text.value).items() for alias in (name, *aliases)}


def setting(params: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """A parameter's value under any of its names."""
    return params.get(name, next((v for k, v in params.items() if _main_names().get(k) == name), default))


def is_on(params: Mapping[str, Any], name: str, default: bool) -> bool:
    return str(setting(params, name, default)).lower() in ("true", "+")


def checked_params(params: Mapping[str, Any], bins: Bins) -> dict[str, Any]:
    """The parameters to train with."""
    params = checked(params, _reserved(bins))
    refuse_unknown(params, [*_main_names(), *_IDLE], "parameter of LightGBM", _reserved(bins))
    # No rows are drawn to find bins, and LightGBM refuses a new seed for a constructed Dataset.
    params = {name: value for name, value in params.items() if name not in ("data_random_seed", "data_seed")}
    if "verbose" not in params:
        # The Dataset is built quietly, and LightGBM keeps the last level that it was given.
        params.setdefault("verbosity", 1)
    features = FeatureOptions(bins, REJECTED)
    for option, value in params.items():
        name = _main_names().get(option)
        if isinstance(value, list | tuple) and not value:
            continue
        if name == "monotone_constraints":
            params[option] = features.monotone(option, value)
        elif name == "interaction_constraints":
            params[option] = features.sets(option, value)
        elif name in _FOR_EACH_FEATURE:
            params[option] = features.for_each(option, value, _FOR_EACH_FEATURE[name])
        if name == "monotone_constraints" or name in _FOR_EACH_FEATURE:
            _check_length(option, value, len(bins))
    return params


def _check_length(option: str, value: Any, features: int) -> None:
    if not isinstance(value, str | Mapping) and len(value) != features:
        raise ArgumentError(f"{option} has {len(value)} values for {features} features: pass a dict by name")


def objective_of(params: Mapping[str, Any]) -> Objective:
    given, count = setting(params, "objective", "regression"), int(setting(params, "num_class", 0))
    name = given.lower() if isinstance(given, str) else getattr(given, "__name__", repr(given))
    if isinstance(given, str) and name == "binary":
        return Objective(name, "binary")
    if isinstance(given, str) and name in _RANKING:
        return Objective(name, "ranking")
    if count > 1 or (isinstance(given, str) and name in _MULTICLASS):
        return Objective(name, "multiclass", count or None)
    return Objective(name)


def averages(params: Mapping[str, Any]) -> bool:
    """Whether the model is a random forest."""
    return str(setting(params, "boosting")).lower() in ("rf", "random_forest")


def on_workers(params: Mapping[str, Any]) -> bool:
    """Whether the parameters ask for a training in which each process has some of the rows."""
    return str(setting(params, "tree_learner")).lower().removesuffix("_parallel") in ("data", "voting")


def _reserved(bins: Bins) -> list[Reserved]:
    ours, fitted = dataset_params(bins), "the bins are those of fit_bins(), so choose them there"
    dense, columns = "each feature is handed over as a dense column", "name columns as features, label and weight"
    workers = 'to train on the workers of a Client, pass tree_learner="data"'
    return [
        Reserved("max_bin max_bins", fitted, (ours["max_bin"],)),
        Reserved("bin_construct_sample_cnt subsample_for_bin", fitted, (ours["bin_construct_sample_cnt"],)),
        Reserved("min_data_in_bin", fitted, (1,)),
        Reserved("use_missing", fitted, (True,)),
        Reserved("zero_as_missing feature_pre_filter", fitted, (False,)),
        Reserved("max_bin_by_feature forcedbins_filename", fitted),
        Reserved("categorical_feature categorical_features cat_feature categorical_column cat_column", fitted),
        Reserved("enable_bundle is_enable_bundle bundle", dense, (False,)),
        Reserved("is_enable_sparse is_sparse enable_sparse sparse", dense, (False,)),
        Reserved("linear_tree linear_trees", "linear leaves need raw values", (False,)),
        Reserved(
            "forcedsplits_filename forced_splits_filename forced_splits_file forced_splits fs",
            "its thresholds would be taken for codes",
        ),
        Reserved("label_column label weight_column weight ignore_column ignore_feature blacklist", columns),
        Reserved("num_machines num_machine", workers, (1,)),
        Reserved("machines workers nodes", workers),
    ]
