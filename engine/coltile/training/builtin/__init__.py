"""Train on a Dataset with the built-in trainer, inside a memory budget and wherever Dask would run a job."""

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from coltile.boosting.objectives import objective_class
from coltile.boosting.parameters import Parameters
from coltile.boosting.shard import TRAINING, Setup
from coltile.boosting.tree import Features
from coltile.dataset import Dataset
from coltile.errors import ArgumentError
from coltile.limits import whole_number
from coltile.models.file import Trained
from coltile.models.formats.lightgbm import check_continuable
from coltile.models.metrics import Metric, metrics_for
from coltile.models.model import Model
from coltile.training.builtin.history import Callback, History, checked_callbacks
from coltile.training.builtin.running import Place, Run
from coltile.training.features import Columns, without_those_of_bins
from coltile.training.inputs import Evals, Inputs, Names, named_evals, require_dataset, require_one_label
from coltile.training.parameters import FeatureOptions
from coltile.training.scoring import metric_parameters
from coltile.training.task import REFITS, SOFTMAX, Objective, Task
from coltile.training.trainer import Trainer

_DEFAULT_ROUNDS = 100


def train(
    params: Mapping[str, Any],
    ds: Dataset,
    *,
    label: str,
    features: Names | None = None,
    weight: str | None = None,
    group: str | None = None,
    offset: Names | None = None,
    evals: Evals = (),
    num_boost_round: int = _DEFAULT_ROUNDS,
    early_stopping_rounds: int | None = None,
    init_model: Model | None = None,
    callbacks: Iterable[Callback] = (),
    evals_result: dict[str, Any] | None = None,
    memory: int | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Gradient-boosted trees. `params` has LightGBM's names, meanings and defaults.

    The `features` are by default the binned columns, or if there are none all but the keys. Raw ones are binned.
    `evals` is a list of Datasets, or of (Dataset, name); early stopping watches the last. A callback gets the
    number of rounds so far and the metrics by set and name, and ends the training by returning True. `memory` is
    the most that the training holds in one process, and what exceeds it waits on disk. `checkpoint` is a file that
    gets the trees at intervals, and from which the same call continues. The model is the same, to the bit, on any
    threads, workers, partitions, budget and device.
    """
    if not isinstance(params, Mapping):
        raise ArgumentError(
            f"train() takes a dict of parameters and then the Dataset, not a {type(params).__name__}"
        )
    require_dataset(ds, "the data")
    require_one_label(label, "the built-in trainer")
    given = _with_arguments(Parameters.of(without_those_of_bins(params)), num_boost_round, early_stopping_rounds)
    metrics, place = _metrics(given, group is not None), Place.of(ds, memory, given.num_threads)
    given.check_against([objective_class(given.objective).name, *(each.name.partition("@")[0] for each in metrics)])
    hooks = checked_callbacks(callbacks), checkpoint
    trainer = _BuiltIn(params, {"init_model": init_model}, given, _kind_of(given), metrics, place, *hooks)
    rows = place.reading(ds)
    evals = [(rows if each is ds else place.reading(each), name) for name, each in named_evals(evals).items()]
    return trainer.train(rows, Columns(label, features, weight, group, offset), evals, evals_result)


@dataclass(frozen=True)
class _BuiltIn(Trainer):
    NAME = "coltile"
    LABEL_DTYPE = np.float64

    given: Parameters
    kind: Objective
    metrics: list[Metric]
    place: Place
    callbacks: list[Callback]
    checkpoint: str | os.PathLike[str] | None

    @property
    def objective(self) -> Objective:
        return self.kind

    def checked(self, inputs: Inputs, evals: Collection[str]) -> Self:
        # Those of bins are still there if no feature was raw.
        Parameters.of(self.params)
        if self.stops_early(evals) and not self.metrics:
            raise ArgumentError("early stopping needs a metric to watch: name one in params")
        if self.earlier is not None:
            check_continuable(self.earlier.text, objective_class(self.given.objective)(self.given).header)
        return replace(self, given=_with_constraints_by_position(self.given, inputs, self.kind))

    def stops_early(self, evals: Collection[str]) -> bool:
        return self.given.early_stopping_round > 0

    def run(self, task: Task) -> Trained:
        others = {name: rows for name, rows in task.evals.items() if rows is not task.train}
        numbers = {name: number for number, name in enumerate(others, TRAINING + 1)}
        watched, held = [numbers.get(name, TRAINING) for name in task.evals], replace(task, evals=others)
        setup = _setup(self.given, held, self.metrics)
        history = History(setup, task.inputs, list(task.evals), self.earlier)
        Run(self.place, held, setup, watched, history).boost(self.callbacks, self.checkpoint)
        kept = metric_parameters(self.given.metric_options, [self.kind.name, *(each.name for each in self.metrics)])
        return replace(history.trained(), metric_parameters=kept, history=history.by_set())


def _with_arguments(params: Parameters, rounds: int, patience: int | None) -> Parameters:
    """Both can be given as a parameter too."""
    rounds = whole_number("num_boost_round", rounds, 1)
    if params.num_iterations not in (None, rounds) and rounds != _DEFAULT_ROUNDS:
        raise ArgumentError("num_boost_round is in params too, under one of its names: pass only one")
    if patience is not None and params.early_stopping_round not in (0, patience):
        raise ArgumentError("early_stopping_rounds is in params too, under one of its names: pass only one")
    patience = (
        params.early_stopping_round if patience is None else whole_number("early_stopping_rounds", patience, 0)
    )
    return replace(params, num_iterations=params.num_iterations or rounds, early_stopping_round=patience)


def objective_of(params: Mapping[str, Any]) -> Objective:
    return _kind_of(Parameters.of(params))


def check_metrics(params: Mapping[str, Any], has_group: bool) -> None:
    _metrics(Parameters.of(params), has_group)


def _kind_of(params: Parameters) -> Objective:
    """What the objective needs of the label."""
    objective = objective_class(params.objective)(params)
    has_classes = (params.num_class or 1) > 1
    if objective.name == "multiclass" or (objective.name == "custom" and has_classes):
        softmax = SOFTMAX if objective.name == "multiclass" else ""
        return Objective(objective.name, "multiclass", params.num_class, breaks_constraints=softmax)
    if has_classes:
        raise ArgumentError(f"num_class is for objective='multiclass', not {objective.name!r}: leave it out")
    if objective.name in ("binary", "lambdarank"):
        return Objective(objective.name, "binary" if objective.name == "binary" else "ranking")
    return Objective(objective.name, breaks_constraints=REFITS if objective.quantile else "")


def _metrics(params: Parameters, has_group: bool) -> list[Metric]:
    objective = objective_class(params.objective)
    tasks = objective.tasks
    if objective.name == "custom" and (params.num_class or 1) > 1:
        tasks = ("class scores",)
    elif has_group and objective.name != "multiclass":
        tasks = (*tasks, "ranking")
    return metrics_for(tasks, objective.metric if params.metric is None else params.metric, params.metric_options)


def _with_constraints_by_position(params: Parameters, inputs: Inputs, kind: Objective) -> Parameters:
    features, directions = FeatureOptions(inputs.bins, "lightgbm"), params.monotone_constraints
    is_whole_list = isinstance(directions, Sized) and len(directions) in (0, len(inputs.bins))
    if not (is_whole_list or isinstance(directions, str | Mapping)):
        raise ArgumentError(
            f"monotone_constraints must be a dict of directions by feature, or a list of {len(inputs.bins)}, "
            f"not {directions!r}"
        )
    if not isinstance(params.interaction_constraints, Iterable):
        raise ArgumentError("interaction_constraints must be a list of lists of features")
    directions = features.monotone("monotone_constraints", directions, kind)
    groups = tuple(map(frozenset, features.sets("interaction_constraints", params.interaction_constraints)))
    return replace(
        params, monotone_constraints=directions if any(directions) else (), interaction_constraints=groups
    )


def _setup(params: Parameters, task: Task, metrics: list[Metric]) -> Setup:
    inputs = task.inputs
    classes = [] if inputs.classes is None else inputs.classes.categories.tolist()
    params = replace(params, class_weight=_class_weights(params.class_weight, classes))
    objective = objective_class(params.objective)(params, task.outputs)
    weighted, sets = inputs.weight is not None, len(task.sets)
    return Setup(objective, metrics, tuple(inputs.bins), Features.of(inputs.bins), sets, weighted, len(classes))


def _class_weights(given: Any, classes: list[Any]) -> str | tuple[float, ...] | None:
    """A dict by class becomes a weight for each."""
    if given is None or (isinstance(given, str) and given == "balanced"):
        return given
    weights = list(given.values()) if isinstance(given, Mapping) else [None]
    if not all(isinstance(each, int | float | np.number) and 0 <= each < np.inf for each in weights):
        raise ArgumentError(f"class_weight must be 'balanced', or a dict of weights of at least 0, not {given!r}")
    # The keys of JSON are text.
    spelled = {json.dumps(each): each for each in classes if isinstance(each, int | float)}
    by_class = {spelled.get(each, each): weight for each, weight in given.items()}
    if strays := [each for each in by_class if each not in classes]:
        raise ArgumentError(f"class_weight names {strays[0]!r}, which is not among the classes {classes[:10]}")
    return tuple(float(by_class.get(each, 1)) for each in classes)
