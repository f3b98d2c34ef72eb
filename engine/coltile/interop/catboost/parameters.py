"""Check CatBoost's parameters and metrics, and read from them what kind of task a training is."""

import inspect
from collections.abc import Mapping
from typing import Any

from coltile.errors import ArgumentError
from coltile.interop.catboost.container import cb
from coltile.limits import check_limit
from coltile.models.file import Trained
from coltile.models.formats import objective_name
from coltile.models.formats.catboost import has_counters, link_of
from coltile.training.inputs import Inputs
from coltile.training.parameters import FeatureOptions, Reserved, checked, only_for, refuse_unknown
from coltile.training.task import SOFTMAX, Objective

_RANKINGS = (
    "GroupQuantile LambdaMart PairLogit PairLogitPairwise QueryCrossEntropy QueryRMSE QuerySoftMax "
    "StochasticFilter StochasticRank YetiRank YetiRankPairwise"
)
_OF_SEVERAL_LABELS = ("MultiCrossEntropy", "MultiLogloss", "MultiRMSE", "MultiRMSEWithMissingValues", "SurvivalAft")
_FOR_EACH_FEATURE = {
    "feature_weights": 1.0,
    "first_feature_use_penalties": 0.0,
    "per_object_feature_penalties": 0.0,
}

_FITTED = "the bins are those of fit_bins(), so choose them there"
_RESERVED = (
    Reserved("border_count max_bin feature_border_type per_float_feature_quantization input_borders", _FITTED),
    Reserved("cat_features text_features embedding_features", _FITTED),
    Reserved("nan_mode", "missing values have the lowest code", ("Min",)),
    Reserved("class_names classes_count target_border", "the classes are the label's values"),
    Reserved("ignored_features", "name the others as features="),
    Reserved("fixed_binary_splits", "its features would need a single border"),
)
_MAIN_NAMES = {"objective": "loss_function"} | dict.fromkeys(
    ("n_estimators", "num_boost_round", "num_trees"), "iterations"
)
RESERVED_ARGUMENTS = (Reserved("eval_set", "pass evals=[(ds, name)]"), Reserved("pool dtrain", "pass it as ds"))
_OF_LOGARITHMS = ("Poisson", "Tweedie", "LogLinQuantile")
_OF_LOG_ODDS = ("Logloss", "CrossEntropy", "BrierScore")
_OF_ORDER = (
    "AUC AverageGain DCG ERR MAP MRR NDCG NormalizedGini PairAccuracy PFound PRAUC PrecisionAt QueryAUC RecallAt"
)
_ONLY = {"MultiQuantile": "", "SurvivalAft": "", "RMSEWithUncertainty": "RMSE MAE MAPE R2"}
"""Losses whose other metrics, but for these, would read a part of the outputs or labels, or end the process."""
_MOST_ONE_HOT_CODES = 65_535
_CLASS_WEIGHTS = ("class_weights", "auto_class_weights", "scale_pos_weight")


def checked_params(params: Mapping[str, Any], options: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
    """The parameters to train with. CatBoost writes no logs into the current folder unless it is asked to."""
    params = checked(params, _RESERVED, _MAIN_NAMES)
    # CatBoost would prefer the argument to the parameter.
    for name in "iterations", "num_boost_round":
        checked({**params, name: options.get(name, params.get(name))}, (), _MAIN_NAMES)
    kinds = cb.CatBoostClassifier, cb.CatBoostRegressor, cb.CatBoostRanker
    known = {name for kind in kinds for name in inspect.signature(kind).parameters}
    refuse_unknown(params, known, "parameter of CatBoost", _RESERVED)
    checked(params, _idle(params))
    check_metrics(params)
    if len(inputs.labels) > 1 and (name := objective_of(params).name) not in _OF_SEVERAL_LABELS:
        raise ArgumentError(
            f"loss_function={name!r} takes one label: for several, choose MultiRMSE or MultiLogloss"
        )
    features = FeatureOptions(inputs.bins, "catboost")
    spelled = {
        option: features.for_each(option, params[option], default)
        for option, default in _FOR_EACH_FEATURE.items()
        if option in params
    }
    if (option := "monotone_constraints") in params:
        spelled[option] = features.monotone(option, params[option], objective_of(params))
        if any(spelled[option]) and any(feature.nominal for feature in inputs.bins.values()):
            unconstrained = "a counter that combines categories with a constrained feature is not monotone"
            params = {"max_ctr_complexity": 1} | checked(
                params, [Reserved("max_ctr_complexity", unconstrained, (1,))]
            )
    params |= {option: each if isinstance(each, str) else list(each) for option, each in spelled.items()}
    writes = "train_dir" in params or bool(params.get("save_snapshot"))
    return {"allow_writing_files": writes, **params}


def continuing(earlier: Trained, params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters under which further trees leave a model's own as they are."""
    own, loss = objective_name(earlier), loss_of(params)
    if own != "custom" and isinstance(loss, str) and link_of(own) != link_of(loss):
        raise ArgumentError(
            f"init_model has the loss {own!r}, whose margins {loss!r} would misread: pass that as loss_function"
        )
    if own == "RMSEWithUncertainty":
        raise ArgumentError(f"CatBoost would add the starting value of {own} a second time: train it anew")
    if not has_counters(earlier.text):
        return dict(params)
    reason = "CatBoost would average new counters with those of init_model, which changes its trees' scores"
    checked(params, [Reserved("one_hot_max_size", reason)])
    most_codes = max(feature.num_codes for feature in earlier.bins.values() if feature.nominal)
    check_limit(f"{reason}, so categories are one-hot", most_codes, _MOST_ONE_HOT_CODES)
    return {**params, "one_hot_max_size": most_codes}


def _idle(params: Mapping[str, Any]) -> list[Reserved]:
    """What would do nothing in this training. CatBoost refuses further such parameters itself."""
    # A loss of the user's own can have class weights too.
    used = [objective_of(params).name if isinstance(loss_of(params), str) else "Logloss"]
    grows_by_leaf = params.get("grow_policy") in ("Depthwise", "Lossguide")
    leaves = "symmetric trees have no such limit, so choose another grow_policy"
    by_default = params.get("task_type") == "GPU" or objective_of(params).name.startswith("Multi")
    bayesian = params.get("bootstrap_type", "Bayesian" if by_default else "MVS") == "Bayesian"
    return [
        Reserved("min_data_in_leaf min_child_samples", leaves, (1,), unless=grows_by_leaf),
        Reserved("bagging_temperature", "it needs bootstrap_type='Bayesian'", unless=bayesian),
        only_for("class_weights auto_class_weights", "Logloss MultiClass MultiClassOneVsAll", used, "None"),
        only_for("scale_pos_weight", "Logloss", used),
        Reserved("model_shrink_mode", "it needs a model_shrink_rate", unless="model_shrink_rate" in params),
    ]


def weights_by_position(params: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
    """Of a dict of `class_weights`, CatBoost would take the order of the keys for that of the classes."""
    if not isinstance(weights := params.get("class_weights"), Mapping):
        return dict(params)
    classes = list(range(len(weights))) if inputs.classes is None else inputs.classes.categories.tolist()
    if set(weights) != set(classes):
        raise ArgumentError(
            f"class_weights needs a weight for each of the classes {classes}, but has {list(weights)}"
        )
    return {**params, "class_weights": [weights[each] for each in classes]}


def objective_of(params: Mapping[str, Any]) -> Objective:
    loss = loss_of(params)
    name, _, options = loss.partition(":") if isinstance(loss, str) else (type(loss).__name__, "", "")
    if name in ("Logloss", "Focal", "MultiLogloss", "CrossEntropy", "MultiCrossEntropy"):
        return Objective(name, "binary", soft=name.endswith("CrossEntropy"))
    if name in ("MultiClass", "MultiClassOneVsAll"):
        return Objective(name, "multiclass", breaks_constraints=SOFTMAX * (name == "MultiClass"))
    if name in _RANKINGS.split():
        return Objective(name, "ranking")
    outputs = {"MultiQuantile": options.count(",") + 1, "RMSEWithUncertainty": 2}
    return Objective(name, "other", outputs.get(name), bounds=name == "SurvivalAft")


def loss_of(params: Mapping[str, Any]) -> Any:
    return _as_text(params.get("objective", params.get("loss_function", "RMSE")))


def _as_text(metric: Any) -> Any:
    """For one of `catboost.metrics`. Only a user's own class stays an object."""
    return str(metric) if isinstance(metric, cb.metrics.BuiltinMetric) else metric


def eval_metric_of(params: Mapping[str, Any]) -> Any:
    return _as_text(params.get("eval_metric", loss_of(params)))


def name_of(metric: str) -> str:
    return metric.partition(":")[0]


def check_metrics(params: Mapping[str, Any]) -> None:
    """CatBoost hands every metric the margins. Each applies a link of its own, whatever that of the loss."""
    if not isinstance(loss := loss_of(params), str):
        return
    for option in "eval_metric", "custom_metric", "custom_loss":
        given = params.get(option, ())
        for metric in map(_as_text, given if isinstance(given, list | tuple) else [given]):
            if isinstance(metric, str) and not _suits(name_of(metric), name_of(loss)):
                raise ArgumentError(
                    f"with loss_function={loss!r}, CatBoost's {metric} is not that of the predictions: leave "
                    f"{option} out to get the loss itself, and work out {metric} from Model.predict"
                )


def _suits(metric: str, loss: str) -> bool:
    if metric == loss or loss in _ONLY:
        return metric == loss or metric in _ONLY[loss].split()
    match link_of(loss).shape:
        case "exp":
            return metric in (*_OF_LOGARITHMS, *_OF_ORDER.split())
        case "identity":
            return metric not in (*_OF_LOGARITHMS, *_OF_LOG_ODDS)
    # CatBoost itself lets classifiers have only the metrics of classes.
    return True


def weighting(params: Mapping[str, Any], has_weight: bool) -> str | None:
    """The option that makes `eval_metric` go by the rows' own weights and by no others, if it needs one."""
    metric = eval_metric_of(params)
    if not isinstance(metric, str) or "use_weights" in metric:
        return None
    if params.keys().isdisjoint(_CLASS_WEIGHTS):
        return "use_weights=true" if has_weight and name_of(metric) == "AUC" else None
    if has_weight:
        raise ArgumentError(
            "CatBoost would weigh the metric by class too: multiply the class weights into the weight column, "
            f"or accept that with eval_metric={with_option(metric, 'use_weights=true')!r}"
        )
    return "use_weights=false"


def with_option(metric: str, option: str) -> str:
    return f"{metric}{';' if ':' in metric else ':'}{option}"


def without_option(history: Mapping[str, Any], option: str | None, loss: Any) -> dict[str, Any]:
    """A set's history under the names that were asked for, without the loss as the class weights have it."""
    if option is None:
        return dict(history)
    kept = {name: values for name, values in history.items() if name != loss or option == "use_weights=true"}
    return {name.replace(f"{option};", "").replace(option, "").rstrip(":;"): each for name, each in kept.items()}
