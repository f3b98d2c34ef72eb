"""`coltile train`: validate a model on folds or on a second store, and save it."""

import os
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import typer

from coltile.cli.sites import Site
from coltile.cli.sources import flag_names
from coltile.cli.trainers import TRAINERS
from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError, DependencyError, DestinationExistsError, StorageError
from coltile.expr import col
from coltile.models.file import is_model_file, local_path
from coltile.models.model import Model, trained_by
from coltile.readers import open_store
from coltile.training.inputs import Inputs
from coltile.training.survey import survey
from coltile.training.task import TRAINING_SET
from coltile.types.display import aligned
from coltile.types.dtypes import LABELS, kind_of
from coltile.types.text import escaped, plural

_LEADING_FEATURES = 10
_EXPLAINED_ROWS = 1000


@dataclass(frozen=True)
class Request:
    store: str
    model: str
    overwrite: bool
    label: str
    features: Sequence[str]
    roles: Mapping[str, str | None]
    """The "weight", "group" and "offset"."""
    skip_unlabelled: bool
    trainer: str
    task: str | None
    params: Mapping[str, Any]
    rounds: int
    patience: int | None
    valid: str | None
    folds: int
    fold_key: str | None
    fold_time: str | None
    seed: int
    open_ports: bool


class _Fit(NamedTuple):
    model: Model
    rounds: int
    metric: str | None


def installed_trainer() -> str:
    for name in TRAINERS:
        with suppress(DependencyError):
            import_module(f"coltile.interop.{name}")
            return name
    raise DependencyError(
        f'this needs one of {", ".join(TRAINERS)}: run pip install ".[lightgbm]" in a checkout of coltile'
    )


def train(request: Request, site: Site) -> None:
    _check_destination(request)
    # Without the trainer's package there is no use in reading anything.
    import_module(f"coltile.interop.{request.trainer}")
    with site.connected():
        ds = _labelled(request.store, request, site)
        features = flag_names(request.features, ds.schema.names) or None
        inputs = Inputs.of(ds, request.label, features=features, **request.roles)
        valid = None if request.valid is None else _labelled(request.valid, request, site)
        training = _Training(request, inputs, ds)
        rows = ds.count()
        about = f"{plural(rows, 'row')} and {plural(len(inputs.bins), 'feature')}"
        typer.echo(f"{request.trainer}, {escaped(training.objective.name)}, on {about}")
        if valid is not None:
            fit = training.fit(ds, request.rounds, valid)
            typer.echo(f"{escaped(request.valid or '')}: {_result(fit)}")
        else:
            fit = training.fit(ds, _cross_validate(training, ds, request) if request.folds else request.rounds)
        fit.model.save(request.model)
        typer.echo(f"{escaped(request.model)}: {plural(fit.rounds, 'round')}{_classes(fit.model)}")
        typer.echo(_leading_features(fit.model, ds.slice(None, None, max(rows // _EXPLAINED_ROWS, 1))))


def _check_destination(request: Request) -> None:
    path = local_path(request.model)
    if path.is_dir():
        raise DestinationExistsError(f"{path} is a folder: the second path is the model to write, a file")
    # A script may have made an empty file to reserve the name.
    if path.exists() and path.stat().st_size and not is_model_file(path):
        raise DestinationExistsError(f"{path} exists and is not a coltile model: choose another path")
    if path.exists() and not request.overwrite:
        raise DestinationExistsError(f"{path} exists: add --overwrite, or choose another path")
    if not os.access(path.parent, os.W_OK):
        raise StorageError(f"cannot write the model to {path}: its folder is missing or read-only")


def _labelled(path: str, request: Request, site: Site) -> Dataset:
    ds, name = open_store(path, **site.options), request.label
    schema = query_of(ds).schema
    if name in schema.bins:
        raise ArgumentError(f"the label {name!r} is binned in {path}, so its values are gone: build it with --keep")
    missing = col(name).is_null()
    if kind_of(schema.type_of(name)) == "float":
        missing |= col(name) != col(name)
    if not (count := ds.filter(missing).count()):
        return ds
    if not request.skip_unlabelled:
        raise ArgumentError(
            f"the label {name!r} is missing in {plural(count, 'row')} of {path}: add --skip-unlabelled"
        )
    return ds.filter(~missing)


class _Training:
    """What all fits of one command share."""

    def __init__(self, request: Request, inputs: Inputs, ds: Dataset) -> None:
        self._request, self._features, self._trainer = request, list(inputs.bins), TRAINERS[request.trainer]
        own_objective = not self._trainer.objective_names.isdisjoint(request.params)
        if own_objective and request.task is not None:
            raise ArgumentError("--task chooses the objective, and so does a --param: leave one of them out")
        if request.open_ports and not self._trainer.spans_workers:
            raise ArgumentError(f"{request.trainer} always trains in one process: leave --open-ports out")
        task = None if own_objective else request.task or _task_of(ds, inputs)
        self._params = self._trainer.params(task, request.seed, request.params)
        self.objective = import_module(f"coltile.interop.{request.trainer}.parameters").objective_of(self._params)

    def fit(self, ds: Dataset, rounds: int, held_out: Dataset | None = None) -> _Fit:
        request, history = self._request, dict[str, Any]()
        params, options = self._trainer.stopping(None if held_out is None else request.patience)
        options |= {"open_ports": True} if request.open_ports else {}
        model: Model = import_module(f"coltile.interop.{request.trainer}").train(
            self._params | params,
            ds,
            label=request.label,
            features=self._features,
            evals=[] if held_out is None else [(held_out, "held")],
            evals_result=history,
            num_boost_round=rounds,
            **request.roles,
            **options,
        )
        if model.best_iteration is not None:
            rounds = model.best_iteration + 1 - self._trainer.first_round
        return _Fit(model, rounds, _metric_of(model.best_score, history.get("held", {})))

    def keep_choices(self, model: Model) -> None:
        """Make later fits of fewer rounds begin as this model did."""
        trained = trained_by(self._request.trainer, model)
        if trained is not None and "eta" not in self._params:
            self._params = self._trainer.chosen(trained.text) | self._params


def _metric_of(score: float | None, history: Mapping[str, Sequence[float]]) -> str | None:
    """The one that took this value. Each trainer has its own rule for which of several decides."""
    if score is None:
        return None
    return min(history, key=lambda name: min(abs(value - score) for value in history[name]), default=None)


def _task_of(ds: Dataset, inputs: Inputs) -> str:
    """Text is classes, and so are 0 and 1. Any other numbers are amounts."""
    if inputs.group is not None:
        return "ranking"
    labels = survey(inputs.select(ds, TRAINING_SET), inputs, TRAINING_SET, find_classes=True).labels
    values = None if labels is None or labels.distinct is None else set(labels.distinct.to_pylist())
    if kind_of(query_of(ds).schema.types[inputs.labels[0]]) in LABELS:
        return "binary" if values is not None and len(values) <= 2 else "multiclass"
    return "binary" if values is not None and values <= {0, 1} else "regression"


def _cross_validate(training: _Training, ds: Dataset, request: Request) -> int:
    """Prints the metric, and returns the rounds to give a model of all rows."""
    key = request.fold_key or request.roles["group"]
    if request.fold_time is not None:
        folds = ds.time_folds(request.folds, by=request.fold_time)
    else:
        # A binary objective may take chances for its label.
        chances = training.objective.soft and kind_of(query_of(ds).schema.types[request.label]) == "float"
        stratify = request.label if training.objective.classifies and not chances else None
        folds = ds.kfold(request.folds, seed=request.seed, key=key, stratify=stratify, balanced=key is not None)
    scores, rounds = [], []
    for number, (rows, held_out) in enumerate(folds, 1):
        fit = training.fit(rows, request.rounds, held_out)
        typer.echo(f"fold {number}: {_result(fit)}")
        scores += [] if fit.model.best_score is None else [fit.model.best_score]
        rounds.append(fit.rounds)
    if request.patience is not None:
        training.keep_choices(fit.model)
    if len(scores) > 1:
        typer.echo(
            f"mean: {escaped(fit.metric or '')} {np.mean(scores):.5g}, deviation {np.std(scores, ddof=1):.2g}"
        )
    return round(statistics.mean(rounds))


def _result(fit: _Fit) -> str:
    score = "no metric" if fit.model.best_score is None else f"{fit.metric} {fit.model.best_score:.5g}"
    return f"{escaped(score)} after {plural(fit.rounds, 'round')}"


def _classes(model: Model) -> str:
    if model.classes is None:
        return ""
    count = len(model.classes)
    return (
        f", for {count:,} classes" if count > 2 else escaped(f", for {model.classes[1]} against {model.classes[0]}")
    )


def _leading_features(model: Model, rows: Dataset) -> str:
    """By their mean absolute SHAP value, which means the same for every trainer."""
    sizes = np.abs(model.predict(rows, contribs=True)[..., :-1]).reshape(-1, len(model.bins)).sum(axis=0)
    shares = sorted(zip(model.bins, sizes / (sizes.sum() or 1), strict=True), key=lambda pair: -pair[1])
    lines = [[escaped(name), f"{share:.1%}"] for name, share in shares[:_LEADING_FEATURES]]
    return "\n".join(aligned([["feature", "share of the effect"], *lines]))
