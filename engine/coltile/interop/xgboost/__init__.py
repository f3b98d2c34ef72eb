"""Train XGBoost on a Dataset's codes, and get back a model in raw units."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from coltile.cluster.surroundings import current_client
from coltile.dataset import Dataset, query_of
from coltile.devices import has_gpu
from coltile.errors import ArgumentError
from coltile.interop.xgboost.booster import booster_of, check_splits_on_codes
from coltile.interop.xgboost.matrix import (
    RELEASE,
    Recipe,
    cache_folder,
    xgb,
)
from coltile.interop.xgboost.parameters import (
    check_eval_names,
    check_metrics,
    checked_params,
    hindrance,
    objective_of,
    refuse_idle,
)
from coltile.interop.xgboost.training import Training, refuse_stopped_dart, trained_of
from coltile.models.model import Model, opened, trained_by
from coltile.models.names import with_offsets
from coltile.training.containers import (
    booster_inputs,
    build_container,
    fitting_its_outputs,
    inputs_of,
    shared_inputs,
)
from coltile.training.inputs import (
    Evals,
    Inputs,
    Names,
    named_evals,
    watched_last,
)
from coltile.training.memory import check_fits_here
from coltile.training.parameters import refuse_unknown_arguments
from coltile.training.placement import training_workers
from coltile.training.survey import Rows
from coltile.training.task import Outcome, Task, check_continues, prepare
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

    matrix: xgboost.DMatrix = build_container(build, ds, label, weight, features, group, offset, classes, ref)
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
    external_memory: ExternalMemory = False,
    open_ports: bool = False,
    tracker_host: str | None = None,
    **kwargs: Any,
) -> Model:
    """Train on `features`, by default all binned columns. `params` and `kwargs` are those of `xgboost.train`.

    `evals` is a list of Datasets, or of (Dataset, name), that are raw or have the same bins. With a Client, the
    workers train together, and meet at `tracker_host`: an address of the scheduler's host, by default the one
    that the scheduler announces. They then listen on every interface, so on a cluster that keeps to loopback or
    has TLS it trains in this process, unless `open_ports` is true. So it does given matrices from `dmatrix()`.
    """
    refuse_unknown_arguments(kwargs, xgb.train, train)
    named, history, built = named_evals(evals), kwargs.pop("evals_result", None), inputs_of(ds)
    inputs = built or Inputs.of(cast(Dataset, ds), label, weight, features=features, group=group, offset=offset)
    params = checked_params(params, inputs.bins)
    check_eval_names(named)
    if named:
        check_metrics(params)
    stoppers = [each for each in kwargs.get("callbacks") or () if isinstance(each, xgb.callback.EarlyStopping)]
    if stoppers or kwargs.get("early_stopping_rounds"):
        named = watched_last(named, ds)
    earlier = None
    if (model := kwargs.get("xgb_model")) is not None:
        earlier = check_continues("xgb_model", trained_by("xgboost", model), inputs)
        kwargs["xgb_model"] = _continued(earlier.text, params)
    threads, cache = params.get("nthread", params.get("n_jobs")), cache_folder(external_memory)
    if not isinstance(ds, Dataset):
        given = {"label": label, "features": features, "weight": weight, "group": group, "offset": offset}
        inputs = shared_inputs(ds, named, objective_of(params), given, earlier)
        refuse_idle(params, kwargs, inputs)
        if cache is not None:
            raise ArgumentError("external_memory cannot change a matrix that is built: pass it to dmatrix()")
        recipe = Recipe(inputs, cast(Any, ds)._coltile_device, None, threads)
        outcome = Training(recipe, params, kwargs).boost(ds, named)
    else:
        task = prepare(inputs, objective_of(params), ds, named, earlier)
        refuse_idle(params, kwargs, task.inputs)
        device = "cpu" if params.get("device") == "cpu" else query_of(ds).runner(()).resources.device
        training = Training(Recipe(task.inputs, device, cache, threads), params, kwargs)
        outcome = _run(training, task, open_ports, tracker_host)
    if history is not None:
        history.update(outcome.history)
    return Model(outcome.trained)


def _run(training: Training, task: Task, open_ports: bool, tracker_host: str | None) -> Outcome:
    client, recipe = current_client(), training.recipe
    obstacle = hindrance(training.params, task.inputs)
    if workers := training_workers(client, "XGBoost", obstacle, open_ports, listens_everywhere=True):
        from coltile.interop.xgboost.cluster import train_on_cluster

        return train_on_cluster(client, workers, training, task, tracker_host)
    if client is not None and not has_gpu(recipe.device):
        recipe = replace(recipe, device="cpu")
    check_fits_here(recipe.footprint(task.outputs), task.sets)
    return replace(training, recipe=recipe).run(*task.readings())


def _continued(text: str, params: Mapping[str, Any]) -> "xgboost.Booster":
    booster: xgboost.Booster = booster_of(text)
    booster.set_attr(best_iteration=None, best_score=None)
    kind = json.loads(booster.save_config())["learner"]["gradient_booster"]["name"]
    if params.get("booster", kind) != kind and RELEASE < (3, 3):
        raise ArgumentError(
            f"xgb_model has booster={kind!r}, and XGBoost cannot turn it into another: keep to that"
        )
    return booster
