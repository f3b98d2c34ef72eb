"""Train LightGBM on a Dataset's codes, and get back a model in raw units."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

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
    header_of,
    hindrance,
    objective_of,
    on_workers,
    refuse_idle,
    setting,
)
from coltile.models.file import Trained
from coltile.models.formats import with_offsets, without_offsets
from coltile.models.formats.lightgbm import Text, check_continuable
from coltile.models.model import Model, opened
from coltile.table.column_store import ColumnStore
from coltile.training.features import Columns
from coltile.training.inputs import Evals, Inputs, Names, require_one_label
from coltile.training.parameters import check_arguments
from coltile.training.placement import check_fits_here, training_workers
from coltile.training.rows import Reading, Rows
from coltile.training.task import Objective, Task
from coltile.training.trainer import Trainer, booster_inputs, build_container, fitting_its_outputs
from coltile.types.bins import Bins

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
    require_one_label(label, "LightGBM")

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
    trained = _trained_of(booster, booster_inputs(booster.feature_name(), "lightgbm", bins, classes, offset))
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
    check_arguments(kwargs, lgb.train, train, RESERVED_ARGUMENTS)
    require_one_label(label, "LightGBM")
    columns = Columns(label, features, weight, group, offset)
    return LightGBM(params, kwargs, open_ports).train(ds, columns, evals, evals_result)


@dataclass(frozen=True)
class LightGBM(Trainer):
    NAME = "lightgbm"
    open_ports: bool

    @property
    def objective(self) -> Objective:
        return objective_of(self.params)

    def checked(self, inputs: Inputs, evals: Collection[str]) -> Self:
        params = checked_params(self.params, self.options, inputs.bins)
        refuse_idle(params, inputs)
        if evals and self.stops_early(evals) and boosting_of(params) == "dart":
            raise ArgumentError("LightGBM's dart has no early stopping: choose the number of rounds yourself")
        if self.earlier is not None:
            check_continuable(self.earlier.text, header_of(params))
        if boosting_of(params) == "rf" and (inputs.offsets or self.earlier):
            raise ArgumentError(
                "a random forest averages its trees, so it can have neither an offset nor an init_model"
            )
        return replace(self, params=params)

    def stops_early(self, evals: Collection[str]) -> bool:
        patience = [getattr(callback, "stopping_rounds", 0) for callback in self.options.get("callbacks") or ()]
        return max(int(setting(self.params, "early_stopping_round", 0)), *patience, 0) > 0

    def run(self, task: Task) -> Trained:
        client: Any = current_client() if on_workers(self.params) else None
        if workers := training_workers(client, "LightGBM", hindrance(self.params), self.open_ports):
            from coltile.interop.lightgbm.cluster import train_on_cluster

            return train_on_cluster(client, workers, self, task)
        check_fits_here(footprint(task.inputs.bins, task.outputs), task.sets)
        return self.boost(task.inputs, *self.build(task.inputs, *task.readings()))

    def run_on(self, inputs: Inputs, container: Any, evals: Mapping[str, Any]) -> Trained:
        if self.earlier is not None:
            raise ArgumentError("init_model has to score the rows, which a container cannot give: pass the Dataset")
        return self.boost(inputs, container, evals)

    def build(self, inputs: Inputs, train: Reading, evals: Mapping[str, Reading]) -> tuple[Any, dict[str, Any]]:
        """LightGBM would need raw rows to continue a model, so it is given that model's margins to start from."""
        start = None if self.earlier is None else partial(_margins, Model(self.earlier))
        built = build_dataset(train, inputs, start)
        return built, {name: build_dataset(each, inputs, start) for name, each in evals.items()}

    def boost(self, inputs: Inputs, train_set: Any, evals: Mapping[str, Any]) -> Trained:
        params, history, classes = dict(self.params), dict[str, Any](), inputs.classes
        if classes is not None and objective_of(params).kind == "multiclass" and not setting(params, "num_class"):
            params["num_class"] = len(classes.points)
        options = {**self.options, "valid_sets": list(evals.values()), "valid_names": list(evals)}
        ours = [lgb.record_evaluation(history), *map(_WatchOnly, list(evals)[-1:])]
        options |= {"callbacks": [*(options.get("callbacks") or ()), *ours], "keep_training_booster": True}
        booster = lgb.train(params, train_set, **options)
        trained = replace(_trained_of(booster, inputs, booster.current_iteration()), history=history)
        return trained if self.earlier is None else _after(self.earlier, trained)


def _margins(model: Model, batch: Batch) -> NDArray[np.float64]:
    return np.asarray(model.predict(ColumnStore(batch), margin=True, prepared=True), np.float64)


@dataclass(eq=False)
class _WatchOnly:
    """A callback that hides all other sets from early stopping, which would let any of them end the training."""

    name: str
    order: int = 29
    """Logging and recording have come by then, and early stopping is at 30."""

    def __call__(self, env: Any) -> None:
        env.evaluation_result_list[:] = [each for each in env.evaluation_result_list if each[0] == self.name]


def _trained_of(booster: Any, inputs: Inputs, rounds: int | None = None) -> Trained:
    """The text ends with the best round. `rounds` is how many were trained, if that is known."""
    best = booster.best_iteration if booster.best_iteration > 0 else None
    scores = [float(next(iter(metrics.values()))) for metrics in booster.best_score.values() if metrics]
    text, score = without_offsets(_text_of(booster)), scores[-1] if scores else None
    if best not in (None, rounds) and "\n[boosting: dart]\n" in text:
        raise ArgumentError(
            f"later rounds of dart have reweighed the trees of round {best}: train for just so many"
        )
    return Trained("lightgbm", inputs.bins, text, best, score, inputs.classes, inputs.offsets)


def _after(earlier: Trained, later: Trained) -> Trained:
    # LightGBM counts the features' importances again as it writes the model.
    head, trees, tail = Text.of(later.text)
    booster = lgb.Booster(model_str=str(Text(head, Text.of(earlier.text).trees + trees, tail)))
    best = None if later.best_iteration is None else booster.current_iteration()
    return replace(later, text=_text_of(booster), best_iteration=best)


def _text_of(booster: Any) -> str:
    return str(Text.of(booster.model_to_string()))
