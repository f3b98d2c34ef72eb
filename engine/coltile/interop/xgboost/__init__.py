"""Train XGBoost on a Dataset's codes, and get back a model in raw units."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from coltile.dataset import Dataset, query_of
from coltile.devices import has_gpu
from coltile.errors import ArgumentError
from coltile.interop.xgboost.booster import check_splits_on_codes
from coltile.interop.xgboost.matrix import Recipe, cache_folder, xgb
from coltile.interop.xgboost.training import XGBoost, refuse_stopped_dart, trained_of
from coltile.models.model import Model, opened
from coltile.models.names import with_offsets
from coltile.training.containers import booster_inputs, build_container, fitting_its_outputs
from coltile.training.features import Columns
from coltile.training.inputs import Evals, Inputs, Names
from coltile.training.memory import check_fits_here
from coltile.training.parameters import refuse_unknown_arguments
from coltile.training.survey import Rows
from coltile.types.bins import Bins

if TYPE_CHECKING:
    import xgboost

__all__ = ["Model", "dmatrix", "from_booster", "load", "train"]

ExternalMemory = bool | str | os.PathLike[str]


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
        recipe = Recipe(inputs, device if has_gpu(device) else "cpu", cache, None)
        check_fits_here(recipe.footprint(0), [rows])
        built = recipe.build(rows.reading(), ref)
        built.feature_names = with_offsets(built.feature_names, offsets)
        built._coltile_device = recipe.device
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
    refuse_stopped_dart(booster)
    trained = trained_of(booster, inputs, {})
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
    refuse_unknown_arguments(kwargs, xgb.train, train)
    trainer = XGBoost(params, kwargs, cache_folder(external_memory), open_ports, tracker_host)
    return trainer.train(ds, Columns(label, features, weight, group, offset), evals, evals_result)
