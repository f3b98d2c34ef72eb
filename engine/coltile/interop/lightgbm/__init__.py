"""Train LightGBM on a Dataset's codes, and get back a model in raw units."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from coltile.cluster.surroundings import current_client
from coltile.columns.batch import Batch
from coltile.dataset import Dataset
from coltile.errors import ArgumentError
from coltile.interop.lightgbm.booster import check_splits_on_codes
from coltile.interop.lightgbm.container import build_dataset, footprint, lgb
from coltile.interop.lightgbm.parameters import (
    RESERVED_ARGUMENTS,
    boosting_of,
    checked_params,
    hindrance,
    objective_of,
    on_workers,
    refuse_idle,
    stops_early,
)
from coltile.interop.lightgbm.training import Training, trained_of
from coltile.models.file import Trained
from coltile.models.formats.lightgbm import Text
from coltile.models.model import Model, opened, trained_by
from coltile.models.names import with_offsets
from coltile.table.column_store import ColumnStore
from coltile.training.containers import (
    booster_inputs,
    build_container,
    fitting_its_outputs,
    inputs_of,
    shared_inputs,
)
from coltile.training.inputs import Evals, Inputs, Names, named_evals, refuse_values, watched_last
from coltile.training.memory import check_fits_here
from coltile.training.parameters import checked, refuse_unknown_arguments
from coltile.training.placement import training_workers
from coltile.training.survey import Rows
from coltile.training.task import Outcome, Task, check_continues, prepare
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

    built: lightgbm.Dataset = build_container(build, ds, label, weight, features, group, offset, classes, ref)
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
    """Train on `features`, by default all binned columns. `params` and `kwargs` are those of `lightgbm.train`.

    `evals` is a list of Datasets, or of (Dataset, name), that are raw or have the same bins. Containers from
    `dataset()` can take the place of all Datasets. It trains in this process, unless there is a Client and
    `tree_learner` is "data" or "voting": then the workers train together. Their traffic is not encrypted, so on a
    cluster that has TLS they do so only if `open_ports` is true.
    """
    checked(kwargs, RESERVED_ARGUMENTS)
    refuse_unknown_arguments(kwargs, lgb.train, train, RESERVED_ARGUMENTS)
    _check_one_label(label)
    named, built, model = named_evals(evals), inputs_of(ds), kwargs.pop("init_model", None)
    inputs = built or Inputs.of(cast(Dataset, ds), label, weight, features=features, group=group, offset=offset)
    params = checked_params(params, kwargs, inputs.bins)
    refuse_idle(params, inputs)
    if stops_early(params, kwargs):
        named = watched_last(named, ds)
        if boosting_of(params) == "dart":
            raise ArgumentError("LightGBM's dart has no early stopping: choose the number of rounds yourself")
    earlier = None if model is None else _continued(model, inputs, built is not None)
    if boosting_of(params) == "rf" and (inputs.offsets or earlier):
        raise ArgumentError(
            "a random forest averages its trees, so it can have neither an offset nor an init_model"
        )
    if not isinstance(ds, Dataset):
        given = {"label": label, "features": features, "weight": weight, "group": group, "offset": offset}
        inputs = shared_inputs(ds, named, objective_of(params), given, None)
        outcome = Training(inputs, params, kwargs).boost(ds, named)
    else:
        task = prepare(inputs, objective_of(params), ds, named, earlier)
        start = None if model is None else partial(_margins, model)
        outcome = _run(Training(task.inputs, params, kwargs, earlier, start), task, open_ports)
    if evals_result is not None:
        evals_result.update(outcome.history)
    return Model(outcome.trained)


def _run(training: Training, task: Task, open_ports: bool) -> Outcome:
    client: Any = current_client() if on_workers(training.params) else None
    if workers := training_workers(client, "LightGBM", hindrance(training.params), open_ports):
        from coltile.interop.lightgbm.cluster import train_on_cluster

        return train_on_cluster(client, workers, training, task)
    check_fits_here(footprint(task.inputs.bins, task.outputs), task.sets)
    return training.boost(*training.build(*task.readings()))


def _check_one_label(label: Names) -> None:
    refuse_values(label=label)
    if len(as_names(label)) > 1:
        raise ArgumentError("LightGBM takes one label: train a model for each, or use XGBoost")


def _continued(model: object, inputs: Inputs, on_container: bool) -> Trained:
    earlier = check_continues("init_model", trained_by("lightgbm", model), inputs)
    if on_container:
        raise ArgumentError("init_model has to score the rows, which a container cannot give: pass the Dataset")
    if "average_output" in Text.of(earlier.text).header:
        raise ArgumentError("init_model is a random forest, which averages its trees and cannot be continued")
    return earlier


def _margins(model: Model, batch: Batch) -> NDArray[Any]:
    return np.asarray(model.predict(ColumnStore(batch), margin=True), np.float64)
