"""Choose what a trainer reads from a Dataset, and turn batches into the arrays that it takes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from coltile.columns.batch import Batch
from coltile.columns.layout import to_matrix
from coltile.dataset import Dataset, query_of
from coltile.devices import Array
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.expr import bind, col
from coltile.models.tables import BIN_FIRST, check_raw
from coltile.models.targets import check_numbers, class_numbers, label_bounds, numbers, offset_values, side_by_side
from coltile.plan import building
from coltile.plan.values import unbinned, without_raw
from coltile.table.column_store import ColumnStore
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import STRINGS, kind_of
from coltile.types.layouts import Layout
from coltile.types.lineage import Recipe
from coltile.types.schema import Schema, as_names

Evals = Iterable[Any]
"""Datasets or containers, each alone or in a pair with its name."""
Names = str | Sequence[str]

GROUP = "\0group"
"""A hidden column with the values of the group, which may be a feature too."""


def bin_count(feature: FeatureBins) -> int:
    """How many bins a trainer is told of. A feature without categories gets one that no row has."""
    return max(feature.num_codes - 1, 1)


def position_dtype(bins: Bins) -> np.dtype[Any]:
    return np.result_type(*{feature.dtype for feature in bins.values()})


def missing_position(bins: Bins) -> float:
    """What stands for a missing value in `positions`, as the float32 that a trainer reads."""
    return float(np.float32(np.iinfo(position_dtype(bins)).max))


def positions(batch: Batch, bins: Bins) -> Array:
    """Rows by features of each code less one, on the batch's device. Code 0 wraps round to `missing_position`.

    Both trainers number categories from 0, and LightGBM always spends a bin on the value 0.
    """
    backend, dtype = batch.backend, position_dtype(bins)
    with backend.activate():
        data = to_matrix(backend, batch.columns(bins), Layout("row", batch.rows, len(bins)), dtype).data
        data -= dtype.type(1)
        return data.reshape(batch.rows, len(bins))


def host_codes(batch: Batch, bins: Bins) -> dict[str, Any]:
    with batch.backend.activate():
        return {name: batch.backend.download(column.values) for name, column in batch.columns(bins).items()}


def float_positions(batch: Batch, bins: Bins) -> Any:
    """`positions` on the host as float32, with NaN for missing."""
    with batch.backend.activate():
        whole = batch.backend.download(positions(batch, bins))
    values = whole.astype(np.float32)
    np.putmask(values, whole == np.iinfo(whole.dtype).max, np.float32(np.nan))
    return values


def require_dataset(ds: object, what: str) -> None:
    if not isinstance(ds, Dataset):
        # from_arrow() would take a ColumnStore's codes for raw values.
        remedy = "pass the one that it was collected from" if isinstance(ds, ColumnStore) else "see from_arrow()"
        raise ColumnTypeError(f"{what} must be a coltile Dataset, not {type(ds).__name__}: {remedy}")


def default_features(schema: Schema, taken: Collection[str | None]) -> tuple[str, ...]:
    """The binned columns that have no other role."""
    others = [name for name in schema.types if name not in taken]
    features = tuple(name for name in others if name in schema.bins)
    if lost := [name for name in others if schema.lineage_of(name).was_feature]:
        raise ArgumentError(
            f"column {lost[0]!r} was binned, but has been replaced by one that is not, so it would be no feature: "
            "bin it again, or drop it"
        )
    return features


def named_evals(evals: Evals) -> dict[str, Any]:
    """Evaluation sets by name. One without a name is "valid_" and its place in the list."""
    lone_pair = isinstance(evals, tuple) and len(evals) == 2 and isinstance(evals[1], str)
    if lone_pair or isinstance(evals, Dataset | Mapping) or not isinstance(evals, Iterable):
        raise ArgumentError("evals must be a list of Datasets, or of (Dataset, name) pairs")
    named: dict[str, Any] = {}
    for place, entry in enumerate(evals):
        data, name = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, f"valid_{place}")
        if not isinstance(name, str):
            raise ArgumentError(f"a pair in evals must be (Dataset, name), but one ends in a {type(name).__name__}")
        if name in named:
            raise ArgumentError(f"each evaluation set needs a name of its own, which {name!r} is not")
        named[name] = data
    return named


def watched_last(evals: Mapping[str, Any], train: Any) -> dict[str, Any]:
    """For early stopping, which watches the last set. That is the training set only if there is no other."""
    if not evals:
        raise ArgumentError("early stopping needs rows to watch: pass evals=[held_out], or leave it out")
    return dict(sorted(evals.items(), key=lambda named: named[1] is not train))


@dataclass(frozen=True)
class Inputs:
    """The columns of one training."""

    bins: Bins
    labels: tuple[str, ...]
    weight: str | None = None
    group: str | None = None
    offsets: tuple[str, ...] = ()
    classes: FeatureBins | None = None
    """If the label names classes, those as categories. The trainer is given each one's position."""
    bounds: bool = False
    """Whether the two labels are the bounds of one."""
    recipes: Mapping[str, Recipe] = field(default_factory=dict, compare=False)
    """The recipes of the features and offsets that have one."""

    @property
    def roles(self) -> list[tuple[str, str]]:
        """What each column that is read for its values is for, and its name."""
        weight = [] if self.weight is None else [("weight", self.weight)]
        return [*(("label", name) for name in self.labels), *weight, *(("offset", name) for name in self.offsets)]

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that go into a container. Of the group, only the sizes do."""
        return tuple(dict.fromkeys([*self.bins, *(name for _, name in self.roles)]))

    @property
    def taken(self) -> set[str | None]:
        """The columns that are no features by default."""
        return {self.group, *(name for _, name in self.roles)}

    def refuse_as_features(self, names: Collection[str]) -> None:
        for role, name in self.roles:
            if name in names:
                raise ArgumentError(f"the {role} {name!r} cannot also be a feature: leave it out of the features")

    def check_targets(self, schema: Schema) -> None:
        self.refuse_as_features(self.bins)
        if self.group is not None:
            bind(col(self.group), schema)
        for role, name in self.roles:
            type = bind(col(name), schema).type
            if not (self.labels == (name,) and role == "label" and kind_of(type) in STRINGS):
                check_numbers(role, name, type)

    def select(self, ds: Dataset, what: str) -> Dataset:
        """These columns of a Dataset. Raw features are binned, and codes of other bins are refused."""
        require_dataset(ds, what)
        schema = query_of(ds).schema
        self.check_targets(schema)
        check_raw(schema, self.bins, False, f"in {what}, {BIN_FIRST}")
        query = query_of(ds.bin(self.bins))
        plan = unbinned(query.plan, [name for _, name in self.roles])
        if self.group is not None:
            plan = building.with_columns(plan, {GROUP: col(self.group)})
        plan = building.select(without_raw(plan), [*self.names, *([] if self.group is None else [GROUP])])
        return Dataset(replace(query, plan=plan))

    def targets(self, batch: Batch, label_dtype: Any = np.float32) -> dict[str, Array]:
        """The "label" and any "weight" as float32, and any "offset" as float64, on the batch's device.

        Several labels or offsets are rows by columns. A label that is one number has `label_dtype`.
        """
        with batch.backend.activate():
            if self.bounds:
                labels = label_bounds(batch, *self.labels)
            elif self.classes is None:
                labels = [numbers(batch, "label", name, label_dtype) for name in self.labels]
            else:
                labels = [class_numbers(batch, self.labels[0], self.classes)]
            found = {"label": side_by_side(batch, labels)}
            if self.weight is not None:
                found["weight"] = numbers(batch, "weight", self.weight)
            return found | ({"offset": offset_values(batch, self.offsets)} if self.offsets else {})


def refuse_values(**roles: Any) -> None:
    """The trainers take arrays for these arguments."""
    for role, given in roles.items():
        if isinstance(given, Collection) and not all(isinstance(each, str) for each in given):
            raise ColumnTypeError(f"{role} takes the name of one of the Dataset's columns, and not its values")


def require_one_label(label: Names, trainer: str) -> None:
    refuse_values(label=label)
    if len(as_names(label)) > 1:
        raise ArgumentError(f"{trainer} takes one label: train a model for each, or use XGBoost")
