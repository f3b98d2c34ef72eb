"""Train LightGBM on a Dataset's codes, and get back a model in raw units."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from coltile.dataset import Dataset
from coltile.errors import ArgumentError
from coltile.interop.lightgbm.container import REJECTED, build_dataset, dataset_params, lgb
from coltile.interop.lightgbm.trees import raw_text, warn_where_inexact, without_sizes
from coltile.interop.training.inputs import Evals, Inputs, float_positions
from coltile.interop.training.model import BaseModel, Scorer
from coltile.interop.training.model_file import Trained
from coltile.interop.training.parameters import Reserved, checked
from coltile.types.bins import Bins

if TYPE_CHECKING:
    import lightgbm

__all__ = ["Model", "dataset", "load", "train"]


class Model(BaseModel):
    """A LightGBM model with its bins, from `train` or `load`."""

    _TRAINER = "lightgbm"
    _REJECTED = REJECTED

    @cached_property
    def booster(self) -> "lightgbm.Booster":
        """An ordinary booster with thresholds in raw units. Changing it does not change this Model."""
        booster: lightgbm.Booster = lgb.Booster(model_str=raw_text(self._trained.text, self.bins))
        if self.best_iteration is not None:
            booster.best_iteration = self.best_iteration
        return booster

    def _scorer(self, margin: bool, threads: int) -> Scorer:
        booster, bins = lgb.Booster(model_str=without_sizes(self._trained.text)), self.bins
        return lambda batch: booster.predict(float_positions(batch, bins), raw_score=margin, num_threads=threads)


def load(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote."""
    return Model.load(path)


def dataset(ds: Dataset, *, label: str, weight: str | None = None) -> "lightgbm.Dataset":
    """The binned columns as a constructed `lightgbm.Dataset` that has exactly their bins. Runs two passes.

    Its values are codes less one, and NaN where missing, so a booster that `lightgbm.train` makes from it is in
    those units too. Datasets with equal bins can be each other's validation sets.
    """
    inputs = Inputs.of(ds, label, weight)
    built: lightgbm.Dataset = build_dataset(inputs.select(ds), inputs, "the Dataset")
    return built


def train(
    params: Mapping[str, Any],
    ds: Dataset,
    *,
    label: str,
    weight: str | None = None,
    evals: Evals = (),
    **kwargs: Any,
) -> Model:
    """Train in this process on the binned columns. `params` and `kwargs` are those of `lightgbm.train`.

    `evals` is a list of Datasets, or of (Dataset, name), that are raw or have the same bins.
    """
    inputs = Inputs.of(ds, label, weight)
    params, named = checked(params, _reserved(inputs.bins)), inputs.select_evals(evals)
    checked(kwargs, _RESERVED_ARGUMENTS)
    # No rows are drawn to find bins, and LightGBM refuses a new seed for a constructed Dataset.
    params = {name: value for name, value in params.items() if name not in ("data_random_seed", "data_seed")}
    if "verbose" not in params:
        # The Dataset is built quietly, and LightGBM keeps the last level that it was given.
        params.setdefault("verbosity", 1)
    warn_where_inexact(inputs.bins)
    train_set = build_dataset(inputs.select(ds), inputs, "the training set")
    valid_sets = [build_dataset(each, inputs, f"evaluation set {name!r}") for name, each in named.items()]
    for built in (train_set, *valid_sets):
        _check_classes(params, built.get_label(), label)
    booster = lgb.train(params, train_set, **{**kwargs, "valid_sets": valid_sets, "valid_names": list(named)})
    best = booster.best_iteration if booster.best_iteration > 0 else None
    return Model(Trained("lightgbm", inputs.bins, without_sizes(booster.model_to_string()), best))


def _check_classes(params: Mapping[str, Any], labels: Any, name: str) -> None:
    """LightGBM does not check: "binary" takes 1 and 2 for one class, and a multiclass metric can crash."""
    binary = any(params.get(name) == "binary" for name in _OBJECTIVE)
    classes = 2 if binary else int(params.get("num_class", params.get("num_classes", 1)))
    if classes > 1 and np.any((labels < 0) | (labels >= classes) | (labels != np.floor(labels))):
        raise ArgumentError(f"with {classes} classes, the label {name!r} must be from 0 to {classes - 1}")


_OBJECTIVE = ("objective", "objective_type", "app", "application", "loss")
_RESERVED_ARGUMENTS = (
    Reserved("early_stopping_rounds", "LightGBM takes it in params"),
    Reserved("valid_sets valid_names", "pass evals=[(ds, name)]"),
    Reserved("init_model", "LightGBM can continue a model only from raw values"),
)


def _reserved(bins: Bins) -> list[Reserved]:
    ours, fitted = dataset_params(bins), "the bins are those of fit_bins(), so choose them there"
    dense, columns = "each feature is handed over as a dense column", "name columns with select(), label and weight"
    return [
        Reserved("max_bin max_bins", fitted, (ours["max_bin"],)),
        Reserved("bin_construct_sample_cnt subsample_for_bin", fitted, (ours["bin_construct_sample_cnt"],)),
        Reserved("min_data_in_bin", fitted, (1,)),
        Reserved("use_missing", fitted, (True,)),
        Reserved("zero_as_missing feature_pre_filter", fitted, (False,)),
        Reserved("max_bin_by_feature forcedbins_filename", fitted),
        Reserved("categorical_feature categorical_features cat_feature categorical_column cat_column", fitted),
        Reserved("enable_bundle is_enable_bundle bundle", dense, (False,)),
        Reserved("is_enable_sparse is_sparse enable_sparse sparse", dense, (False,)),
        Reserved("linear_tree linear_trees", "linear leaves need raw values", (False,)),
        Reserved(
            "forcedsplits_filename forced_splits_filename forced_splits_file forced_splits fs",
            "its thresholds would be taken for codes",
        ),
        Reserved("label_column label weight_column weight ignore_column ignore_feature blacklist", columns),
        Reserved("num_machines num_machine", "LightGBM trains in one process here", (1,)),
        Reserved("machines workers nodes", "LightGBM trains in one process here"),
    ]
