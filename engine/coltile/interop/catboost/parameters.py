"""Check CatBoost's parameters, and read from them what kind of task a training is."""

import inspect
from collections.abc import Mapping
from typing import Any

from coltile.errors import ArgumentError
from coltile.interop.catboost.container import cb
from coltile.interop.catboost.metrics import check_metrics, loss_of
from coltile.training.classes import SOFTMAX, Objective
from coltile.training.inputs import Inputs
from coltile.training.parameters import FeatureOptions, Reserved, checked, only_for, refuse_unknown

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
