"""What a saved model was trained for, and so which metrics can measure it."""

import json
import re
from dataclasses import replace
from typing import Any

from coltile.errors import ArgumentError
from coltile.models.file import Trained
from coltile.models.formats.lightgbm import Text
from coltile.models.metrics import Metric, MetricOptions, metrics_for

_OBJECTIVES = {
    "binary": "binary cross_entropy binary:logistic reg:logistic Logloss CrossEntropy Focal",
    "multiclass": "multiclass multiclassova multi:softprob MultiClass MultiClassOneVsAll",
    "class scores": "multi:softmax",
    "scores": "binary:logitraw binary:hinge",
    "ranking": "lambdarank rank_xendcg rank:ndcg rank:map rank:pairwise YetiRank YetiRankPairwise PairLogit "
    "PairLogitPairwise QueryRMSE QuerySoftMax QueryCrossEntropy LambdaMart StochasticRank StochasticFilter",
    "survival": "survival:cox survival:aft Cox SurvivalAft",
}
_TASK_OF = {name: task for task, names in _OBJECTIVES.items() for name in names.split()}
_DEFAULT_METRICS = {
    "binary": "binary_logloss,auc",
    "multiclass": "multi_logloss,multi_error",
    "class scores": "multi_error",
    "scores": "auc",
    "ranking": "ndcg@10",
    "regression": "rmse,l1",
}
_SETTINGS = {"quantile": "alpha", "huber": "alpha", "tweedie": "tweedie_variance_power"}
"""The metrics that depend on a parameter."""


def objective_name(trained: Trained) -> str:
    """As its trainer spells it."""
    if trained.format == "lightgbm":
        return Text.of(trained.text).header.get("objective", "custom").split()[0]
    document = json.loads(trained.text)
    if trained.format == "xgboost":
        return str(document["learner"]["objective"]["name"])
    return str(document["model_info"].get("params", {}).get("loss_function", {}).get("type", "custom"))


def task_of(trained: Trained, outputs: int) -> str:
    """What the predictions are, in the terms of `metrics_for`. `outputs` counts a row's margins."""
    name = objective_name(trained)
    task = _TASK_OF.get(name, "class scores" if name == "custom" and outputs > 1 else "regression")
    if task == "survival" or (outputs > 1 and task not in ("multiclass", "class scores")):
        cause = "times that may be censored" if task == "survival" else f"{outputs} values for each row"
        raise ArgumentError(f"no metric fits a model that predicts {cause}: measure what predict() gives")
    return task


def chosen_metrics(trained: Trained, task: str, wanted: Any, has_group: bool) -> list[Metric]:
    """From a name, a function or a list of those, or None for the task's own."""
    tasks = [task]
    if task == "regression" and objective_name(trained) == "custom":
        tasks.append("scores")
    if has_group and task not in ("multiclass", "class scores"):
        tasks.append("ranking")
    if wanted is None:
        wanted = "cross_entropy" if task == "binary" and trained.classes is None else _DEFAULT_METRICS[task]
    if isinstance(wanted, str):
        wanted = wanted.split(",")
    listed = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
    metrics = [metric for each in listed for metric in _with_setting(trained, tasks, each)]
    names = [metric.name for metric in metrics]
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"metrics must name at least one metric, and each only once, not {names}")
    if not has_group and (ranking := [name for name in names if name.startswith("ndcg@")]):
        raise ArgumentError(f"{ranking[0]} is a mean over queries: name their column as the group")
    return metrics


def _with_setting(trained: Trained, tasks: list[str], wanted: Any) -> list[Metric]:
    """A metric's parameter follows a colon, unless the model has it: only LightGBM's own models do."""
    name, _, given = wanted.strip().lower().partition(":") if isinstance(wanted, str) else ("", "", "")
    if name not in _SETTINGS or "regression" not in tasks:
        return metrics_for(tasks, wanted, MetricOptions())
    setting = _SETTINGS[name]
    saved = re.search(rf"^\[{setting}: (.+)\]$", trained.text, re.MULTILINE)
    try:
        value = float(saved[1] if saved and not given else given)
    except ValueError:
        value = float("nan")
    if not {"quantile": 0 < value < 1, "huber": value > 0, "tweedie": 1 <= value < 2}[name]:
        example = f"{name}:{getattr(MetricOptions, setting)}"
        raise ArgumentError(f"the metric {wanted!r} needs a possible {setting} after a colon, as in {example!r}")
    options: dict[str, Any] = {setting: value}
    (metric,) = metrics_for(tasks, name, MetricOptions(**options))
    return [replace(metric, name=f"{name}:{given}" if given else name)]
