"""The losses that the trainer descends. Each is written once, in operations that round alike on every device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.boosting.parameters import Parameters, lacks
from coltile.boosting.ranking import lambdas
from coltile.devices import Array, Backend
from coltile.errors import ArgumentError, Message
from coltile.models.arithmetic import Floats, exp, log
from coltile.models.metrics import gains_of

_LEAST_CHANCE = 1e-15

Gradients = Iterator[tuple[Array, Array | None]]
"""For each output, the gradients and the hessians of the rows, as float64. None stands for hessians of 1."""


class Rows(NamedTuple):
    """One block on a device."""

    backend: Backend
    margins: Array
    """float64, outputs by rows."""
    labels: Array
    """float64, or a class's position as float32."""
    queries: Array | None
    """Each one's first row, and then the number of rows."""


@dataclass(frozen=True)
class Objective(ABC):
    params: Parameters
    outputs: int = 1

    name: ClassVar[str]
    aliases: ClassVar[str] = ""
    metric: ClassVar[str]
    """The one to report by default."""
    tasks: ClassVar[tuple[str, ...]] = ("regression",)
    """Whose metrics fit the predictions. The first says what the label is."""

    @property
    def quantile(self) -> float | None:
        """If the loss has no curvature, the quantile of its residuals that each leaf is set to."""
        return None

    @property
    def header(self) -> str:
        """How LightGBM's model names it."""
        return self.name

    def check_labels(self, labels: NDArray[Any]) -> None:  # noqa: B027
        """Of any batch of any set."""

    def start(self, means: Floats) -> Floats:
        """The best constant margins, from the mean label, or with several outputs each class's share."""
        return means

    def predictions(self, margins: Floats) -> Floats:
        return margins

    @abstractmethod
    def gradients(self, rows: Rows) -> Gradients: ...

    def _refuse_labels(self, wanted: str) -> None:
        raise ArgumentError(f"objective={self.name!r} needs {wanted}: filter the others out, or choose another")


class SquaredError(Objective):
    name, metric = "regression", "l2"
    aliases = "regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse"

    def gradients(self, rows: Rows) -> Gradients:
        yield rows.margins[0] - rows.labels, None


class AbsoluteError(Objective):
    name, metric, aliases = "regression_l1", "l1", "l1 mean_absolute_error mae"

    @property
    def quantile(self) -> float:
        return 0.5

    def gradients(self, rows: Rows) -> Gradients:
        margins = rows.margins[0]
        yield (margins > rows.labels).astype(np.float64) - (margins < rows.labels), None


class Quantile(Objective):
    name = metric = "quantile"

    @property
    def quantile(self) -> float:
        return float(np.float32(self.params.alpha))

    def gradients(self, rows: Rows) -> Gradients:
        yield (rows.margins[0] >= rows.labels).astype(np.float64) - self.quantile, None


class Huber(Objective):
    name = metric = "huber"

    def gradients(self, rows: Rows) -> Gradients:
        xp, limit = rows.backend.xp, self.params.alpha
        yield xp.minimum(xp.maximum(rows.margins[0] - rows.labels, -limit), limit), None


class _LogLink(Objective):
    def check_labels(self, labels: NDArray[Any]) -> None:
        if (labels < 0).any():
            self._refuse_labels("labels of at least 0")

    def start(self, means: Floats) -> Floats:
        if not means.all():
            raise ArgumentError(f"objective={self.name!r} needs some label above 0, and all are 0")
        return log(means)

    def predictions(self, margins: Floats) -> Any:
        return exp(margins)


class Poisson(_LogLink):
    name = metric = "poisson"

    def gradients(self, rows: Rows) -> Gradients:
        means = exp(rows.margins[0], rows.backend)
        yield means - rows.labels, means * float(exp(np.array([self.params.poisson_max_delta_step]))[0])


class Gamma(_LogLink):
    name = metric = "gamma"

    def gradients(self, rows: Rows) -> Gradients:
        ratios = exp(-rows.margins[0], rows.backend) * rows.labels
        yield 1 - ratios, ratios


class Tweedie(_LogLink):
    name = metric = "tweedie"

    def gradients(self, rows: Rows) -> Gradients:
        power = self.params.tweedie_variance_power
        seen = exp((1 - power) * rows.margins[0], rows.backend) * rows.labels
        expected = exp((2 - power) * rows.margins[0], rows.backend)
        yield expected - seen, (2 - power) * expected - (1 - power) * seen


class _Logistic(Objective):
    tasks = ("binary",)

    def start(self, means: Floats) -> Floats:
        chances = np.clip(means, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        return log(chances / (1 - chances)) / self.params.sigmoid

    def predictions(self, margins: Floats) -> Any:
        return 1 / (1 + exp(-self.params.sigmoid * margins))


class Binary(_Logistic):
    name, metric = "binary", "binary_logloss"

    @property
    def header(self) -> str:
        return f"binary sigmoid:{self.params.sigmoid!r}"

    def gradients(self, rows: Rows) -> Gradients:
        # From the chance of the wrong class, which keeps its digits when the fit is nearly perfect.
        slopes = rows.labels.astype(np.float64)
        slopes -= 0.5
        slopes *= 2 * self.params.sigmoid
        odds = exp(slopes * rows.margins[0], rows.backend)
        odds += 1
        pulls = rows.backend.xp.divide(slopes, odds, out=odds)
        slopes -= pulls
        slopes *= pulls
        yield rows.backend.xp.negative(pulls, out=pulls), slopes


class CrossEntropy(_Logistic):
    name = metric = "cross_entropy"
    aliases = "xentropy"

    def check_labels(self, labels: NDArray[Any]) -> None:
        if ((labels < 0) | (labels > 1)).any():
            self._refuse_labels("labels from 0 to 1")

    def gradients(self, rows: Rows) -> Gradients:
        chances = 1 / (1 + exp(-rows.margins[0], rows.backend))
        yield chances - rows.labels, chances * (1 - chances)


class Multiclass(Objective):
    name, metric, aliases, tasks = "multiclass", "multi_logloss", "softmax", ("multiclass",)

    @property
    def header(self) -> str:
        return f"multiclass num_class:{self.outputs}"

    def start(self, means: Floats) -> Floats:
        return log(np.maximum(means, _LEAST_CHANCE))

    def predictions(self, margins: Floats) -> Any:
        return _softmax(margins, None)

    def gradients(self, rows: Rows) -> Gradients:
        redundancy = self.outputs / (self.outputs - 1)
        chances = _softmax(rows.margins, rows.backend)
        for output in range(self.outputs):
            yield chances[output] - (rows.labels == output), redundancy * chances[output] * (1 - chances[output])


def _softmax(margins: Array, backend: Backend | None) -> Array:
    powers = exp(margins - margins.max(axis=0), backend)
    # One by one, since each library has an order of its own for a sum.
    total = powers[0].copy()
    for output in range(1, len(powers)):
        total += powers[output]
    powers /= total
    return powers


class LambdaRank(Objective):
    name, metric, tasks = "lambdarank", "ndcg", ("ranking",)

    def check_labels(self, labels: NDArray[Any]) -> None:
        gains_of(labels, self.params.label_gain)

    def start(self, means: Floats) -> Floats:
        return np.zeros(1)

    def gradients(self, rows: Rows) -> Gradients:
        yield lambdas(rows.backend, self.params, rows.margins[0], rows.labels, rows.queries)


class UsersObjective(Objective):
    """A function from margins and labels to gradients and hessians. It runs on the host."""

    name, metric, tasks = "custom", "none", ("regression", "scores")

    def start(self, means: Floats) -> Floats:
        return np.zeros(self.outputs)

    def gradients(self, rows: Rows) -> Gradients:
        backend = rows.backend
        margins = backend.download(rows.margins).T.copy()
        margins = margins[:, 0] if self.outputs == 1 else margins
        results = self.params.objective(margins, backend.download(rows.labels).astype(np.float64))
        if not isinstance(results, tuple | list) or [np.shape(each) for each in results] != [margins.shape] * 2:
            raise ArgumentError(
                f"the objective must return gradients and hessians, each of its margins' shape {margins.shape}"
            )
        gradients, hessians = (np.reshape(each, (len(margins), -1)).T.astype(np.float64, "C") for each in results)
        for output in range(self.outputs):
            yield backend.upload(gradients[output]), backend.upload(hessians[output])


_KINDS = (SquaredError, AbsoluteError, Quantile, Huber, Poisson, Gamma, Tweedie)
_BY_NAME: dict[str, type[Objective]] = {
    name: kind
    for kind in (*_KINDS, Binary, CrossEntropy, Multiclass, LambdaRank)
    for name in (kind.name, *kind.aliases.split())
}
_OF_LIGHTGBM = (
    "fair mape mean_absolute_percentage_error multiclassova multiclass_ova ova ovr cross_entropy_lambda "
    "xentlambda rank_xendcg xendcg"
)


def objective_class(wanted: Any) -> type[Objective]:
    if callable(wanted):
        return UsersObjective
    if (name := str(wanted).strip().lower()) in _BY_NAME:
        return _BY_NAME[name]
    known = ", ".join(dict.fromkeys(kind.name for kind in _BY_NAME.values()))
    if name in _OF_LIGHTGBM.split() or ":" in name:
        cause = lacks(f"objective {wanted!r}", "xgboost" if ":" in name else "lightgbm")
        raise ArgumentError(Message(cause, f". Its own are {known}"))
    raise ArgumentError(f"unknown objective {wanted!r}: choose from {known}, or pass a function")
