"""Train XGBoost on a Dataset's codes, and get back a model in raw units."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from coltile.cluster.query import current_client
from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError
from coltile.interop.training.inputs import Evals, Inputs, missing_position, positions, require_rows
from coltile.interop.training.model import BaseModel, Scorer
from coltile.interop.training.parameters import Reserved, checked
from coltile.interop.xgboost.matrix import REJECTED, Read, Recipe, cache_folder, max_bin, xgb, xgboost_device
from coltile.interop.xgboost.training import Training
from coltile.interop.xgboost.trees import raw_json, warn_where_inexact
from coltile.jobs.hold import stream
from coltile.kernels import has_gpu
from coltile.table.batch import Batch
from coltile.types.bins import Bins

if TYPE_CHECKING:
    import xgboost

__all__ = ["Model", "dmatrix", "load", "train"]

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
        return _booster(raw_json(self._trained.text, self.bins))

    def _scorer(self, margin: bool, threads: int) -> Scorer:
        text, bins, boosters = self._trained.text, self.bins, dict[str, Any]()
        options = {"missing": missing_position(bins), "predict_type": "margin" if margin else "value"}

        def score(batch: Batch) -> NDArray[Any]:
            if (device := xgboost_device(batch.backend)) not in boosters:
                # Threads may share it once it is in the dict, so it is set up first.
                booster = _booster(text)
                booster.set_param({"device": device, "nthread": threads})
                booster.save_config()
                boosters[device] = booster
            with batch.backend.activate():
                scores = boosters[device].inplace_predict(
                    positions(batch, bins), validate_features=False, **options
                )
                return batch.backend.download(scores)

        return score


def load(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote."""
    return Model.load(path)


_bins_of: WeakKeyDictionary[Any, Bins] = WeakKeyDictionary()


def dmatrix(
    ds: Dataset,
    *,
    label: str,
    weight: str | None = None,
    ref: "xgboost.DMatrix | None" = None,
    external_memory: ExternalMemory = False,
) -> "xgboost.DMatrix":
    """The binned columns as a `QuantileDMatrix` in this process that has exactly their bins. Runs a job.

    Its values are codes less one, so a booster that `xgboost.train` makes from it is in those units too. For
    an evaluation matrix, pass the training matrix as `ref`. With `external_memory`, which is True or a folder,
    it is an `ExtMemQuantileDMatrix`.
    """
    if ref is not None and (not isinstance(ref, xgb.DMatrix) or ref not in _bins_of):
        raise ArgumentError("ref must be a matrix that dmatrix() returned")
    inputs = Inputs.of(ds, label, weight, None if ref is None else _bins_of[ref])
    ds = inputs.select(ds)
    device = query_of(ds).runner().resources.device
    recipe = Recipe(inputs, device if has_gpu(device) else "cpu", cache_folder(external_memory), None)
    matrix: xgboost.DMatrix = recipe.build(_reader(ds), ref)
    require_rows(matrix.num_row(), "the Dataset")
    _bins_of[matrix] = inputs.bins
    return matrix


def train(
    params: Mapping[str, Any],
    ds: Dataset,
    *,
    label: str,
    weight: str | None = None,
    evals: Evals = (),
    external_memory: ExternalMemory = False,
    tracker_host: str | None = None,
    **kwargs: Any,
) -> Model:
    """Train on the binned columns. `params` and `kwargs` are those of `xgboost.train`.

    `evals` is a list of Datasets, or of (Dataset, name), that are raw or have the same bins. With a Client, the
    workers train together, and meet at `tracker_host`: an address of the scheduler's host, by default the one
    that the scheduler announces.
    """
    inputs = Inputs.of(ds, label, weight)
    params = checked(params, _reserved(inputs.bins)) | {"tree_method": "hist", "max_bin": max_bin(inputs.bins)}
    ds, named, history = inputs.select(ds), inputs.select_evals(evals), kwargs.pop("evals_result", None)
    _check_task(params, named)
    if (earlier := kwargs.get("xgb_model")) is not None:
        kwargs["xgb_model"] = _continued(earlier, inputs.bins)
    warn_where_inexact(inputs.bins)
    device = "cpu" if params.get("device") == "cpu" else query_of(ds).runner().resources.device
    recipe = Recipe(inputs, device, cache_folder(external_memory), params.get("nthread", params.get("n_jobs")))
    training = Training(recipe, params, kwargs)
    if (client := current_client()) is None:
        outcome = training.run(_reader(ds), {name: _reader(each) for name, each in named.items()})
    else:
        from coltile.interop.xgboost.cluster import train_on_cluster

        outcome = train_on_cluster(client, training, ds, named, tracker_host)
    if history is not None:
        history.update(outcome.history)
    return Model(outcome.trained)


def _check_task(params: Mapping[str, Any], evals: Iterable[str]) -> None:
    if str(objective := params.get("objective")).startswith("rank:"):
        raise ArgumentError(f"objective={objective!r} cannot be used: without groups, all rows would be one query")
    for name in evals:
        # XGBoost prints its scores as "name-metric:value" and parses that text.
        if not re.fullmatch(r"[^\s:-]+", name):
            raise ArgumentError(f"XGBoost cannot call an evaluation set {name!r}: use no space, colon or hyphen")


def _reader(ds: Dataset) -> Read:
    # One runner for all passes, so that a counting pass is not repeated.
    return partial(stream, query_of(ds).runner())


def _continued(model: object, bins: Bins) -> "xgboost.Booster":
    if not isinstance(model, Model) or list(model.bins.items()) != list(bins.items()):
        raise ArgumentError("xgb_model must be a Model with the same features and bins: a booster is in raw units")
    booster = _booster(model._trained.text)
    booster.set_attr(best_iteration=None, best_score=None)
    return booster


def _reserved(bins: Bins) -> list[Reserved]:
    histograms = "only XGBoost's hist method trains on given bins"
    return [
        Reserved("max_bin", "the bins are those of fit_bins(), so choose them there", (max_bin(bins),)),
        Reserved("tree_method", histograms, ("hist", "auto")),
        Reserved("updater", histograms),
        Reserved("process_type", histograms, ("default",)),
        Reserved("booster", "a linear model needs raw values", ("gbtree", "dart")),
    ]
