"""Train XGBoost on a Dataset's codes, and get back a model in raw units."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from numpy.typing import NDArray

from coltile.cluster.surroundings import current_client
from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError
from coltile.interop.training.containers import booster_inputs, build_container, inputs_of, shared_inputs
from coltile.interop.training.inputs import (
    Evals,
    Inputs,
    Names,
    float_positions,
    missing_position,
    named_evals,
    positions,
)
from coltile.interop.training.model import BaseModel, Score, trained_by
from coltile.interop.training.names import booster_bins
from coltile.interop.training.parameters import refuse_unknown_arguments
from coltile.interop.training.survey import Rows
from coltile.interop.training.targets import offset_values
from coltile.interop.training.task import check_continues, prepare
from coltile.interop.xgboost.matrix import REJECTED, Recipe, cache_folder, feature_info, xgb, xgboost_device
from coltile.interop.xgboost.parameters import check_eval_names, checked_params, objective_of
from coltile.interop.xgboost.raw_booster import RawBooster
from coltile.interop.xgboost.training import Training, trained_of
from coltile.interop.xgboost.trees import booster_categories, check_splits_on_codes, raw_json, warn_where_inexact
from coltile.kernels import backend_for, has_gpu
from coltile.table.batch import Batch
from coltile.types.bins import Bins

if TYPE_CHECKING:
    import xgboost

__all__ = ["Model", "dmatrix", "from_booster", "load", "train"]

ExternalMemory = bool | str | os.PathLike[str]


def _booster(text: str) -> "xgboost.Booster":
    booster: xgboost.Booster = xgb.Booster(model_file=bytearray(text.encode()))
    return booster


class Model(BaseModel):
    """An XGBoost model with its bins, from `train` or `load`."""

    _TRAINER = "xgboost"
    _REJECTED = REJECTED

    @cached_property
    def booster(self) -> "xgboost.Booster":
        """An ordinary booster with thresholds in raw units. Changing it does not change this Model."""
        return RawBooster(model_file=bytearray(raw_json(self._trained.text, self.bins).encode()))

    def _booster_has_labels(self) -> bool:
        return booster_categories(self.bins) is not None

    def _scorer(self, margin: bool, threads: int) -> Score:
        text, bins, offsets, boosters = self._trained.text, self.bins, self._trained.offsets, dict[str, Any]()
        options = {"missing": missing_position(bins), "predict_type": "margin" if margin else "value"}

        def score(batch: Batch) -> NDArray[Any]:
            if (device := xgboost_device(batch.backend)) not in boosters:
                # Threads may share it once it is in the dict, so it is set up first.
                booster = _booster(text)
                booster.set_param({"device": device, "nthread": threads})
                booster.save_config()
                boosters[device] = booster
            batch = batch.to_backend(backend_for(device))
            with batch.backend.activate():
                base = offset_values(batch, offsets) if offsets else None
                scores = boosters[device].inplace_predict(
                    positions(batch, bins), base_margin=base, validate_features=False, **options
                )
                return batch.backend.download(scores)

        return score

    def _explainer(self, threads: int) -> Score:
        booster, bins, offsets = _booster(self._trained.text), self.bins, self._trained.offsets
        booster.set_param({"nthread": threads})
        options = {"nthread": threads, "enable_categorical": True, **feature_info(bins)}

        def explain(batch: Batch) -> NDArray[Any]:
            batch = batch.to_backend(backend_for("cpu"))
            base = offset_values(batch, offsets) if offsets else None
            rows = xgb.DMatrix(float_positions(batch, bins), base_margin=base, **options)
            return booster.predict(rows, pred_contribs=True)

        return explain


def load(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote."""
    return Model.load(path)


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
    if (like := inputs_of(ref)) is None and ref is not None:
        raise ArgumentError("ref must be a matrix that dmatrix() returned")
    cache = cache_folder(external_memory)

    def build(rows: Rows, inputs: Inputs) -> Any:
        device = query_of(ds).runner(()).resources.device
        recipe = Recipe(inputs, device if has_gpu(device) else "cpu", cache, None)
        built = recipe.build(rows.reading(), ref)
        built._coltile_device = recipe.device
        return built

    matrix: xgboost.DMatrix = build_container(build, ds, label, weight, features, group, offset, classes, like)
    return matrix


def from_booster(
    booster: "xgboost.Booster", bins: Bins, *, classes: Iterable[Any] | None = None, offset: Names | None = None
) -> Model:
    """The Model of a booster that was trained on `dmatrix()`. Pass the `classes` and `offset` that it had."""
    if not isinstance(booster, xgb.Booster):
        raise ArgumentError(f"from_booster() takes an xgboost.Booster, not {type(booster).__name__}")
    bins = booster_bins(booster.feature_names or [], bins, REJECTED)
    trained = trained_of(booster, booster_inputs(bins, classes, offset), {})
    check_splits_on_codes(trained.text, bins)
    warn_where_inexact(bins)
    return Model(trained)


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
    external_memory: ExternalMemory = False,
    tracker_host: str | None = None,
    **kwargs: Any,
) -> Model:
    """Train on `features`, by default all binned columns. `params` and `kwargs` are those of `xgboost.train`.

    `evals` is a list of Datasets, or of (Dataset, name), that are raw or have the same bins. With a Client, the
    workers train together, and meet at `tracker_host`: an address of the scheduler's host, by default the one
    that the scheduler announces. Given matrices from `dmatrix()` in place of Datasets, it trains in this process.
    """
    refuse_unknown_arguments(kwargs, xgb.train, train)
    named, history, built = named_evals(evals), kwargs.pop("evals_result", None), inputs_of(ds)
    inputs = built or Inputs.of(cast(Dataset, ds), label, weight, features=features, group=group, offset=offset)
    params = checked_params(params, inputs.bins)
    check_eval_names(named)
    earlier = None
    if (model := kwargs.get("xgb_model")) is not None:
        earlier = check_continues("xgb_model", trained_by("xgboost", model), inputs)
        kwargs["xgb_model"] = _booster(earlier.text)
        kwargs["xgb_model"].set_attr(best_iteration=None, best_score=None)
    warn_where_inexact(inputs.bins)
    threads, cache = params.get("nthread", params.get("n_jobs")), cache_folder(external_memory)
    if not isinstance(ds, Dataset):
        given = {"label": label, "features": features, "weight": weight, "group": group, "offset": offset}
        inputs = shared_inputs(ds, named, objective_of(params), given, earlier)
        outcome = Training(Recipe(inputs, cast(Any, ds)._coltile_device, None, threads), params, kwargs).boost(
            ds, named
        )
    else:
        task = prepare(inputs, objective_of(params), ds, named, earlier)
        device = "cpu" if params.get("device") == "cpu" else query_of(ds).runner(()).resources.device
        training = Training(Recipe(task.inputs, device, cache, threads), params, kwargs)
        if (client := current_client()) is None:
            outcome = training.run(*task.readings())
        else:
            from coltile.interop.xgboost.cluster import train_on_cluster

            outcome = train_on_cluster(client, training, task, tracker_host)
    if history is not None:
        history.update(outcome.history)
    return Model(outcome.trained)
