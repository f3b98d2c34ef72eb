"""Train CatBoost on a Dataset's codes, and get back a model in raw units."""

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from coltile.dataset import Dataset
from coltile.errors import ArgumentError
from coltile.interop.catboost.booster import booster_of, check_splits_on_codes, text_of
from coltile.interop.catboost.container import build_pool, cb, check_bins, footprint, given_borders
from coltile.interop.catboost.parameters import (
    RESERVED_ARGUMENTS,
    checked_params,
    continuing,
    eval_metric_of,
    loss_of,
    name_of,
    objective_of,
    weighting,
    weights_by_position,
    with_option,
    without_option,
)
from coltile.models.file import Trained
from coltile.models.formats import without_offsets
from coltile.models.model import Model, opened
from coltile.training.features import Columns
from coltile.training.inputs import Evals, Inputs, Names
from coltile.training.parameters import check_arguments
from coltile.training.placement import check_fits_here
from coltile.training.rows import Rows
from coltile.training.task import Objective, Task, evaluation_set
from coltile.training.trainer import Trainer, booster_inputs, build_container, fitting_its_outputs
from coltile.types.bins import Bins

__all__ = ["Model", "from_booster", "load", "pool", "train"]
_STOPPING = ("best_model_min_trees", "early_stopping_rounds", "od_pval", "od_type", "od_wait", "use_best_model")


def load(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote, if it is of this trainer."""
    return opened(path, "catboost")


def pool(
    ds: Dataset,
    *,
    label: Names,
    features: Names | None = None,
    weight: str | None = None,
    group: str | None = None,
    offset: Names | None = None,
    classes: Iterable[Any] | None = None,
    ref: Any = None,
) -> Any:
    """The features as a quantized `catboost.Pool` in this process that has exactly their bins. Runs two passes.

    Its numeric values are codes, so a model that `catboost.train` makes from it needs `from_booster`. A text
    label, or one with `classes`, becomes its position among the sorted classes. For an evaluation set, pass the
    training pool as `ref`.
    """

    def build(rows: Rows, inputs: Inputs, offsets: Sequence[str]) -> Any:
        check_bins(inputs.bins)
        check_fits_here(footprint(inputs.bins, 0), [rows])
        return build_pool(rows.reading(), inputs, quantize=ref is None, recorded=offsets)

    return build_container(build, ds, Columns(label, features, weight, group, offset), classes, ref)


def from_booster(
    booster: Any, bins: Bins, *, classes: Iterable[Any] | None = None, offset: Names | None = None
) -> Model:
    """The Model of a `CatBoost` that was trained on `pool()`. Pass the `bins` and `classes` that it had."""
    if not isinstance(booster, cb.CatBoost) or not booster.is_fitted():
        raise ArgumentError(f"from_booster() takes a trained catboost.CatBoost, not this {type(booster).__name__}")
    inputs = booster_inputs(booster.feature_names_, "catboost", bins, classes, offset)
    check_splits_on_codes(booster, inputs.bins)
    return Model(fitting_its_outputs(_trained_of(booster, inputs, {})))


def train(
    params: Mapping[str, Any],
    ds: Any,
    *,
    label: Names,
    features: Names | None = None,
    weight: str | None = None,
    group: str | None = None,
    offset: Names | None = None,
    evals: Evals = (),
    evals_result: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Model:
    """Train in this process on `features`: by default the binned columns, or if there are none all but the keys.

    Raw features are binned first. `params` and `kwargs` are those of `catboost.train`. `evals` is a list of
    Datasets, or of (Dataset, name), that are raw or have the same bins. Pools from `pool()` can take the place of
    all Datasets.
    """
    check_arguments(kwargs, cb.train, train, RESERVED_ARGUMENTS)
    return CatBoost(params, kwargs).train(ds, Columns(label, features, weight, group, offset), evals, evals_result)


class CatBoost(Trainer):
    NAME = "catboost"

    @property
    def objective(self) -> Objective:
        return objective_of(self.params)

    def checked(self, inputs: Inputs, evals: Collection[str]) -> Self:
        params = checked_params(self.params, self.options, inputs)
        if params.get("eval_fraction") and evals:
            raise ArgumentError("eval_fraction makes an evaluation set of its own: pass either it or evals")
        check_bins(inputs.bins)
        if self.earlier is not None and inputs.offsets:
            raise ArgumentError("CatBoost cannot continue a model that has an offset: train it anew")
        if self.earlier is None:
            return replace(self, params=params)
        options = {**self.options, "init_model": booster_of(self.earlier.text)}
        return replace(self, params=continuing(self.earlier, params), options=options)

    def stops_early(self, evals: Collection[str]) -> bool:
        is_asked = any(self.params.get(name) or self.options.get(name) for name in _STOPPING)
        by_default = bool(evals and self.params.get("use_best_model", True))
        return (is_asked or by_default) and not self.params.get("eval_fraction")

    def run(self, task: Task) -> Trained:
        check_fits_here(footprint(task.inputs.bins, task.outputs), task.sets)
        train, evals = task.readings()
        pool = build_pool(train, task.inputs, quantize=self.earlier is None)
        held_out = {name: build_pool(each, task.inputs, quantize=False) for name, each in evals.items()}
        return self.run_on(task.inputs, pool, held_out)

    def run_on(self, inputs: Inputs, pool: Any, evals: Mapping[str, Any]) -> Trained:
        for name, each in evals.items():
            if each.is_quantized() and each is not pool:
                raise ArgumentError(f"{evaluation_set(name)} must be built with the training pool as ref")
        if self.earlier is not None and pool.is_quantized() and pool.get_cat_feature_indices():
            raise ArgumentError("init_model has to score the categories, which a pool has lost: pass the Dataset")
        classes = inputs.classes if self.earlier and self.objective.kind == "multiclass" else None
        if classes is not None and len(np.unique(pool.get_label())) < len(classes.points):
            raise ArgumentError("CatBoost continues a model only on rows that have all its classes: add some")
        if pool.coltile_weighs_rows and (loss := self.objective.name).startswith(("YetiRank", "PairLogit")):
            raise ArgumentError(
                f"{loss} weighs whole queries: give all rows of one {inputs.group!r} the same weight"
            )
        params = weights_by_position(self.params, inputs)
        names = ["validation"] if params.get("eval_fraction") else list(evals)
        if (option := weighting(params, inputs.weight is not None) if names else None) is not None:
            params["eval_metric"] = with_option(eval_metric_of(params), option)
        with given_borders(pool) as borders:
            booster = cb.train(pool, {**params, **borders}, eval_set=list(evals.values()) or None, **self.options)
        histories = [
            without_option(each, option, loss_of(params))
            for each in _of_evaluation_sets(booster.get_evals_result())
        ]
        history = dict(zip(names, histories, strict=True))
        return replace(_trained_of(booster, inputs, self.options), history=history)


def _of_evaluation_sets(results: Mapping[str, Any]) -> list[Any]:
    """CatBoost calls them "validation", or "validation_0" and so on."""
    keys = sorted((key for key in results if key != "learn"), key=lambda key: (len(key), key))
    return [results[key] for key in keys]


def _trained_of(booster: Any, inputs: Inputs, options: Mapping[str, Any]) -> Trained:
    """With an evaluation set, CatBoost has dropped the rounds after the best, unless it was told not to.

    `options` are the keyword arguments that `catboost.train` was given, as far as they are known.
    """
    settings, found = booster.get_all_params(), list(booster.classes_)
    if found != sorted(found):
        raise ArgumentError("the booster has its classes in another order: train it with class_weights as a list")
    if settings.get("loss_function", "").startswith("MultiClass"):
        count = len(found) if inputs.classes is None else len(inputs.classes.points)
        if found != list(range(count)):
            raise ArgumentError(
                f"CatBoost has a score only for the classes that the training set has, at the places {found}: "
                "give classes= just those"
            )
    best, score = None, None
    if histories := _of_evaluation_sets(booster.get_evals_result()):
        values = histories[-1][_deciding_metric(settings.get("eval_metric", ""), histories[-1])]
        score = values[-1]
        if settings.get("use_best_model"):
            best, score = booster.tree_count_ - 1, values[min(_last_kept(booster, options), len(values) - 1)]
    text = without_offsets(text_of(booster, inputs.bins))
    return Trained("catboost", inputs.bins, text, best, score, inputs.classes, inputs.offsets)


def _last_kept(booster: Any, options: Mapping[str, Any]) -> int:
    """Where the model's last round is in a metric's history.

    `get_best_score` is empty for YetiRank, and takes no notice of `best_model_min_trees`.
    """
    settings, kept = booster.get_all_params(), booster.get_best_iteration()
    if kept + 1 < settings.get("best_model_min_trees", 1):
        earlier = options.get("init_model")
        kept = booster.tree_count_ - 1 - (0 if earlier is None else earlier.tree_count_)
    watches_every_round = settings.get("od_type") == "Iter" or settings.get("od_pval")
    period = options.get("metric_period") or booster.get_params().get("metric_period", 1)
    return int(kept if watches_every_round else math.ceil(kept / period))


def _deciding_metric(asked: str, history: Mapping[str, Any]) -> str:
    """The history may spell out options that `eval_metric` leaves at their defaults."""
    alike = (name for name in history if name_of(name) == name_of(asked))
    return asked if asked in history else next(alike, next(iter(history)))
