"""Train LightGBM on a Dataset's codes, and get back a model in raw units."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from coltile.cluster.surroundings import current_client
from coltile.columns.batch import Batch
from coltile.dataset import Dataset
from coltile.errors import ArgumentError
from coltile.interop.lightgbm.container import REJECTED, build_dataset, footprint, lgb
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
from coltile.interop.lightgbm.trees import (
    check_splits_on_codes,
    clear_of_zero,
    is_averaged,
    raw_text,
    warn_of_float32_exports,
    without_sizes,
)
from coltile.models.formats import reading_trees
from coltile.table.column_store import ColumnStore
from coltile.training.containers import (
    booster_inputs,
    build_container,
    fitting_its_outputs,
    inputs_of,
    shared_inputs,
)
from coltile.training.inputs import Evals, Inputs, Names, float_positions, named_evals, refuse_values, watched_last
from coltile.training.memory import check_fits_here
from coltile.training.model import BaseModel, Score, trained_by
from coltile.training.model_file import Trained
from coltile.training.names import with_offsets
from coltile.training.parameters import checked, refuse_unknown_arguments
from coltile.training.placement import training_workers
from coltile.training.survey import Rows
from coltile.training.targets import offset_values
from coltile.training.task import Outcome, Task, check_continues, prepare
from coltile.types.bins import Bins
from coltile.types.schema import as_names

if TYPE_CHECKING:
    import lightgbm

__all__ = ["Model", "dataset", "from_booster", "load", "train"]


class Model(BaseModel):
    """A LightGBM model with its bins, from `train` or `load`."""

    _TRAINER = "lightgbm"
    _REJECTED = REJECTED

    @cached_property
    def booster(self) -> "lightgbm.Booster":
        """An ordinary booster with thresholds in raw units. Refused if it would score differently."""
        with reading_trees("lightgbm"):
            booster: lightgbm.Booster = lgb.Booster(model_str=raw_text(self._trained.text, self.bins))
        if self.best_iteration is not None:
            booster.best_iteration = self.best_iteration
        warn_of_float32_exports(self.bins)
        return booster

    def booster_input(self, frame: Any) -> Any:
        """The features of a raw table, as the pandas frame on which `booster` gives what `predict` does."""
        rows = super().booster_input(frame)
        for name, feature in zip(rows.columns, self.bins.values(), strict=True):
            if not feature.nominal:
                rows[name] = clear_of_zero(rows[name].to_numpy(), feature)
        return rows

    def _scorer(self, margin: bool, threads: int) -> Score:
        booster, bins = lgb.Booster(model_str=without_sizes(self._trained.text)), self.bins
        if self._trained.offsets and not margin:
            raise ArgumentError(
                "coltile does not know this objective, and LightGBM cannot score with an offset: pass margin=True"
            )

        def score(batch: Batch) -> Any:
            scores = booster.predict(float_positions(batch, bins), raw_score=margin, num_threads=threads)
            return scores + self._host_offsets(batch) if self._trained.offsets else scores

        return score

    def _explainer(self, threads: int) -> Score:
        booster, bins = lgb.Booster(model_str=without_sizes(self._trained.text)), self.bins
        outputs = booster.num_model_per_iteration()

        def explain(batch: Batch) -> Any:
            parts = booster.predict(float_positions(batch, bins), pred_contrib=True, num_threads=threads)
            parts = parts if outputs == 1 else parts.reshape(batch.rows, outputs, len(bins) + 1)
            if self._trained.offsets:
                parts[..., -1] += self._host_offsets(batch)
            return parts

        return explain

    def _host_offsets(self, batch: Batch) -> Any:
        with batch.backend.activate():
            return batch.backend.download(offset_values(batch, self._trained.offsets))


def load(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote."""
    return Model.load(path)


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
    trained = trained_of(booster, booster_inputs(booster.feature_name(), REJECTED, bins, classes, offset))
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
    if is_averaged(earlier.text):
        raise ArgumentError("init_model is a random forest, which averages its trees and cannot be continued")
    return earlier


def _margins(model: BaseModel, batch: Batch) -> NDArray[Any]:
    return np.asarray(model.predict(ColumnStore(batch), margin=True), np.float64)
