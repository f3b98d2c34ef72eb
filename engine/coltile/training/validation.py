"""Cross-validation with any trainer: its folds, their models and scores, and out-of-fold predictions."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError
from coltile.expr import bind, col
from coltile.models.model import Model, trained_of
from coltile.models.preparation import Preparation
from coltile.plan.scoring import prediction_names
from coltile.plan.splits.out_of_fold import out_of_fold
from coltile.training import builtin
from coltile.training.features import Columns, chosen_inputs, replaced_labels, without_those_of_bins
from coltile.training.inputs import Inputs, Names, require_dataset
from coltile.training.scoring import SAME_STEPS, with_features
from coltile.training.task import Objective, check_objective, same_classes
from coltile.types.bins import Bins
from coltile.types.display import Displayed, Summary
from coltile.types.dtypes import STRINGS, kind_of
from coltile.types.lineage import Recipe
from coltile.types.schema import as_names
from coltile.types.text import plural, printable

Pair = tuple[Dataset, Dataset]

_TEST = "test"
_TRAINERS = (builtin.__name__, *(f"coltile.interop.{name}" for name in ("catboost", "lightgbm", "xgboost")))
"""The modules that have `train` and `objective_of`."""
_OF_ONE_TRAINING = {
    "evals": "each fold is measured on its test rows",
    "evals_result": "each of its models can plot its learning curve",
    "checkpoint": "the folds cannot share one file",
}
_CATBOOST_STOPS = ("early_stopping_rounds", "od_pval", "od_type", "od_wait", "use_best_model")


class Fit(NamedTuple):
    """A model, and how it did on rows that were held out."""

    model: Model
    metric: str | None
    score: float


class CrossValidation(Displayed):
    """What `cv` found."""

    def __init__(self, ds: Dataset, tests: Sequence[Dataset], fits: Sequence[Fit]) -> None:
        self._ds, self._tests, self._fits = ds, tests, fits

    @property
    def models(self) -> list[Model]:
        """Each fold's."""
        return [fit.model for fit in self._fits]

    @property
    def scores(self) -> list[float]:
        """Each fold's first metric on its test rows."""
        return [fit.score for fit in self._fits]

    @cached_property
    def predictions(self) -> Dataset:
        """The rows that `cv` was given, in order, each with the `prediction` of the fold that tests it, or null.

        It is lazy. Several outputs are named as by `with_predictions`.
        """
        query, (first, *others) = query_of(self._ds), self.models
        if not all(same_classes(trained_of(first).classes, trained_of(each).classes) for each in others):
            raise ArgumentError("the folds have different classes, so their predictions share no columns")
        scorers = [model._scorer_for(query.schema, False) for model in self.models]
        tests, names = (
            [query_of(test).plan for test in self._tests],
            prediction_names(first, scorers[0], "prediction"),
        )
        if (plan := out_of_fold(query.plan, tests, scorers, names)) is None:
            raise ArgumentError(
                "nothing tells where these folds' test rows lie in the Dataset: cut them from that very Dataset "
                "with kfold(), time_folds() or filter(), or before it is filtered with take() or slice(), "
                "or score each with test.with_predictions(model)"
            )
        return Dataset(replace(query, plan=plan))

    def _summary(self) -> Summary:
        metric, scores = self._fits[0].metric or "score", self.scores
        title = (
            f"CrossValidation of {plural(len(scores), 'fold')}: {printable(metric)} {statistics.fmean(scores):.5g}"
        )
        if len(scores) > 1 and all(map(math.isfinite, scores)):
            title += f" ± {statistics.stdev(scores):.2g}"
        header, rows = ["fold", metric], [[number, f"{score:.5g}"] for number, score in enumerate(scores, 1)]
        if any(model.best_iteration is not None for model in self.models):
            title += ", which is flattered, as early stopping watched the test rows"
            header.append("best_iteration")
            rows = [[*row, model.best_iteration] for row, model in zip(rows, self.models, strict=True)]
        return Summary(title, header, rows, len(rows))


def cv(
    params: Mapping[str, Any],
    ds: Dataset,
    *,
    label: Names,
    folds: int | Iterable[Pair] = 5,
    key: str | None = None,
    time: str | None = None,
    gap: Any = None,
    seed: int = 0,
    train: Callable[..., Model] = builtin.train,
    **kwargs: Any,
) -> CrossValidation:
    """Train a model on each fold, and measure it on the fold's test rows. `kwargs` go to `train`, of any trainer.

    Bins are fitted once, and rows without a label are left out. The folds spread classes evenly, and keep rows with
    the same `key`, or else the same `group`, together. With `time`, each tests on rows that come more than `gap`
    after those that it trains on. `folds` may also be a list of (train, test).
    """
    if not isinstance(params, Mapping) or not callable(train):
        raise ArgumentError("cv() takes a dict of parameters and then the Dataset, and as train= a trainer's train")
    require_dataset(ds, "the data")
    if unwanted := [name for name in _OF_ONE_TRAINING if kwargs.get(name) not in (None, (), [])]:
        raise ArgumentError(f"cv() takes no {unwanted[0]}, as {_OF_ONE_TRAINING[unwanted[0]]}: leave it out")
    earlier = next((trained_of(each) for each in kwargs.values() if isinstance(each, Model)), None)
    if earlier is not None:
        ds = with_features(ds, Preparation(earlier.recipes, SAME_STEPS), labels=earlier.labels)
    columns = Columns(label, *(kwargs.get(name) for name in Columns._fields[1:]))
    roles, module = columns.with_bins(Bins({})), getattr(train, "func", train).__module__
    roles.check_targets(query_of(ds).schema)
    query_of(ds).schema.select(() if columns.features is None else as_names(columns.features))
    objective = _objective(module, without_those_of_bins(params), roles)
    if isinstance(folds, Iterable):
        labels = replaced_labels(ds, *roles.labels, roles.weight)
        folds = [_prepared(pair, Preparation({}), labels) for pair in _given_pairs(folds)]
    pairs = fold_pairs(ds, roles, objective, folds, key, time, gap, seed)
    inputs, params = chosen_inputs(_labelled(ds, roles), columns, params, earlier)
    pairs = [_prepared(pair, Preparation(inputs.recipes, f"for the folds, {SAME_STEPS}")) for pair in pairs]
    options = {**kwargs, "label": label, "features": list(inputs.bins)}
    if module == "coltile.interop.xgboost":
        options = {"verbose_eval": False} | options
    if module == "coltile.interop.catboost" and all({**params, **kwargs}.get(n) is None for n in _CATBOOST_STOPS):
        # Left to itself, CatBoost ends a model with the round that is best on the test rows.
        params["use_best_model"] = False

    def fit(rows: Dataset, test: Dataset) -> Fit:
        history: dict[str, Any] = {}
        watching = {"evals": [(test.bin(inputs.bins), _TEST)], "evals_result": history}
        model = train(dict(params), rows.bin(inputs.bins), **options | watching)
        return _first_metric(model, history.get(_TEST, {}))

    return CrossValidation(ds, [test for _, test in pairs], [fit(*pair) for pair in pairs])


def _prepared(pair: Pair, preparation: Preparation, labels: Mapping[str, Recipe] | None = None) -> Pair:
    """Folds that are given may have been cut from the source's rows."""
    rows, test = (with_features(each, preparation, labels=labels) for each in pair)
    return rows, test


def _objective(module: str, params: Mapping[str, Any], roles: Inputs) -> Objective | None:
    """None for a user's own function that trains. What can be refused without the rows is."""
    if module not in _TRAINERS:
        return None
    objective: Objective = import_module(module).objective_of(params)
    check_objective(roles, objective)
    if module == builtin.__name__:
        builtin.check_metrics(params, roles.group is not None)
    return objective


def fold_pairs(
    ds: Dataset,
    roles: Inputs,
    objective: Objective | None,
    folds: int | Iterable[Pair],
    key: str | None = None,
    time: str | None = None,
    gap: Any = None,
    seed: int = 0,
) -> list[Pair]:
    """Each fold's training and test rows that have a label. An empty one is refused."""
    if (key is not None and time is not None) or (gap is not None and time is None):
        raise ArgumentError("folds go either by key, or by time with any gap: leave the others out")
    if isinstance(folds, Iterable):
        if key is not None or time is not None:
            raise ArgumentError("key and time are for making folds, and these are made already: leave them out")
        pairs = [(_labelled(rows, roles), _labelled(test, roles)) for rows, test in _given_pairs(folds)]
    elif time is not None:
        pairs = _labelled(ds, roles).time_folds(folds, by=time, gap=gap)
    else:
        pairs = _random_pairs(ds, roles, _strata(ds, roles, objective), folds, key or roles.group, seed)
    for number, (rows, test) in enumerate(pairs, 1):
        if not test.count() or (isinstance(folds, Iterable) and not rows.count()):
            raise ArgumentError(
                f"fold {number} of {len(pairs)} has no rows with a label to "
                f"{'train' if test.count() else 'test'} on: take fewer folds, or other ones"
            )
    return pairs


def _given_pairs(folds: Iterable[Any]) -> list[Pair]:
    pairs: list[Any] = [tuple(pair) if isinstance(pair, list | tuple) else () for pair in folds]
    if not pairs or not all(len(pair) == 2 and all(isinstance(each, Dataset) for each in pair) for pair in pairs):
        raise ArgumentError("folds must be a number, or a list of (train, test) Datasets such as kfold() gives")
    return pairs


def _random_pairs(ds: Dataset, roles: Inputs, strata: str | None, k: int, key: str | None, seed: int) -> list[Pair]:
    if key is not None:
        return _labelled(ds, roles).kfold(k, seed=seed, key=key, stratify=strata, balanced=True)
    # Cut from all rows, so that the predictions can have each row's rank in its class, and so its fold.
    pairs = ds.kfold(k, seed=seed, stratify=strata)
    if len(roles.labels) > 1 or not ds.filter(missing := col(roles.labels[0]).is_null()).count():
        return pairs
    return [(rows.filter(~missing), test.filter(~missing)) for rows, test in pairs]


def _strata(ds: Dataset, roles: Inputs, objective: Objective | None) -> str | None:
    """The label, if it has classes. A binary objective may take chances for it."""
    kind = kind_of(bind(col(roles.labels[0]), query_of(ds).schema).type)
    if objective is None:
        has_classes = kind in ("bool", *STRINGS)
    else:
        has_classes = objective.classifies and not (objective.soft and kind == "float" and _has_chances(ds, roles))
    return roles.labels[0] if has_classes and len(roles.labels) == 1 else None


def _has_chances(ds: Dataset, roles: Inputs) -> bool:
    return ds.filter((col(roles.labels[0]) > 0) & (col(roles.labels[0]) < 1)).count() > 0


def _labelled(ds: Dataset, roles: Inputs) -> Dataset:
    """A row that lacks one of several labels is left for the trainer to refuse."""
    return ds if len(roles.labels) > 1 else ds.filter(~col(roles.labels[0]).is_null())


def deciding_metric(model: Model, history: Mapping[str, Sequence[float]]) -> Fit:
    """The one that took the value of `best_score`. Each trainer has its own rule for which of several that is."""
    if (score := model.best_score) is None or not history:
        return Fit(model, None, math.nan)
    return Fit(model, min(history, key=lambda name: min(abs(value - score) for value in history[name])), score)


def _first_metric(model: Model, history: Mapping[str, Sequence[float]]) -> Fit:
    """Only in XGBoost is that not the deciding one."""
    fit = deciding_metric(model, history)
    if trained_of(model).trainer != "xgboost" or fit.metric is None:
        return fit
    deciding, (first, values) = history[fit.metric], next(iter(history.items()))
    # The rounds of a model that was continued are not in the history.
    best = min(range(len(deciding)), key=lambda place: abs(deciding[place] - fit.score))
    return Fit(model, first, float(values[-1 if model.best_iteration is None else best]))
