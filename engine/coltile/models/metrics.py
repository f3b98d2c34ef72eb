"""How good predictions are, by LightGBM's names.

A metric sums up each batch of rows in a summary. Summaries are added, in any order and with the same result.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.errors import ArgumentError
from coltile.models.arithmetic import Exact, Floats, exact_sum, exp, log

_LEAST_CHANCE = 1e-15
_LEAST_MEAN = 1e-10
_MOST_RANKS = 1 << 15
"""Up to so many distinct scores, AUC is exact. Beyond, the nearest scores count as tied."""
RANKS_BYTES = 3 * 8 * _MOST_RANKS
"""The most that the summary of an `Area` takes."""


class Scored(NamedTuple):
    """Rows on the host. With a group, they are whole queries."""

    margins: Floats
    """Outputs by rows, as are the predictions."""
    predictions: Floats
    labels: NDArray[Any]
    """A class is given by its position."""
    weights: Floats | None
    """Multiples of one `weight_unit`, if the value must not depend on the order of the rows."""
    queries: NDArray[np.int64] | None
    """Each one's first row, and then the number of rows."""


@dataclass(frozen=True)
class MetricOptions:
    alpha: float = 0.9
    tweedie_variance_power: float = 1.5
    eval_at: Sequence[int] = (1, 2, 3, 4, 5)
    label_gain: Sequence[float] = tuple(2.0**label - 1 for label in range(31))


@dataclass(frozen=True)
class Metric(ABC):
    name: str
    greater_is_better = False

    @abstractmethod
    def summary(self, rows: Scored) -> Any: ...

    @abstractmethod
    def value(self, summary: Any) -> float:
        """NaN where the rows do not define it."""


@dataclass(frozen=True)
class Mean:
    total: Exact
    weight: Exact

    @classmethod
    def of(cls, values: NDArray[Any], weights: Floats | None) -> "Mean":
        if weights is None:
            return cls(exact_sum(values), len(values))
        return cls(exact_sum(np.where(weights > 0, values, 0) * weights), exact_sum(weights))

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.total + other.total, self.weight + other.weight)

    def __float__(self) -> float:
        return float(self.total / self.weight) if self.weight else math.nan


@dataclass(frozen=True)
class MeanLoss(Metric):
    losses: Callable[[Scored], NDArray[Any]]

    def summary(self, rows: Scored) -> Mean:
        with np.errstate(over="ignore", invalid="ignore"):
            return Mean.of(self.losses(rows), rows.weights)

    def value(self, summary: Mean) -> float:
        return math.sqrt(summary) if self.name == "rmse" else float(summary)


def _error(rows: Scored) -> Any:
    return rows.predictions[0] - rows.labels


def _mean(rows: Scored) -> Any:
    return np.maximum(rows.predictions[0], _LEAST_MEAN)


def _log_chance(chances: Floats) -> Floats:
    return log(np.maximum(chances, _LEAST_CHANCE))


def _chance_of_label(rows: Scored) -> Any:
    return rows.predictions[rows.labels.astype(np.intp), np.arange(len(rows.labels))]


def _huber(options: MetricOptions, rows: Scored) -> Any:
    size = np.abs(_error(rows))
    return np.where(size <= options.alpha, size * size / 2, options.alpha * (size - options.alpha / 2))


def _pinball(options: MetricOptions, rows: Scored) -> Any:
    return np.maximum((1 - options.alpha) * _error(rows), -options.alpha * _error(rows))


def _gamma_deviance(_: MetricOptions, rows: Scored) -> Any:
    ratio = np.maximum(rows.labels / _mean(rows), _LEAST_CHANCE)
    return 2 * (ratio - log(ratio) - 1)


def _tweedie(options: MetricOptions, rows: Scored) -> Any:
    power, mean = options.tweedie_variance_power, _mean(rows)
    if power == 1:
        return mean - rows.labels * log(mean)
    return exp((1 - power) * log(mean)) * (mean / (2 - power) - rows.labels.astype(np.float64) / (1 - power))


def _binary_logloss(_: MetricOptions, rows: Scored) -> Any:
    return -_log_chance(np.where(rows.labels > 0, rows.predictions[0], 1 - rows.predictions[0]))


def _cross_entropy(_: MetricOptions, rows: Scored) -> Any:
    chances, labels = rows.predictions[0], rows.labels.astype(np.float64)
    return -labels * _log_chance(chances) - (1 - labels) * _log_chance(1 - chances)


_LOSSES: dict[str, Callable[[MetricOptions, Scored], Any]] = {
    "l1": lambda _, rows: np.abs(_error(rows)),
    "l2": lambda _, rows: np.square(_error(rows)),
    "rmse": lambda _, rows: np.square(_error(rows)),
    "mape": lambda _, rows: np.abs(_error(rows)) / np.maximum(np.abs(rows.labels), 1),
    "huber": _huber,
    "quantile": _pinball,
    "poisson": lambda _, rows: _mean(rows) - rows.labels * log(_mean(rows)),
    "gamma": lambda _, rows: rows.labels / _mean(rows) + log(_mean(rows)),
    "gamma_deviance": _gamma_deviance,
    "tweedie": _tweedie,
    "binary_logloss": _binary_logloss,
    "binary_error": lambda _, rows: (rows.predictions[0] > 0.5) != (rows.labels > 0),
    "cross_entropy": _cross_entropy,
    "multi_logloss": lambda _, rows: -_log_chance(_chance_of_label(rows)),
    "multi_error": lambda _, rows: (rows.predictions >= _chance_of_label(rows)).sum(axis=0) > 1,
}


def _named_loss(name: str, options: MetricOptions, rows: Scored) -> Any:
    return _LOSSES[name](options, rows)


def _users_loss(function: Callable[..., Any], rows: Scored) -> Floats:
    margins = rows.margins[0] if len(rows.margins) == 1 else rows.margins.T
    losses = np.asarray(function(margins.copy(), rows.labels.astype(np.float64)), np.float64)
    if losses.shape != rows.labels.shape:
        raise ArgumentError(
            f"a metric must give a loss for each of the {len(rows.labels):,} rows that it is passed, "
            f"not an array of shape {losses.shape}"
        )
    return losses


def ordered_bits(values: Floats) -> NDArray[np.int64]:
    """Integers that sort as the floats do. It is its own inverse."""
    bits = (values + 0.0 if values.dtype.kind == "f" else values).view(np.int64)
    return bits ^ ((bits >> 63) & np.int64(2**63 - 1))


@dataclass(frozen=True)
class Ranks:
    """The weight of each class at each score. Scores have lost the fewest bits that leave few enough of them."""

    keys: NDArray[np.int64]
    lost_bits: int
    weights: Floats
    """Of the negative and of the positive rows, by keys."""

    @classmethod
    def of(cls, keys: NDArray[np.int64], lost_bits: int, weights: Floats, in_runs: bool = False) -> "Ranks":
        """Keys `in_runs` that rise are merged in a tenth of the time."""
        order = np.argsort(keys, stable=in_runs)
        keys = keys[order]
        # Two neighbours become one key when they lose the highest bit in which they differ.
        differences = (keys[1:] ^ keys[:-1]).view(np.uint64)
        more = 0
        if len(keys) > _MOST_RANKS:
            more = int(np.partition(differences, -_MOST_RANKS)[-_MOST_RANKS]).bit_length()
        is_first = np.append(True, differences >> np.uint64(more) > 0)
        groups = np.cumsum(is_first) - 1
        summed = np.array([np.bincount(groups, of_class.take(order)) for of_class in weights], np.float64)
        return cls(keys.compress(is_first) >> more, lost_bits + more, summed)

    def __add__(self, other: "Ranks") -> "Ranks":
        lost_bits = max(self.lost_bits, other.lost_bits)
        keys = np.concatenate([each.keys >> (lost_bits - each.lost_bits) for each in (self, other)])
        return Ranks.of(keys, lost_bits, np.concatenate([self.weights, other.weights], axis=1), in_runs=True)


@dataclass(frozen=True)
class Area(Metric):
    """Under the ROC curve, or under that of precision and recall."""

    greater_is_better = True

    def summary(self, rows: Scored) -> Ranks:
        weights: Any = np.stack([rows.labels <= 0, rows.labels > 0]) * (
            1.0 if rows.weights is None else rows.weights
        )
        return Ranks.of(ordered_bits(rows.margins[0]), 0, weights)

    def value(self, summary: Ranks) -> float:
        negative, positive = summary.weights.compress(summary.weights.any(axis=0), axis=1)[:, ::-1]
        found, mistaken = np.cumsum(positive), np.cumsum(negative)
        if not positive.any() or (self.name == "auc" and not negative.any()):
            return math.nan
        if self.name == "auc":
            return float(float(exact_sum(negative * (found - positive / 2))) / found[-1] / mistaken[-1])
        return float(float(exact_sum(positive * found / (found + mistaken))) / found[-1])


def discounts(count: int) -> Floats:
    """What a gain counts for at each of the first ranks of a query."""
    return log(2.0) / log(np.arange(count) + 2.0)


def gains_of(labels: NDArray[Any], label_gain: Sequence[float]) -> Floats:
    if len(labels) and not ((labels >= 0) & (labels < len(label_gain)) & (labels == np.floor(labels))).all():
        raise ArgumentError(
            f"a label to rank by must be a whole number from 0 to {len(label_gain) - 1}: "
            "make grades of it, or give label_gain a gain for each value"
        )
    return np.asarray(label_gain, np.float64)[labels.astype(np.intp)]


def discounted_gains(gains: Floats, scores: Floats, queries: NDArray[np.int64], top: int) -> Floats:
    """Each query's DCG. Rows with equal scores share their ranks, so the order of the rows does not matter."""
    sizes = np.diff(queries)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    order = np.lexsort((gains, -scores, owners))
    ranks, scores = np.arange(len(order)) - queries[owners], scores[order]
    ties = np.cumsum((ranks == 0) | np.append(False, scores[1:] != scores[:-1])) - 1
    shared = np.bincount(ties, gains[order]) / np.bincount(ties)
    counted = ranks < top
    worth = shared[ties[counted]] * discounts(min(top, len(order)))[ranks[counted]]
    return np.bincount(owners[counted], worth, len(sizes)).astype(np.float64)


@dataclass(frozen=True)
class Ndcg(Metric):
    """A query without any gain counts as 1. A query weighs as its average row does."""

    top: int
    label_gain: Sequence[float]
    greater_is_better = True

    def summary(self, rows: Scored) -> Mean:
        assert rows.queries is not None
        gains = gains_of(rows.labels, self.label_gain)
        got, best = (discounted_gains(gains, order, rows.queries, self.top) for order in (rows.margins[0], gains))
        weights = rows.weights
        if weights is not None:
            weights = np.add.reduceat(weights, rows.queries[:-1]) / np.diff(rows.queries)
        return Mean.of(np.divide(got, best, np.ones(len(got)), where=best > 0), weights)

    def value(self, summary: Mean) -> float:
        return float(summary)


_ALIASES = {
    "l1": "mean_absolute_error mae regression_l1",
    "l2": "mean_squared_error mse regression_l2 regression",
    "rmse": "root_mean_squared_error l2_root",
    "mape": "mean_absolute_percentage_error",
    "binary_logloss": "binary",
    "cross_entropy": "xentropy",
    "multi_logloss": "multiclass softmax",
    "ndcg": "lambdarank",
}
_MAIN_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}
_NO_METRIC = ("none", "null", "na", "custom")
_TASKS = {
    "binary": ("binary_logloss", "binary_error", "cross_entropy", "auc", "average_precision", "l1", "l2", "rmse"),
    "multiclass": ("multi_logloss", "multi_error"),
    "ranking": ("ndcg", "auc", "average_precision"),
    "class scores": ("multi_error",),
    "scores": ("auc", "average_precision"),
    "regression": (
        "l2",
        "rmse",
        "l1",
        "mape",
        "huber",
        "quantile",
        "poisson",
        "gamma",
        "gamma_deviance",
        "tweedie",
    ),
}


def metrics_for(tasks: Iterable[str], wanted: Any, options: MetricOptions) -> list[Metric]:
    """From a name, a function, or a list of those. `tasks` says what the predictions can be taken for."""
    fitting = list(dict.fromkeys(name for task in tasks for name in _TASKS[task]))
    if isinstance(wanted, str):
        wanted = wanted.split(",")
    elif isinstance(wanted, set | frozenset):
        wanted = sorted(wanted, key=str)
    elif not isinstance(wanted, Iterable):
        wanted = [wanted]
    metrics = [metric for each in wanted for metric in _metrics_of(each, fitting, options)]
    by_name: dict[str, Metric] = {}
    for metric in metrics:
        if metric.name in by_name and metric.name.partition("@")[0] not in fitting:
            raise ArgumentError(f"two metrics are called {metric.name!r}: give each function a name of its own")
        by_name[metric.name] = metric
    return list(by_name.values())


def _metrics_of(wanted: Any, fitting: Sequence[str], options: MetricOptions) -> list[Metric]:
    if callable(wanted):
        return [MeanLoss(getattr(wanted, "__name__", type(wanted).__name__), partial(_users_loss, wanted))]
    name, _, top = str(wanted).strip().lower().partition("@")
    name = _MAIN_NAMES.get(name, name)
    if name in _NO_METRIC:
        return []
    if name not in fitting or (top and not (name == "ndcg" and top.isdecimal() and int(top))):
        known = any(name in names for names in _TASKS.values()) and not top
        problem = "does not fit this task" if known else "is not one of coltile's"
        raise ArgumentError(
            f"the metric {wanted!r} {problem}: choose from {', '.join(fitting)}, or pass a function"
        )
    if name == "ndcg":
        return [Ndcg(f"ndcg@{each}", each, options.label_gain) for each in ([int(top)] if top else options.eval_at)]
    return [MeanLoss(name, partial(_named_loss, name, options)) if name in _LOSSES else Area(name)]
