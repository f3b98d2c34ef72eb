"""The one `train` of all trainers, what it asks of each, and the containers that trainings can share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np

from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError, ColumnTypeError, DataError
from coltile.models.file import Trained
from coltile.models.formats import booster_bins, offsets_in, read_forest
from coltile.models.model import Model
from coltile.models.preparation import Preparation
from coltile.plan.sources.memory import MatrixSource
from coltile.table.matrices import default_names
from coltile.training.continuing import continued, restated
from coltile.training.features import Columns, binned_inputs, chosen_inputs, replaced_labels
from coltile.training.inputs import Evals, Inputs, Names, named_evals, require_dataset, watched_last
from coltile.training.rows import Queries, Rows, checked_rows, refuse_split_queries
from coltile.training.scoring import SAME_STEPS, with_features
from coltile.training.task import (
    Objective,
    Task,
    as_classes,
    check_objective,
    checked_outputs,
    evaluation_set,
    found_classes,
    prepare,
    same_classes,
)
from coltile.types.bins import Bins
from coltile.types.dtypes import STRINGS, kind_of
from coltile.types.schema import as_names


@dataclass(frozen=True)
class Trainer(ABC):
    """One training, as a library does it."""

    NAME: ClassVar[str]
    CONTINUES: ClassVar[str] = "init_model"
    """The option that has a Model to continue."""
    LABEL_DTYPE: ClassVar[type[np.floating[Any]]] = np.float32

    params: Mapping[str, Any]
    options: Mapping[str, Any]
    """Keyword arguments of the library's own `train`."""
    earlier: Trained | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def checked(self, inputs: Inputs, evals: Collection[str]) -> Self:
        """With the parameters and options as the library takes them. It reads no row."""

    @abstractmethod
    def stops_early(self, evals: Collection[str]) -> bool:
        """Whether an evaluation set is to choose the model's last round."""

    @abstractmethod
    def run(self, task: Task) -> Trained:
        """Build the library's containers, here or on the workers, and boost."""

    def run_on(self, inputs: Inputs, container: Any, evals: Mapping[str, Any]) -> Trained:
        """Boost on containers that the user has had built."""
        raise ArgumentError(f"{self.NAME} has no container of its own: pass the Dataset")

    def train(self, ds: Any, columns: Columns, evals: Evals, evals_result: dict[str, Any] | None) -> Model:
        """`ds` and `evals` are Datasets, or else all of them containers."""
        named, options, params = named_evals(evals), dict(self.options), self.params
        earlier = continued(self.CONTINUES, self.NAME, options.pop(self.CONTINUES, None))
        given = ds
        if earlier is not None and isinstance(ds, Dataset):
            ds = with_features(ds, Preparation(earlier.recipes, SAME_STEPS), labels=earlier.labels)
        if (inputs := inputs_of(ds)) is None:
            inputs, params = chosen_inputs(ds, columns, params, earlier)
        recipes = {**(earlier.recipes if earlier else {}), **inputs.recipes}
        labels = replaced_labels(ds, *inputs.labels, inputs.weight) if isinstance(ds, Dataset) else {}
        for name, each in named.items():
            if isinstance(each, Dataset) and isinstance(ds, Dataset):
                preparation = Preparation(recipes, f"for {name!r} in evals, {SAME_STEPS}")
                named[name] = ds if each is given else with_features(each, preparation, labels=labels)
        if earlier is not None:
            earlier = restated(self.CONTINUES, earlier, inputs)
        trainer = replace(self, params=params, options=options, earlier=earlier).checked(inputs, named)
        if trainer.stops_early(named):
            named = watched_last(named, ds)
        if isinstance(ds, Dataset):
            task = prepare(inputs, trainer.objective, ds, named, earlier)
            task.train.refuse_rounded_labels(self.LABEL_DTYPE)
            trained = trainer.run(task)
        else:
            trained = trainer.run_on(shared_inputs(ds, named, trainer.objective, columns, earlier), ds, named)
        if evals_result is not None:
            evals_result.update(trained.history)
        names = _matrix_names(ds) or (earlier.matrix_names if earlier else ())
        return Model(replace(trained, recipes=recipes, labels=labels, matrix_names=names))


def _matrix_names(ds: Any) -> tuple[str, ...]:
    """Those that the user gave to the columns of the matrix that is trained on, if it is one."""
    origin = query_of(ds).plan.source.origins[0] if isinstance(ds, Dataset) else None
    names = tuple(origin.places) if isinstance(origin, MatrixSource) else ()
    return () if names == default_names(len(names)) else names


_inputs_of: WeakKeyDictionary[Any, Inputs] = WeakKeyDictionary()
_queries_of: WeakKeyDictionary[Any, Queries | None] = WeakKeyDictionary()


def inputs_of(container: object) -> Inputs | None:
    """None for anything but a container that `build_container` returned."""
    with suppress(TypeError):
        return _inputs_of.get(container)
    return None


def build_container(
    build: Callable[[Rows, Inputs, Sequence[str]], Any],
    ds: Dataset,
    columns: Columns,
    classes: Iterable[Any] | None,
    ref: Any,
) -> Any:
    """`ref` is the training set's, whose features and classes an evaluation set takes.

    `build` is also given the offsets that the container's feature names are to record.
    """
    what, like = "the Dataset", inputs_of(ref)
    if like is None and ref is not None:
        raise ArgumentError("ref must be a container that this function returned")
    require_dataset(ds, what)
    inputs = (
        binned_inputs(ds, columns) if like is None else replace(columns.with_bins(like.bins), classes=like.classes)
    )
    if classes is not None:
        inputs = replace(inputs, classes=as_classes(classes))
    if like is not None and (
        not same_classes(inputs.classes, like.classes)
        or as_names(columns.features or like.bins) != tuple(like.bins)
    ):
        raise ArgumentError("with ref, the features and classes are those of ref: leave them out")
    if inputs.classes is not None and len(inputs.labels) > 1:
        raise ArgumentError("classes are for one label")
    ds = inputs.select(ds, what)
    type = query_of(ds).schema.types[inputs.labels[0]]
    rows = checked_rows(ds, inputs, what, like is None and inputs.classes is None and kind_of(type) in STRINGS)
    if rows.labels is not None:
        found = found_classes(Objective("", "multiclass"), inputs.labels[0], type, rows.labels)
        inputs = replace(inputs, classes=found)
    if ref is None:
        rows.refuse_rounded_labels(np.float32)
    else:
        refuse_split_queries(_queries_of[ref], rows.queries, inputs.group, what)
    container = build(rows, inputs, (like or inputs).offsets)
    _inputs_of[container], _queries_of[container] = inputs, rows.queries
    return container


def booster_inputs(
    spelled: Sequence[str], format: str, bins: Bins, classes: Iterable[Any] | None, offset: Names | None
) -> Inputs:
    """From a booster's feature names, and the arguments of `from_booster`."""
    recorded = offsets_in(spelled)
    offsets = recorded if offset is None else as_names(offset)
    if recorded and len(offsets) != len(recorded):
        raise ArgumentError(f"the booster was trained with offset={list(recorded)}, and scores wrongly without")
    known = None if classes is None else as_classes(classes)
    return Inputs(booster_bins(spelled, bins, format), (), offsets=offsets, classes=known)


def fitting_its_outputs(trained: Trained) -> Trained:
    """Refuse classes and offsets, as given to `from_booster`, that the booster cannot have been trained with."""
    try:
        read_forest(trained)
    except DataError as error:
        raise ArgumentError(
            f"{error}: pass the bins, classes and offset that the booster was trained with"
        ) from error
    return trained


def shared_inputs(
    container: Any,
    evals: Mapping[str, Any],
    objective: Objective,
    given: Columns,
    earlier: Trained | None,
) -> Inputs:
    """The inputs of a training on containers."""
    inputs = _inputs_of[container]
    built = {"label": inputs.labels, "features": tuple(inputs.bins), "offset": inputs.offsets}
    built |= {"weight": tuple(filter(None, [inputs.weight])), "group": tuple(filter(None, [inputs.group]))}
    for option, names in given._asdict().items():
        if names is not None and as_names(names) != built[option]:
            raise ArgumentError(
                f"the container was built with {option}={list(built[option]) or None}, not {names!r}"
            )
    for name, each in evals.items():
        other = inputs_of(each)
        if (
            other is None
            or list(other.bins.items()) != list(inputs.bins.items())
            or not same_classes(other.classes, inputs.classes)
        ):
            raise ArgumentError(f"{evaluation_set(name)} must be a container too, built with the first as ref")
        if (len(other.offsets), other.group is None) != (len(inputs.offsets), inputs.group is None):
            raise ArgumentError(
                f"{evaluation_set(name)} needs an offset and a group where the training set has one"
            )
        refuse_split_queries(_queries_of[container], _queries_of[each], inputs.group, evaluation_set(name))
    check_objective(inputs, objective)
    if objective.bounds:
        raise ArgumentError(f"objective={objective.name!r} takes bounds, which no container has: pass the Dataset")
    if inputs.classes is not None and not objective.classifies:
        raise ColumnTypeError(f"the container holds classes, but objective={objective.name!r} needs numbers")
    if objective.classifies and inputs.classes is None and len(inputs.labels) == 1:
        inputs = replace(inputs, classes=_numbered_classes(objective, inputs.labels[0], container, evals.values()))
    if earlier is not None and earlier.classes is not None and not same_classes(earlier.classes, inputs.classes):
        raise ArgumentError(
            "the model to continue has other classes: build the container with classes=model.classes"
        )
    checked_outputs(inputs, objective)
    return inputs


def _numbered_classes(objective: Objective, label: str, container: Any, evals: Iterable[Any]) -> Any:
    """A container that was given no classes holds its label as it is, so that must count from 0."""
    values = np.unique(np.concatenate([each.get_label() for each in (container, *evals)]))
    count = 2 if objective.kind == "binary" else objective.num_class or len(values)
    if np.isin(values, np.arange(count)).all():
        return as_classes(range(count))
    if not (objective.soft and values[0] >= 0 and values[-1] <= 1):
        raise ArgumentError(f"the label {label!r} is not from 0 to {count - 1}: build the container with classes=")
    return None
