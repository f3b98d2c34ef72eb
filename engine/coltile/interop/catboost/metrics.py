"""Make CatBoost's metrics those of the model's predictions, or refuse them.

CatBoost hands every metric the margins. Each applies a link of its own, whatever that of the loss.
"""

from collections.abc import Mapping
from typing import Any

from coltile.errors import ArgumentError
from coltile.interop.catboost.container import cb
from coltile.models.formats.catboost import link_of

_OF_LOGARITHMS = ("Poisson", "Tweedie", "LogLinQuantile")
_OF_LOG_ODDS = ("Logloss", "CrossEntropy", "BrierScore")
_OF_ORDER = (
    "AUC AverageGain DCG ERR MAP MRR NDCG NormalizedGini PairAccuracy PFound PRAUC PrecisionAt QueryAUC RecallAt"
)
_ONLY = {"MultiQuantile": "", "SurvivalAft": "", "RMSEWithUncertainty": "RMSE MAE MAPE R2"}
"""Losses whose other metrics, but for these, would read a part of the outputs or labels, or end the process."""
_CLASS_WEIGHTS = ("class_weights", "auto_class_weights", "scale_pos_weight")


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
