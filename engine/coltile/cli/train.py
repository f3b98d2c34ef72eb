"""`coltile train`: say the flags to a trainer, validate its model on folds or on a second store, and save it."""

import json
import os
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
import typer

from coltile.cli.commands import Train
from coltile.cli.opening import connected, flag_names
from coltile.cli.score import kept_columns
from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError, DestinationExistsError, StorageError
from coltile.expr import col
from coltile.io.filesystem import Location
from coltile.io.parquet.writing import ParquetFolder
from coltile.models.file import is_model_file, local_path
from coltile.models.formats import count_rounds
from coltile.models.formats.lightgbm import gains
from coltile.models.model import Model, trained_of
from coltile.readers import open_store
from coltile.training.features import Columns, chosen_inputs
from coltile.training.inputs import Inputs
from coltile.training.parameters import Reserved, checked
from coltile.training.rows import checked_rows
from coltile.training.task import TRAINING_SET
from coltile.training.validation import CrossValidation, Fit, deciding_metric, fold_pairs
from coltile.types.bins import Bins
from coltile.types.display import aligned
from coltile.types.dtypes import STRINGS, kind_of
from coltile.types.text import escaped, plural, printable

Options = dict[str, Any]

_OF_FLAGS = {
    "--rounds": "iterations max_iter n_estimators n_iter nrounds num_boost_round num_iteration num_iterations "
    "num_round num_rounds num_tree num_trees",
    "--early-stop": "early_stopping early_stopping_round early_stopping_rounds n_iter_no_change od_pval od_type "
    "od_wait use_best_model",
}
"""Parameters that would act behind the back of a flag."""
_LEADING_FEATURES = 10
_EXPLAINED_ROWS = 1000


@dataclass(frozen=True)
class Trainer:
    module: str
    """It has `train` and `objective_of`."""
    tasks: Mapping[str, tuple[str, str]]
    """Each task's objective and metric."""
    metric: str
    """The names of this parameter, with spaces between them. So too for the next three."""
    objective: str
    seed: str
    quiet: tuple[str, Any]
    """With the value that silences the trainer."""
    stopping: Callable[[int | None], tuple[Options, Options]]
    """The parameters, and the arguments of `train`, that stop after so many rounds without a gain, or never."""
    ranking_depth: str | None = None
    """The parameter that says how many rows of a query count, where the metric's name does not."""
    opens_ports: bool = True
    chosen: Callable[[str], Options] = lambda text: {}
    """From a saved model, the parameters that the trainer chose by the number of rounds."""

    def params(self, task: str | None, seed: int, given: Mapping[str, Any]) -> Options:
        """Those that were given, and ours where those have it under none of its names."""
        checked(given, [Reserved(names, f"pass {flag}") for flag, names in _OF_FLAGS.items()])
        checked(
            given, [Reserved(self.seed, "--seed sets it too, so leave one of them out", (seed,), unless=not seed)]
        )
        ours = [(self.seed, seed), self.quiet]
        if task is not None:
            ours += zip((self.objective, self.metric), self.tasks[task], strict=True)
        if task == "ranking" and self.ranking_depth is not None:
            ours.append((self.ranking_depth, 10))
        defaults = {names.split()[0]: value for names, value in ours if given.keys().isdisjoint(names.split())}
        return defaults | dict(given)


def _catboost_rate(text: str) -> Options:
    return {"learning_rate": json.loads(text)["model_info"]["params"]["boosting_options"]["learning_rate"]}


_LIGHTGBM = Trainer(
    module="coltile.interop.lightgbm",
    tasks={
        "binary": ("binary", "auc"),
        "multiclass": ("multiclass", "multi_logloss"),
        "regression": ("regression", "rmse"),
        "ranking": ("lambdarank", "ndcg"),
    },
    metric="metric metrics metric_types",
    objective="objective objective_type app application loss",
    seed="seed random_seed random_state",
    quiet=("verbosity verbose", -1),
    stopping=lambda patience: ({"early_stopping_round": patience, "first_metric_only": True}, {}),
    ranking_depth="eval_at ndcg_eval_at ndcg_at map_eval_at map_at",
)
TRAINERS = {
    "coltile": replace(
        _LIGHTGBM, module="coltile.training.builtin", quiet=("verbosity verbose", 1), opens_ports=False
    ),
    "xgboost": Trainer(
        module="coltile.interop.xgboost",
        tasks={
            "binary": ("binary:logistic", "auc"),
            "multiclass": ("multi:softprob", "mlogloss"),
            "regression": ("reg:squarederror", "rmse"),
            "ranking": ("rank:ndcg", "ndcg@10"),
        },
        metric="eval_metric",
        objective="objective",
        seed="seed random_state",
        quiet=("verbosity", 1),
        stopping=lambda patience: ({}, {"early_stopping_rounds": patience, "verbose_eval": False}),
    ),
    "lightgbm": _LIGHTGBM,
    "catboost": Trainer(
        module="coltile.interop.catboost",
        tasks={
            "binary": ("Logloss", "AUC"),
            "multiclass": ("MultiClass", "MultiClass"),
            "regression": ("RMSE", "RMSE"),
            "ranking": ("YetiRank", "NDCG:top=10"),
        },
        metric="eval_metric",
        objective="loss_function objective",
        seed="random_seed random_state",
        quiet=("logging_level verbose silent", "Silent"),
        stopping=lambda patience: ({"use_best_model": patience is not None}, {"early_stopping_rounds": patience}),
        opens_ports=False,
        chosen=_catboost_rate,
    ),
}


def train(flags: Train) -> None:
    _check_destination(flags)
    # Without the trainer's package there is no use in reading anything.
    import_module(TRAINERS[flags.trainer].module)
    with connected(flags):
        all_rows, ds = _opened(flags.store, flags)
        features = flag_names(flags.features, ds.schema.names) or None
        columns = Columns(flags.label, features, flags.weight, flags.group, flags.offset)
        inputs, params = chosen_inputs(ds, columns, flags.given)
        valid = None if flags.valid is None else _opened(flags.valid, flags)[1]
        ds = ds.bin(inputs.bins)
        training = _Training(flags, params, inputs, ds)
        rows = ds.count()
        about = f"{plural(rows, 'row')} and {plural(len(inputs.bins), 'feature')}"
        typer.echo(f"{flags.trainer}, {escaped(training.objective.name)}, on {about}")
        if valid is not None:
            fit = training.fit(ds, flags.rounds, valid)
            typer.echo(f"{escaped(flags.valid or '')}: {_result(fit)}")
        elif flags.fold_count:
            fit = training.fit(ds, _cross_validate(training, all_rows, inputs, flags))
        else:
            fit = training.fit(ds, flags.rounds)
        (model := fit.model).save(flags.model)
        typer.echo(f"{escaped(flags.model)}: {_rounds(model)}{_classes(model)}")
        typer.echo(_leading_features(model, ds.slice(None, None, max(rows // _EXPLAINED_ROWS, 1))))


def _check_destination(flags: Train) -> None:
    path = local_path(flags.model)
    if path.is_dir():
        raise DestinationExistsError(f"{path} is a folder: the second path is the model to write, a file")
    # A script may have made an empty file to reserve the name.
    if path.exists() and path.stat().st_size and not is_model_file(path):
        raise DestinationExistsError(f"{path} exists and is not a coltile model: choose another path")
    if path.exists() and not flags.overwrite:
        raise DestinationExistsError(f"{path} exists: add --overwrite, or choose another path")
    if not os.access(path.parent, os.W_OK):
        raise StorageError(f"cannot write the model to {path}: its folder is missing or read-only")
    if flags.predictions is not None:
        # Making it checks the destination.
        ParquetFolder(Location.of(flags.predictions), _mode(flags))


def _mode(flags: Train) -> str:
    return "overwrite" if flags.overwrite else "create"


def _opened(path: str, flags: Train) -> tuple[Dataset, Dataset]:
    """All rows of a store, and those that have a label."""
    ds, name = open_store(path, **flags.options), flags.label
    if name in query_of(ds).schema.bins:
        try:
            ds = ds.with_columns(**{name: col(name)})
        except ArgumentError:
            raise ArgumentError(
                f"the label {name!r} is binned in {path}, and its codes hide its values: build it with --keep"
            ) from None
    missing = col(name).is_null()
    if not (count := ds.filter(missing).count()):
        return ds, ds
    if not flags.skip_unlabelled:
        raise ArgumentError(
            f"the label {name!r} is missing in {plural(count, 'row')} of {path}: add --skip-unlabelled"
        )
    return ds, ds.filter(~missing)


class _Training:
    """What all fits of one command share."""

    def __init__(self, flags: Train, params: Mapping[str, Any], inputs: Inputs, ds: Dataset) -> None:
        self._flags, self._features, self._trainer = flags, list(inputs.bins), TRAINERS[flags.trainer]
        own_objective = not params.keys().isdisjoint(self._trainer.objective.split())
        if own_objective and flags.task is not None:
            raise ArgumentError("--task chooses the objective, and so does a --param: leave one of them out")
        if flags.open_ports and not self._trainer.opens_ports:
            raise ArgumentError(f"--open-ports changes nothing for {flags.trainer}: leave it out")
        task = None if own_objective else flags.task or _task_of(ds, inputs)
        self._params = self._trainer.params(task, flags.seed, params)
        self.objective = import_module(self._trainer.module).objective_of(self._params)

    def fit(self, ds: Dataset, rounds: int, held_out: Dataset | None = None) -> Fit:
        flags, history = self._flags, dict[str, Any]()
        params, options = self._trainer.stopping(None if held_out is None else flags.patience)
        options |= {"open_ports": True} if flags.open_ports else {}
        options |= {"memory": flags.memory} if flags.trainer == "coltile" else {}
        model: Model = import_module(self._trainer.module).train(
            self._params | params,
            ds,
            label=flags.label,
            features=self._features,
            evals=[] if held_out is None else [(held_out, "held")],
            evals_result=history,
            num_boost_round=rounds,
            weight=flags.weight,
            group=flags.group,
            offset=flags.offset,
            **options,
        )
        return deciding_metric(model, history.get("held", {}))

    def keep_choices(self, model: Model) -> None:
        """Make later fits of fewer rounds begin as this model did."""
        if "eta" not in self._params:
            self._params = self._trainer.chosen(trained_of(model).text) | self._params


def _task_of(ds: Dataset, inputs: Inputs) -> str:
    """Text is classes, and so are 0 and 1. Any other numbers are amounts."""
    if inputs.group is not None:
        return "ranking"
    labels = checked_rows(inputs.select(ds, TRAINING_SET), inputs, TRAINING_SET, find_classes=True).labels
    values = None if labels is None or labels.distinct is None else set(labels.distinct.to_pylist())
    if kind_of(query_of(ds).schema.types[inputs.labels[0]]) in STRINGS:
        return "binary" if values is not None and len(values) <= 2 else "multiclass"
    return "binary" if values is not None and values <= {0, 1} else "regression"


def _cross_validate(training: _Training, ds: Dataset, inputs: Inputs, flags: Train) -> int:
    """Prints the metric and writes any predictions. Returns the rounds to give a model of all rows."""
    pairs = fold_pairs(
        ds, inputs, training.objective, flags.fold_count, flags.fold_key, flags.fold_time, seed=flags.seed
    )
    fits = []
    for number, (rows, held_out) in enumerate(pairs, 1):
        fits.append(fit := training.fit(rows.bin(inputs.bins), flags.rounds, held_out.bin(inputs.bins)))
        typer.echo(f"fold {number}: {_result(fit)}")
    found = CrossValidation(ds, [test for _, test in pairs], fits)
    if len(fits) > 1 and (metric := fit.metric) is not None:
        mean, deviation = np.mean(found.scores), np.std(found.scores, ddof=1)
        typer.echo(f"mean: {escaped(metric)} {mean:.5g}, deviation {deviation:.2g}")
    if flags.predictions is not None:
        scores = query_of(found.predictions).plan.steps[-1].writes
        names = [
            *(name for name in kept_columns(None, query_of(ds).schema, Bins({})) if name not in scores),
            *scores,
        ]
        found.predictions.select(*names).write_parquet(flags.predictions, mode=_mode(flags))
        typer.echo(
            f"{escaped(flags.predictions)}: {plural(ds.count(), 'row')} of {printable(', '.join(names), 200)}"
        )
    if flags.patience is None:
        return flags.rounds
    training.keep_choices(found.models[-1])
    return round(statistics.mean(count_rounds(trained_of(model)) for model in found.models))


def _result(fit: Fit) -> str:
    score = "no metric" if fit.metric is None else f"{fit.metric} {fit.score:.5g}"
    return f"{escaped(score)} after {_rounds(fit.model)}"


def _rounds(model: Model) -> str:
    return plural(count_rounds(trained_of(model)), "round")


def _classes(model: Model) -> str:
    if model.classes is None:
        return ""
    count = len(model.classes)
    return (
        f", for {count:,} classes" if count > 2 else escaped(f", for {model.classes[1]} against {model.classes[0]}")
    )


def _leading_features(model: Model, rows: Dataset) -> str:
    """By their mean absolute SHAP value. A built-in model would need LightGBM for that, so it goes by the gain."""
    if (trained := trained_of(model)).trainer == "coltile":
        measure, sizes = "gain", gains(trained.text, len(model.bins))
    else:
        parts = model.predict(rows, contribs=True)[..., :-1]
        measure, sizes = "effect", np.abs(parts).reshape(-1, len(model.bins)).sum(axis=0)
    shares = sorted(zip(model.bins, sizes / (sizes.sum() or 1), strict=True), key=lambda pair: -pair[1])
    lines = [[escaped(name), f"{share:.1%}"] for name, share in shares[:_LEADING_FEATURES]]
    return "\n".join(aligned([["feature", f"share of the {measure}"], *lines]))
