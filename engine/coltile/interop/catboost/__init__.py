"""Train CatBoost on a Dataset's codes, and get back a model in raw units."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from coltile.dataset import Dataset
from coltile.errors import ArgumentError
from coltile.interop.catboost.booster import (
    booster_of,
    check_splits_on_codes,
)
from coltile.interop.catboost.container import (
    build_pool,
    cb,
    check_bins,
    footprint,
)
from coltile.interop.catboost.parameters import RESERVED_ARGUMENTS, checked_params, objective_of, stops_early
from coltile.interop.catboost.training import boost, trained_of
from coltile.models.model import Model, opened, trained_by
from coltile.training.containers import (
    booster_inputs,
    build_container,
    fitting_its_outputs,
    inputs_of,
    shared_inputs,
)
from coltile.training.inputs import Evals, Inputs, Names, named_evals, watched_last
from coltile.training.memory import check_fits_here
from coltile.training.parameters import checked, refuse_unknown_arguments
from coltile.training.survey import Rows
from coltile.training.task import check_continues, prepare
from coltile.types.bins import Bins

__all__ = ["Model", "from_booster", "load", "pool", "train"]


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

    return build_container(build, ds, label, weight, features, group, offset, classes, ref)


def from_booster(
    booster: Any, bins: Bins, *, classes: Iterable[Any] | None = None, offset: Names | None = None
) -> Model:
    """The Model of a `CatBoost` that was trained on `pool()`. Pass the `bins` and `classes` that it had."""
    if not isinstance(booster, cb.CatBoost) or not booster.is_fitted():
        raise ArgumentError(f"from_booster() takes a trained catboost.CatBoost, not this {type(booster).__name__}")
    inputs = booster_inputs(booster.feature_names_, "catboost", bins, classes, offset)
    check_splits_on_codes(booster, inputs.bins)
    return Model(fitting_its_outputs(trained_of(booster, inputs, {})))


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
    """Train in this process on `features`, by default all binned columns of a Dataset.

    `params` and `kwargs` are those of `catboost.train`. `evals` is a list of Datasets, or of (Dataset, name), that
    are raw or have the same bins. Pools from `pool()` can take the place of all Datasets.
    """
    checked(kwargs, RESERVED_ARGUMENTS)
    refuse_unknown_arguments(kwargs, cb.train, train, RESERVED_ARGUMENTS)
    named = named_evals(evals)
    inputs = inputs_of(ds) or Inputs.of(ds, label, weight, features=features, group=group, offset=offset)
    params, earlier = checked_params(params, kwargs, inputs), None
    if params.get("eval_fraction"):
        if named:
            raise ArgumentError("eval_fraction makes an evaluation set of its own: pass either it or evals")
    elif stops_early(params, kwargs) or (named and params.get("use_best_model", True)):
        named = watched_last(named, ds)
    check_bins(inputs.bins)
    if (model := kwargs.get("init_model")) is not None:
        earlier = check_continues("init_model", trained_by("catboost", model), inputs)
        if inputs.offsets:
            raise ArgumentError("CatBoost cannot continue a model that has an offset: train it anew")
        kwargs["init_model"] = booster_of(earlier.text)
    if isinstance(ds, Dataset):
        task = prepare(inputs, objective_of(params), ds, named, earlier)
        check_fits_here(footprint(inputs.bins, task.outputs), task.sets)
        inputs, ds = task.inputs, build_pool(task.train.reading(), task.inputs, quantize=earlier is None)
        named = {name: build_pool(rows.reading(), inputs, quantize=False) for name, rows in task.evals.items()}
    else:
        given = {"label": label, "features": features, "weight": weight, "group": group, "offset": offset}
        inputs = shared_inputs(ds, named, objective_of(params), given, earlier)
    outcome = boost(params, kwargs, inputs, ds, named)
    if evals_result is not None:
        evals_result.update(outcome.history)
    return Model(outcome.trained)
