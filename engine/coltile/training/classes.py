"""Decide which classes a label has."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.errors import ArgumentError, ColumnTypeError
from coltile.limits import MAX_CLASSES
from coltile.training.survey import Labels
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import LABELS, kind_of, label_type, storage_dtype, value_type

SOFTMAX = "where each class's chance also depends on the scores of the others"
REFITS = "which sets each leaf to a quantile after the tree has grown"
"""Two reasons for `Objective.breaks_constraints`."""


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
    known = kind_of(type) in ("bool", "int", "float", *LABELS)
    if not known or values.null_count or isinstance(labels, str) or len(pc.unique(values)) < len(values):
        raise ArgumentError(f"classes must be a list of distinct numbers, booleans or strings, not {labels!r}")
    values = values.take(pc.array_sort_indices(values))
    if kind_of(type) in LABELS:
        return FeatureBins(type, True, values.cast(label_type(type)))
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
    if kind_of(type) not in LABELS and labels.low >= 0:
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
    has = f"the label {name!r} has {found:,} {'class' if found == 1 else 'classes'} ({classes.outline()})"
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
