"""Check XGBoost's parameters, and read from them what kind of task a training is."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

from coltile.errors import ArgumentError
from coltile.interop.xgboost.matrix import RELEASE, max_bin, xgb
from coltile.training.inputs import Inputs
from coltile.training.parameters import FeatureOptions, Reserved, checked, only_for, refuse_unknown
from coltile.training.task import REFITS, SOFTMAX, Objective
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
_MAIN_NAMES = {
    "learning_rate": "eta",
    "min_split_loss": "gamma",
    "random_state": "seed",
    "reg_alpha": "alpha",
    "reg_lambda": "lambda",
}
_QUANTILES = ("reg:absoluteerror", "reg:quantileerror")
_LEVELS = {"reg:quantileerror": "quantile_alpha", "reg:expectileerror": "expectile_alpha"}
_ROW_MEANS = (
    "aft-nloglik error expectile gamma-deviance gamma-nloglik interval-regression-accuracy logloss mae mape merror "
    "mlogloss mphe poisson-nloglik quantile rmse rmsle tweedie-nloglik"
)
_QUERY_MEANS = "map ndcg pre"


def checked_params(params: Mapping[str, Any], bins: Bins) -> dict[str, Any]:
    """The parameters to train with."""
    params = checked(params, _reserved(bins), _MAIN_NAMES) | {"tree_method": "hist", "max_bin": max_bin(bins)}
    if str(params.get("validate_parameters")).lower() not in ("false", "0"):
        refuse_unknown(params, _known_names(), "parameter of XGBoost", _reserved(bins))
    features = FeatureOptions(bins, "xgboost")
    if (option := "monotone_constraints") in params:
        params[option] = features.monotone(option, params[option], objective_of(params))
    if (option := "interaction_constraints") in params:
        sets = features.sets(option, params[option])
        params[option] = json.dumps(sets) if sets else ""
    if drops_trees(params) and RELEASE < (3, 3):
        # Later releases need no other booster for it.
        params["booster"] = "dart"
    return params


def refuse_idle(params: Mapping[str, Any], options: Mapping[str, Any], inputs: Inputs) -> None:
    """Refuse parameters that XGBoost would take, and that would do nothing. `options` are those of its `train`."""
    objective, is_custom = objective_of(params), options.get("obj") is not None
    used = {*metrics_of(params), "obj" if is_custom else objective.name}
    is_binary = not used.isdisjoint(["binary:logistic", "binary:logitraw"])
    has_classes = inputs.classes is not None or len(inputs.labels) > 1
    weighing = "it is for binary:logistic on two classes, so choose that or name a column as weight"
    rankers = "rank:ndcg rank:map rank:pairwise"
    rules = [
        Reserved("scale_pos_weight", weighing, (1,), unless=is_binary and has_classes),
        Reserved("base_score", "the offset takes its place, so add it to that", unless=not inputs.offsets),
        Reserved(
            "sampling_method", "it needs a subsample below 1", ("uniform",), float(params.get("subsample", 1)) < 1
        ),
        Reserved(
            "skip_drop sample_type normalize_type",
            "it needs a rate_drop",
            (0, "uniform", "tree"),
            drops_trees(params),
        ),
        only_for("num_class", "multi:softprob multi:softmax obj", used, 0, 1),
        only_for("huber_slope", "reg:pseudohubererror mphe", used, 1),
        only_for("quantile_alpha", "reg:quantileerror quantile", used),
        only_for("expectile_alpha", "reg:expectileerror expectile", used),
        only_for("tweedie_variance_power", "reg:tweedie", used, 1.5),
        only_for("aft_loss_distribution aft_loss_distribution_scale", "survival:aft", used, "normal", 1),
        only_for("ndcg_exp_gain", "rank:ndcg ndcg", used, True),
        only_for(" ".join(name for name in _known_names() if name.startswith("lambdarank_")), rankers, used, False),
    ]
    checked(params, rules)
    if inputs.group is not None and inputs.weight is not None and objective.kind != "ranking" and not is_custom:
        raise ArgumentError(
            "with a group, XGBoost weighs queries, which only a ranker can: leave group or weight out"
        )


def check_metrics(params: Mapping[str, Any]) -> None:
    """For a training that has evaluation sets."""
    default = [] if _is_on(params, "disable_default_eval_metric") else ["logloss"]
    of_chances = [metric for metric in metrics_of(params) or default if metric in ("logloss", "error")]
    if of_chances and params.get("objective") == "binary:logitraw":
        raise ArgumentError(
            f"XGBoost's {of_chances[0]} would take the margins of binary:logitraw for chances: "
            "train with binary:logistic and predict with margin=True, or choose eval_metric='auc'"
        )


def drops_trees(params: Mapping[str, Any]) -> bool:
    return float(params.get("rate_drop", 0)) > 0 or _is_on(params, "one_drop")


def _is_on(params: Mapping[str, Any], name: str) -> bool:
    return str(params.get(name)).lower() in ("true", "1")


def metrics_of(params: Mapping[str, Any]) -> list[str]:
    """The names of those that are asked for, without their cut-offs."""
    given = params.get("eval_metric", ())
    return [str(name).partition("@")[0].rstrip("-") for name in ([given] if isinstance(given, str) else given)]


def needs_whole_evals(params: Mapping[str, Any], options: Mapping[str, Any], inputs: Inputs) -> bool:
    """Whether a metric, such as AUC, is no mean that the workers can put together from their shares."""
    means = _ROW_MEANS.split() + ([] if inputs.group is None else _QUERY_MEANS.split())
    return options.get("custom_metric") is not None or not set(metrics_of(params)) <= set(means)


def hindrance(params: Mapping[str, Any], inputs: Inputs) -> str | None:
    """What needs all rows in one process: quantiles, the rows at risk, a ranking of all, or a sum of weights."""
    if inputs.group is not None and inputs.weight is not None:
        return "the weights of queries"
    if _is_on(params, "lambdarank_unbiased"):
        return "lambdarank_unbiased"
    used = [objective_of(params).name, *metrics_of(params)]
    return next((name for name in used if name in (*_QUANTILES, "survival:cox", "cox-nloglik", "ams")), None)


@cache
def _known_names() -> frozenset[str]:
    """XGBoost lists its parameters nowhere but in a booster's configuration."""
    boosters = (xgb.Booster({"booster": "dart", "num_feature": 1, **objective}) for objective in _OBJECTIVES)
    # Later releases warn of these boosters' parameters, which the user has not passed.
    with xgb.config_context(verbosity=0):
        listed = [name for booster in boosters for name in re.findall(r'"(\w+)":"', booster.save_config())]
    return frozenset([*listed, *_UNLISTED, *_IDLE, "expectile_alpha"])


def objective_of(params: Mapping[str, Any]) -> Objective:
    name, count = str(params.get("objective", "reg:squarederror")), int(params.get("num_class", 0)) or None
    match name.partition(":")[0]:
        case "binary":
            return Objective(name, "binary", soft=True, hard=name == "binary:hinge")
        case "multi":
            return Objective(name, "multiclass", count, hard=name == "multi:softmax", breaks_constraints=SOFTMAX)
        case "rank":
            return Objective(name, "ranking")
    levels = params.get(_LEVELS.get(name, ""), 0)
    outputs = levels.count(",") + 1 if isinstance(levels, str) else np.size(levels)
    refits = REFITS if name in _QUANTILES and RELEASE < (3, 4) else ""
    bounds = name == "survival:aft"
    return Objective(
        name, "other", count or (outputs if outputs > 1 else None), bounds=bounds, breaks_constraints=refits
    )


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
        Reserved("refresh_leaf", histograms, (1,)),
        Reserved("missing", "only null and NaN are missing, so make such values null before fit_bins()", ("nan",)),
        Reserved("expectile_alpha", "it needs XGBoost 3.3 or later", unless=RELEASE >= (3, 3)),
        Reserved("booster", "a linear model needs raw values", ("gbtree", "dart")),
        Reserved("n_estimators", "XGBoost would ignore it, so pass the argument num_boost_round"),
        Reserved("num_boost_round early_stopping_rounds", "XGBoost takes it as an argument, not in params"),
    ]
