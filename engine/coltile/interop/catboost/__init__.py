"""Train CatBoost on a Dataset's codes, and get back a model in raw units."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from coltile.dataset import Dataset
from coltile.errors import ArgumentError
from coltile.interop.catboost.booster import check_splits_on_codes
from coltile.interop.catboost.container import build_pool, cb, check_bins, footprint
from coltile.interop.catboost.parameters import RESERVED_ARGUMENTS
from coltile.interop.catboost.training import CatBoost, trained_of
from coltile.models.model import Model, opened
from coltile.training.containers import booster_inputs, build_container, fitting_its_outputs
from coltile.training.features import Columns
from coltile.training.inputs import Evals, Inputs, Names
from coltile.training.memory import check_fits_here
from coltile.training.parameters import checked, refuse_unknown_arguments
from coltile.training.survey import Rows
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

    return build_container(build, ds, Columns(label, features, weight, group, offset), classes, ref)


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
    """Train in this process on `features`: by default the binned columns, or if there are none all but the keys.

    Raw features are binned first. `params` and `kwargs` are those of `catboost.train`. `evals` is a list of
    Datasets, or of (Dataset, name), that are raw or have the same bins. Pools from `pool()` can take the place of
    all Datasets.
    """
    checked(kwargs, RESERVED_ARGUMENTS)
    refuse_unknown_arguments(kwargs, cb.train, train, RESERVED_ARGUMENTS)
    return CatBoost(params, kwargs).train(ds, Columns(label, features, weight, group, offset), evals, evals_result)
