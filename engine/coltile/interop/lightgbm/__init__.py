"""Train LightGBM on a Dataset's codes, and get back a model in raw units."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from coltile.dataset import Dataset
from coltile.errors import ArgumentError
from coltile.interop.lightgbm.booster import check_splits_on_codes
from coltile.interop.lightgbm.container import build_dataset, footprint, lgb
from coltile.interop.lightgbm.parameters import RESERVED_ARGUMENTS
from coltile.interop.lightgbm.training import LightGBM, trained_of
from coltile.models.model import Model, opened
from coltile.models.names import with_offsets
from coltile.training.containers import booster_inputs, build_container, fitting_its_outputs
from coltile.training.features import Columns
from coltile.training.inputs import Evals, Inputs, Names, refuse_values
from coltile.training.memory import check_fits_here
from coltile.training.parameters import checked, refuse_unknown_arguments
from coltile.training.survey import Rows
from coltile.types.bins import Bins
from coltile.types.schema import as_names

if TYPE_CHECKING:
    import lightgbm

__all__ = ["Model", "dataset", "from_booster", "load", "train"]


def load(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote, if it is of this trainer."""
    return opened(path, "lightgbm")


def dataset(
    ds: Dataset,
    *,
    label: str,
    features: Names | None = None,
    weight: str | None = None,
    group: str | None = None,
    offset: Names | None = None,
    classes: Iterable[Any] | None = None,
    ref: "lightgbm.Dataset | None" = None,
) -> "lightgbm.Dataset":
    """The features as a constructed `lightgbm.Dataset` that has exactly their bins. Runs two passes.

    Its values are codes less one, and NaN where missing, so a booster that `lightgbm.train` makes from it needs
    `from_booster`. A text label, or one with `classes`, becomes its position among the sorted classes. Datasets
    with equal bins can be each other's validation sets; `ref` is one whose features and classes to take.
    """
    _check_one_label(label)

    def build(rows: Rows, inputs: Inputs, offsets: Sequence[str]) -> Any:
        check_fits_here(footprint(inputs.bins, 0), [rows])
        built = build_dataset(rows.reading(), inputs)
        return built.set_feature_name(with_offsets(built.get_feature_name(), offsets))

    built: lightgbm.Dataset = build_container(
        build, ds, Columns(label, features, weight, group, offset), classes, ref
    )
    return built


def from_booster(
    booster: "lightgbm.Booster", bins: Bins, *, classes: Iterable[Any] | None = None, offset: Names | None = None
) -> Model:
    """The Model of a booster that was trained on `dataset()`. Pass the `bins` and `classes` that it had."""
    if not isinstance(booster, lgb.Booster):
        raise ArgumentError(f"from_booster() takes a lightgbm.Booster, not {type(booster).__name__}")
    trained = trained_of(booster, booster_inputs(booster.feature_name(), "lightgbm", bins, classes, offset))
    check_splits_on_codes(trained.text, trained.bins)
    return Model(fitting_its_outputs(trained))


def train(
    params: Mapping[str, Any],
    ds: "Dataset | lightgbm.Dataset",
    *,
    label: str,
    features: Names | None = None,
    weight: str | None = None,
    group: str | None = None,
    offset: Names | None = None,
    evals: Evals = (),
    evals_result: dict[str, Any] | None = None,
    open_ports: bool = False,
    **kwargs: Any,
) -> Model:
    """Train on `features`: by default the binned columns, or if there are none all but the keys.

    Raw features are binned first. `params` and `kwargs` are those of `lightgbm.train`.
    `evals` is a list of Datasets, or of (Dataset, name), that are raw or have the same bins. Containers from
    `dataset()` can take the place of all Datasets. It trains in this process, unless there is a Client and
    `tree_learner` is "data" or "voting": then the workers train together. Their traffic is not encrypted, so on a
    cluster that has TLS they do so only if `open_ports` is true.
    """
    checked(kwargs, RESERVED_ARGUMENTS)
    refuse_unknown_arguments(kwargs, lgb.train, train, RESERVED_ARGUMENTS)
    _check_one_label(label)
    columns = Columns(label, features, weight, group, offset)
    return LightGBM(params, kwargs, open_ports).train(ds, columns, evals, evals_result)


def _check_one_label(label: Names) -> None:
    refuse_values(label=label)
    if len(as_names(label)) > 1:
        raise ArgumentError("LightGBM takes one label: train a model for each, or use XGBoost")
