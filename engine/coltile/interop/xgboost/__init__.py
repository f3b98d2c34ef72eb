"""Train XGBoost on a Dataset's codes, and get back a model in raw units."""

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from coltile.cluster.surroundings import current_client
from coltile.dataset import Dataset, query_of
from coltile.devices import backend_for, has_gpu
from coltile.errors import ArgumentError
from coltile.interop.xgboost.booster import booster_of, check_splits_on_codes
from coltile.interop.xgboost.matrix import RELEASE, Builder, cache_folder, xgb, xgboost_device
from coltile.interop.xgboost.parameters import (
    check_eval_names,
    check_metrics,
    checked_params,
    drops_trees,
    hindrance,
    metrics_of,
    objective_of,
    refuse_idle,
)
from coltile.models.file import Trained
from coltile.models.formats import objective_name, with_offsets, without_offsets
from coltile.models.formats.xgboost import check_continuable, tree_weights
from coltile.models.model import Model, opened
from coltile.training.features import Columns
from coltile.training.inputs import Evals, Inputs, Names
from coltile.training.parameters import check_arguments
from coltile.training.placement import check_fits_here, training_workers
from coltile.training.rows import Reading, Rows
from coltile.training.task import Objective, Task
from coltile.training.trainer import Trainer, booster_inputs, build_container, fitting_its_outputs
from coltile.types.bins import Bins

if TYPE_CHECKING:
    import xgboost

__all__ = ["Model", "dmatrix", "from_booster", "load", "train"]

ExternalMemory = bool | str | os.PathLike[str]
_RISING = ("ams", "interval-regression-accuracy")
"""Metrics of which more is better, and which XGBoost's early stopping takes for losses."""


def load(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote, if it is of this trainer."""
    return opened(path, "xgboost")


def dmatrix(
    ds: Dataset,
    *,
    label: Names,
    features: Names | None = None,
    weight: str | None = None,
    group: str | None = None,
    offset: Names | None = None,
    classes: Iterable[Any] | None = None,
    ref: "xgboost.DMatrix | None" = None,
    external_memory: ExternalMemory = False,
) -> "xgboost.DMatrix":
    """The features as a `QuantileDMatrix` in this process that has exactly their bins. Runs two passes.

    Its values are codes less one, so a booster that `xgboost.train` makes from it needs `from_booster`. A text
    label, or one with `classes`, becomes its position among the sorted classes. For an evaluation matrix, pass
    the training matrix as `ref`. With `external_memory`, True or a folder, it is an `ExtMemQuantileDMatrix`.
    """
    cache = cache_folder(external_memory)

    def build(rows: Rows, inputs: Inputs, offsets: Sequence[str]) -> Any:
        device = query_of(ds).runner(()).resources.device
        builder = Builder(inputs, device if has_gpu(device) else "cpu", cache, None)
        check_fits_here(builder.footprint(0), [rows])
        built = builder.build(rows.reading(), ref)
        built.feature_names = with_offsets(built.feature_names, offsets)
        built._coltile_device = builder.device
        return built

    matrix: xgboost.DMatrix = build_container(
        build, ds, Columns(label, features, weight, group, offset), classes, ref
    )
    return matrix


def from_booster(
    booster: "xgboost.Booster", bins: Bins, *, classes: Iterable[Any] | None = None, offset: Names | None = None
) -> Model:
    """The Model of a booster that was trained on `dmatrix()`. Pass the `bins` and `classes` that it had."""
    if not isinstance(booster, xgb.Booster):
        raise ArgumentError(f"from_booster() takes an xgboost.Booster, not {type(booster).__name__}")
    inputs = booster_inputs(booster.feature_names or [], "xgboost", bins, classes, offset)
    _refuse_stopped_dart(booster)
    trained = _trained_of(booster, inputs, {})
    check_splits_on_codes(trained.text, inputs.bins)
    return Model(fitting_its_outputs(trained))


def train(
    params: Mapping[str, Any],
    ds: "Dataset | xgboost.DMatrix",
    *,
    label: Names,
    features: Names | None = None,
    weight: str | None = None,
    group: str | None = None,
    offset: Names | None = None,
    evals: Evals = (),
    evals_result: dict[str, Any] | None = None,
    external_memory: ExternalMemory = False,
    open_ports: bool = False,
    tracker_host: str | None = None,
    **kwargs: Any,
) -> Model:
    """Train on `features`: by default the binned columns, or if there are none all but the keys.

    Raw features are binned first. `params` and `kwargs` are those of `xgboost.train`.
    `evals` is a list of Datasets, or of (Dataset, name), that are raw or have the same bins. With a Client, the
    workers train together, and meet at `tracker_host`: an address of the scheduler's host, by default the one
    that the scheduler announces. They then listen on every interface, so on a cluster that keeps to loopback or
    has TLS it trains in this process, unless `open_ports` is true. So it does given matrices from `dmatrix()`.
    """
    check_arguments(kwargs, xgb.train, train)
    trainer = XGBoost(params, kwargs, cache_folder(external_memory), open_ports, tracker_host)
    return trainer.train(ds, Columns(label, features, weight, group, offset), evals, evals_result)


@dataclass(frozen=True)
class XGBoost(Trainer):
    NAME = "xgboost"
    CONTINUES = "xgb_model"
    cache: str | None
    open_ports: bool
    tracker_host: str | None

    @property
    def objective(self) -> Objective:
        return objective_of(self.params)

    def checked(self, inputs: Inputs, evals: Collection[str]) -> Self:
        given = dict(self.params)
        if self.earlier is not None:
            # As in XGBoost itself, a model keeps its objective unless it is given another.
            own = objective_name(self.earlier)
            given["objective"] = given.get("objective") or own
            check_continuable(own, given["objective"])
        params = checked_params(given, inputs.bins)
        check_eval_names(evals)
        if evals:
            check_metrics(params)
        start = {} if self.earlier is None else {"xgb_model": _continued(self.earlier.text, params)}
        return replace(self, params=params, options={**self.options, **start})

    def stops_early(self, evals: Collection[str]) -> bool:
        stoppers = (isinstance(each, xgb.callback.EarlyStopping) for each in self.options.get("callbacks") or ())
        return any(stoppers) or bool(self.options.get("early_stopping_rounds"))

    def run(self, task: Task) -> Trained:
        device = (
            "cpu" if self.params.get("device") == "cpu" else query_of(task.train.ds).runner(()).resources.device
        )
        builder, client = self._builder(task.inputs, device), current_client()
        obstacle = hindrance(self.params, task.inputs)
        if workers := training_workers(client, "XGBoost", obstacle, self.open_ports, listens_everywhere=True):
            from coltile.interop.xgboost.cluster import train_on_cluster

            return train_on_cluster(client, workers, self, builder, task)
        if client is not None and not has_gpu(device):
            builder = replace(builder, device="cpu")
        check_fits_here(builder.footprint(task.outputs), task.sets)
        return self.build_and_boost(builder, *task.readings())

    def run_on(self, inputs: Inputs, container: Any, evals: Mapping[str, Any]) -> Trained:
        if self.cache is not None:
            raise ArgumentError("external_memory cannot change a matrix that is built: pass it to dmatrix()")
        return self._boost(self._builder(inputs, container._coltile_device), container, evals)

    def _builder(self, inputs: Inputs, device: str) -> Builder:
        """Only once the classes are known can it be told which parameters would do nothing."""
        refuse_idle(self.params, self.options, inputs)
        return Builder(inputs, device, self.cache, self.params.get("nthread", self.params.get("n_jobs")))

    def build_and_boost(self, builder: Builder, train: Reading, evals: Mapping[str, Reading]) -> Trained:
        matrix = builder.build(train)
        return self._boost(builder, matrix, {name: builder.build(each, matrix) for name, each in evals.items()})

    def _boost(self, builder: Builder, matrix: Any, evals: Mapping[str, Any]) -> Trained:
        history = dict[str, Any]()
        params = {"device": xgboost_device(backend_for(builder.device)), **self.params}
        if builder.threads is not None:
            params.setdefault("nthread", builder.threads)
        if builder.inputs.classes is not None and objective_of(params).kind == "multiclass":
            params["num_class"] = len(builder.inputs.classes.points)
        options, keeper = dict(self.options), _BestKeeper()
        watched = [] if options.get("custom_metric") else metrics_of(params)[-1:]
        if options.get("maximize") is None and any(metric in _RISING for metric in watched):
            options["maximize"] = True
        if (earlier := options.get("xgb_model")) is not None:
            earlier.feature_names = matrix.feature_names
        if drops_trees(params):
            options["callbacks"] = [*(options.get("callbacks") or ()), keeper]
        named = [(each, name) for name, each in evals.items()]
        booster = xgb.train(params, matrix, evals=named, evals_result=history, **options)
        return replace(_trained_of(keeper.best_of(booster), builder.inputs, history), history=history)


def _continued(text: str, params: Mapping[str, Any]) -> Any:
    booster = booster_of(text)
    booster.set_attr(best_iteration=None, best_score=None)
    learner = json.loads(booster.save_config())["learner"]
    kind, start = learner["gradient_booster"]["name"], json.loads(learner["learner_model_param"]["base_score"])
    if not np.allclose(np.array(params.get("base_score", start), float), start):
        raise ArgumentError(f"xgb_model has base_score={start}, and another would shift its scores: leave it out")
    if params.get("booster", kind) != kind and RELEASE < (3, 3):
        raise ArgumentError(
            f"xgb_model has booster={kind!r}, and XGBoost cannot turn it into another: keep to that"
        )
    return booster


class _BestKeeper(xgb.callback.TrainingCallback):  # type: ignore[misc]
    """Each round of DART reweighs earlier trees, so the best round's model has to be copied while it exists."""

    def __init__(self) -> None:
        super().__init__()
        self._best: Any = None

    def before_iteration(self, model: Any, *_: object) -> bool:
        if model.attr("best_iteration") == str(model.num_boosted_rounds() - 1):
            self._best = model.copy()
        return False

    def best_of(self, last: Any) -> Any:
        kept = self._best is not None and self._best.attr("best_iteration") == last.attr("best_iteration")
        return self._best if kept else last


def _trained_of(booster: Any, inputs: Inputs, history: Mapping[str, Any]) -> Trained:
    """Without the rounds after the best, with all of which a booster predicts unless told otherwise."""
    attributes = booster.attributes()
    best = int(attributes["best_iteration"]) if "best_iteration" in attributes else None
    if best is not None and best + 1 < booster.num_boosted_rounds():
        booster = booster[: best + 1]
        booster.set_attr(**attributes)
    text = without_offsets(booster.save_raw("json").decode())
    scores = [values[-1] for metrics in history.values() for values in metrics.values()]
    score = float(attributes["best_score"]) if "best_score" in attributes else scores[-1] if scores else None
    return Trained("xgboost", inputs.bins, text, best, score, inputs.classes, inputs.offsets)


def _refuse_stopped_dart(booster: Any) -> None:
    """It may have been cut back to its best round already, so nothing tells whether that was its last."""
    if booster.attr("best_iteration") is None:
        return
    weights = tree_weights(json.loads(booster.save_raw("json"))["learner"]["gradient_booster"])
    if any(weight != 1 for weight in weights):
        raise ArgumentError(
            "later rounds of dart have reweighed the trees of the best one: use train(), which keeps that model, "
            "or train again for best_iteration + 1 rounds without early stopping"
        )
