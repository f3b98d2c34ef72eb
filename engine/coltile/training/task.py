"""Check all that a training is given against its objective, and find its classes, before any feature is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.limits import MAX_CLASSES
from coltile.models.file import Trained
from coltile.training.inputs import Inputs
from coltile.training.rows import Labels, Reading, Rows, checked_rows, refuse_split_queries
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import STRINGS, dictionary_type, kind_of, storage_dtype, value_type

SOFTMAX = "where each class's chance also depends on the scores of the others"
REFITS = "which sets each leaf to a quantile after the tree has grown"
"""Two reasons for `Objective.breaks_constraints`."""
TRAINING_SET = "the training set"


@dataclass(frozen=True)
class Objective:
    """What coltile has to know of a trainer's objective."""

    name: str
    kind: Literal["binary", "multiclass", "ranking", "other"] = "other"
    num_class: int | None = None
    """How many classes the parameters ask for."""
    soft: bool = False
    """Whether a binary label may also be a chance between 0 and 1."""
    hard: bool = False
    """Whether a prediction is a class's position, and not a score."""
    bounds: bool = False
    """Whether the label is two columns, between which a time lies."""
    breaks_constraints: str = ""
    """Why predictions would not follow a monotone constraint on the trees, if they would not."""

    @property
    def classifies(self) -> bool:
        return self.kind in ("binary", "multiclass")


def as_classes(labels: Iterable[Any] | pa.Array, type: pa.DataType | None = None) -> FeatureBins:
    """Distinct labels as sorted categories. Numbers are given `type`, which holds them."""
    try:
        values = labels if isinstance(labels, pa.Array) else pa.array(list(labels))
    except (TypeError, pa.ArrowException) as error:
        raise ColumnTypeError(f"classes must be a list of labels of one type, not {labels!r}") from error
    type = value_type(type or values.type)
    known = kind_of(type) in ("bool", "int", "float", *STRINGS)
    if not known or values.null_count or isinstance(labels, str) or len(pc.unique(values)) < len(values):
        raise ArgumentError(f"classes must be a list of distinct numbers, booleans or strings, not {labels!r}")
    values = values.take(pc.array_sort_indices(values))
    if kind_of(type) in STRINGS:
        return FeatureBins(type, True, values.cast(dictionary_type(type)))
    return FeatureBins(type, True, np.array(values.to_pylist(), storage_dtype(type)))


def same_classes(first: FeatureBins | None, second: FeatureBins | None) -> bool:
    """By value, whatever their types."""
    if first is None or second is None:
        return first is second
    return bool(first.categories.tolist() == second.categories.tolist())


def found_classes(objective: Objective, name: str, type: pa.DataType, labels: Labels) -> FeatureBins | None:
    """The classes of a training set, or None if its label is a chance.

    Numbers that can be positions already are taken for them, so that a class without rows keeps its place.
    """
    count = 2 if objective.kind == "binary" else objective.num_class
    if kind_of(type) not in STRINGS and labels.low >= 0:
        whole = labels.distinct is not None and all(value == int(value) for value in labels.distinct.to_pylist())
        if whole and count is not None and labels.high < count:
            return _positions(count, type)
        if objective.soft and labels.high <= 1:
            return None
    if labels.distinct is None:
        raise ArgumentError(f"the label {name!r} has more than {MAX_CLASSES:,} values, too many to be classes")
    classes = as_classes(labels.distinct, type)
    check_count(objective, name, classes)
    return classes


def _positions(count: int, type: pa.DataType) -> FeatureBins:
    positions = np.arange(count)
    fits = (positions.astype(storage_dtype(value_type(type))) == positions).all()
    return as_classes(positions.tolist(), type if fits else pa.int64())


def check_count(objective: Objective, name: str, classes: FeatureBins) -> None:
    """Refuse classes that the objective cannot tell apart, or would report by their positions."""
    found = len(classes.points)
    has = f"the label {name!r} has {found:,} {'class' if found == 1 else 'classes'} ({classes.preview()})"
    if found < 2:
        raise ArgumentError(f"{has}, and a classifier needs rows of two")
    if objective.kind == "binary" and found != 2:
        remedy = "choose a multiclass one, or if the label is a chance a cross-entropy"
        raise ArgumentError(f"{has}, but objective={objective.name!r} is for two: {remedy}")
    if objective.kind == "multiclass" and objective.num_class not in (None, found):
        raise ArgumentError(f"{has}, but num_class is {objective.num_class}: leave it out to have them counted")
    if objective.hard and classes.categories.tolist() != list(range(found)):
        raise ArgumentError(
            f"{has}, but objective={objective.name!r} would predict their positions: "
            "choose one that gives chances, and look the likeliest up in Model.classes"
        )


def evaluation_set(name: str) -> str:
    return f"evaluation set {name!r}"


@dataclass(frozen=True)
class Task:
    inputs: Inputs
    """With the classes, if there are any."""
    train: Rows
    evals: Mapping[str, Rows]
    """One may be `train` itself."""
    outputs: int

    @property
    def sets(self) -> list[Rows]:
        return [self.train, *self.evals.values()]

    def readings(self) -> tuple[Reading, dict[str, Reading]]:
        """For a training in this process."""
        return self.train.reading(), {name: rows.reading() for name, rows in self.evals.items()}


def prepare(
    inputs: Inputs, objective: Objective, ds: Dataset, evals: Mapping[str, Dataset], earlier: Trained | None = None
) -> Task:
    """Check the schemas, and then the rows of each set. `earlier` is a model that the training continues."""
    check_objective(inputs, objective)
    inputs = replace(inputs, bounds=objective.bounds)
    others = {name: each for name, each in evals.items() if each is not ds}
    ds = inputs.select(ds, TRAINING_SET)
    others = {name: inputs.select(each, evaluation_set(name)) for name, each in others.items()}
    if earlier is not None:
        inputs = replace(inputs, classes=earlier.classes if objective.classifies else None)
    label, type = inputs.labels[0], query_of(ds).schema.types[inputs.labels[0]]
    if kind_of(type) in STRINGS and not objective.classifies:
        raise ColumnTypeError(
            f"the label {label!r} has type {type}, but objective={objective.name!r} needs numbers: "
            "choose a binary or multiclass one, or make numbers with with_columns()"
        )
    find_classes = objective.classifies and len(inputs.labels) == 1 and inputs.classes is None
    train = checked_rows(ds, inputs, TRAINING_SET, find_classes)
    if train.labels is not None:
        inputs = replace(inputs, classes=found_classes(objective, label, type, train.labels))
    outputs = checked_outputs(inputs, objective)
    held_out = {name: checked_rows(each, inputs, evaluation_set(name)) for name, each in others.items()}
    for name, rows in held_out.items():
        refuse_split_queries(train.queries, rows.queries, inputs.group, evaluation_set(name))
    return Task(inputs, train, {name: held_out.get(name, train) for name in evals}, outputs)


def check_objective(inputs: Inputs, objective: Objective) -> None:
    if objective.kind == "ranking" and inputs.group is None:
        raise ArgumentError(
            f"objective={objective.name!r} cannot be used without groups, as all rows would be one query: "
            "name the column of queries as group="
        )
    if len(inputs.labels) > 1 and objective.kind in ("multiclass", "ranking"):
        raise ArgumentError(f"objective={objective.name!r} takes one label, not {len(inputs.labels)}")
    if objective.bounds and len(inputs.labels) != 2:
        raise ArgumentError(
            f"objective={objective.name!r} takes label=[lower, upper]: the same time where the event was seen, "
            "and an infinite upper one where it has not come yet"
        )


def checked_outputs(inputs: Inputs, objective: Objective) -> int:
    """How many margins a row has. Each needs an offset of its own, and the classes must suit the objective."""
    outputs = 1 if objective.bounds else objective.num_class or len(inputs.labels)
    if inputs.classes is not None and objective.classifies:
        check_count(objective, inputs.labels[0], inputs.classes)
        outputs = len(inputs.classes.points) if objective.kind == "multiclass" else 1
    if inputs.offsets and len(inputs.offsets) != outputs:
        raise ArgumentError(
            f"offset must name a column for each of the model's {outputs} outputs, not {list(inputs.offsets)}"
        )
    return outputs
