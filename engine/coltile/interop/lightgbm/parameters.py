"""Check LightGBM's parameters, and read from them what kind of task a training is."""

import ctypes
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from coltile.errors import ArgumentError
from coltile.interop.lightgbm.container import LIBRARY, dataset_params
from coltile.training.inputs import Inputs
from coltile.training.parameters import FeatureOptions, Reserved, checked, only_for, refuse_unknown
from coltile.training.task import REFITS, SOFTMAX, Objective
from coltile.types.bins import Bins

RESERVED_ARGUMENTS = (
    Reserved("early_stopping_rounds categorical_feature", "LightGBM takes it in params"),
    Reserved("valid_sets valid_names", "pass evals=[(ds, name)]"),
)
_IDLE = ("importance_type", "silent")
"""LightGBM's scikit-learn classes and older releases have these, and leaving them unused changes no model."""
_FOR_EACH_FEATURE = {"feature_contri": 1.0, "cegb_penalty_feature_lazy": 0.0, "cegb_penalty_feature_coupled": 0.0}
_ALIASES = {
    "regression": "regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse",
    "regression_l1": "l1 mean_absolute_error mae",
    "mape": "mean_absolute_percentage_error",
    "multiclass": "softmax",
    "multiclassova": "multiclass_ova ova ovr",
    "cross_entropy": "xentropy",
    "cross_entropy_lambda": "xentlambda",
    "rank_xendcg": "xendcg xe_ndcg xe_ndcg_mart xendcg_mart",
}
_OBJECTIVES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}
_QUANTILES = ("regression_l1", "quantile", "mape")
_OF_OTHER_WORK = (
    "config task data valid input_model output_model snapshot_freq save_binary header refit_decay_rate "
    "start_iteration_predict num_iteration_predict predict_raw_score predict_leaf_index predict_contrib "
    "pred_early_stop lambdarank_position_bias_regularization linear_lambda"
)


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


def checked_params(params: Mapping[str, Any], options: Mapping[str, Any], bins: Bins) -> dict[str, Any]:
    """The parameters to train with. `options` are the keyword arguments of `lightgbm.train`."""
    params = checked(params, _reserved(bins), _main_names())
    # LightGBM would prefer the parameter to the argument.
    checked({**params, "num_boost_round": options.get("num_boost_round")}, (), _main_names())
    refused = {name for rule in _reserved(bins) for name in rule.names.split()}
    usable = [alias for alias, name in _main_names().items() if name not in refused or alias in params]
    refuse_unknown(params, [*usable, *_IDLE], "parameter of LightGBM")
    # No rows are drawn to find bins, and LightGBM refuses a new seed for a constructed Dataset.
    params = {name: value for name, value in params.items() if name not in ("data_random_seed", "data_seed")}
    if "verbose" not in params:
        # The Dataset is built quietly, and LightGBM keeps the last level that it was given.
        params.setdefault("verbosity", 1)
    features = FeatureOptions(bins, "lightgbm")
    for option, value in params.items():
        name = _main_names().get(option)
        if isinstance(value, list | tuple) and not value:
            continue
        if name == "monotone_constraints":
            params[option] = features.monotone(option, value, objective_of(params))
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


def refuse_idle(params: Mapping[str, Any], inputs: Inputs) -> None:
    """Refuse parameters that LightGBM would take, and that would do nothing."""
    metrics = setting(params, "metric", ())
    used = {objective_of(params).name, boosting_of(params), str(setting(params, "data_sample_strategy")).lower()}
    used |= {str(name).strip().lower() for name in (metrics.split(",") if isinstance(metrics, str) else metrics)}
    objective, bags = [objective_of(params).name], int(setting(params, "bagging_freq", 0)) > 0
    fractions = "pos_bagging_fraction neg_bagging_fraction"
    rules = [
        only_for("scale_pos_weight", "binary multiclassova", objective, 1),
        only_for("is_unbalance", "binary multiclassova", objective, False),
        only_for(fractions, "binary", objective, 1),
        Reserved(
            f"bagging_fraction {fractions}", "no rows are drawn without bagging_freq, so set that to 1", (1,), bags
        ),
        Reserved(
            "bagging_by_query", "it needs a group and bagging_freq", (False,), bags and inputs.group is not None
        ),
        only_for("drop_rate max_drop skip_drop xgboost_dart_mode uniform_drop", "dart", used, False),
        only_for("top_rate other_rate", "goss", used),
        only_for("alpha", "huber quantile", used, 0.9),
        only_for("fair_c", "fair", used, 1),
        only_for("poisson_max_delta_step", "poisson", objective, 0.7),
        only_for("tweedie_variance_power", "tweedie", used, 1.5),
        only_for("sigmoid", "binary multiclassova lambdarank", objective, 1),
        only_for("reg_sqrt", "regression regression_l1 fair quantile mape", objective, False),
        only_for("lambdarank_truncation_level lambdarank_norm", "lambdarank", objective),
        only_for("label_gain", "lambdarank rank_xendcg ndcg", used),
        Reserved(
            "num_grad_quant_bins quant_train_renew_leaf stochastic_rounding",
            "it needs use_quantized_grad",
            (False,),
            unless=is_on(params, "use_quantized_grad", False),
        ),
    ]
    checked(params, rules, _main_names())


def objective_of(params: Mapping[str, Any]) -> Objective:
    given, count = setting(params, "objective", "regression"), int(setting(params, "num_class", 0))
    if not isinstance(given, str):
        name = f"{getattr(given, '__name__', type(given).__name__)}()"
    else:
        name = _OBJECTIVES.get(given.lower(), given.lower())
    if name == "binary":
        return Objective(name, "binary")
    if name in ("lambdarank", "rank_xendcg"):
        return Objective(name, "ranking")
    if count > 1 or name in ("multiclass", "multiclassova"):
        return Objective(name, "multiclass", count or None, breaks_constraints=SOFTMAX * (name == "multiclass"))
    return Objective(name, breaks_constraints=REFITS * (name in _QUANTILES))


def header_of(params: Mapping[str, Any]) -> str:
    """The objective and its link, as a model's text has them."""
    if (name := objective_of(params).name).endswith("()") or name in ("custom", "none", "null", "na"):
        return "custom"
    steepness = f" sigmoid:{setting(params, 'sigmoid', 1)}" if name in ("binary", "multiclassova") else ""
    return name + steepness + (" sqrt" if is_on(params, "reg_sqrt", False) else "")


def boosting_of(params: Mapping[str, Any]) -> str:
    return str(setting(params, "boosting", "gbdt")).lower().replace("random_forest", "rf")


def hindrance(params: Mapping[str, Any]) -> str | None:
    """What LightGBM works out from each worker's own rows, or does without, when there are several."""
    if (objective := objective_of(params).name) in _QUANTILES:
        return f"the quantiles of objective={objective!r}"
    if (boosting := boosting_of(params)) in ("dart", "rf"):
        return f"the starting score of boosting={boosting!r}"
    if setting(params, "monotone_constraints_method", "basic") != "basic":
        return "monotone_constraints_method"
    return "cegb_penalty_feature_lazy" if setting(params, "cegb_penalty_feature_lazy") else None


def on_workers(params: Mapping[str, Any]) -> bool:
    """Whether the parameters ask for a training in which each process has some of the rows."""
    return str(setting(params, "tree_learner")).lower().removesuffix("_parallel") in ("data", "voting")


def _reserved(bins: Bins) -> list[Reserved]:
    ours, fitted = dataset_params(bins), "the bins are those of fit_bins(), so choose them there"
    dense, columns = (
        "each feature is handed over as a dense column",
        "name columns as features, label, weight and group",
    )
    workers = 'to train on the workers of a Client, pass tree_learner="data"'
    return [
        Reserved("max_bin", fitted, (ours["max_bin"],)),
        Reserved("bin_construct_sample_cnt", fitted, (ours["bin_construct_sample_cnt"],)),
        Reserved("min_data_in_bin", fitted, (1,)),
        Reserved("use_missing", fitted, (True,)),
        Reserved("zero_as_missing feature_pre_filter", fitted, (False,)),
        Reserved("max_bin_by_feature forcedbins_filename categorical_feature", fitted),
        Reserved("enable_bundle is_enable_sparse", dense, (False,)),
        Reserved("linear_tree", "linear leaves need raw values", (False,)),
        Reserved("forcedsplits_filename", "its thresholds would be taken for codes"),
        Reserved("label_column weight_column group_column ignore_column", columns),
        Reserved("num_machines", workers, (1,)),
        Reserved("machines machine_list_filename", workers),
        Reserved(_OF_OTHER_WORK, "LightGBM does not read it in such a training, so leave it out", (False, "train")),
    ]
