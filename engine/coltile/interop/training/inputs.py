"""Choose what a trainer reads from a Dataset, and turn batches into the arrays that it takes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError, ColumnTypeError, warn
from coltile.interop.training.tables import holds_unmarked_codes, refuse_computed_codes
from coltile.interop.training.targets import check_numbers, class_numbers, numbers, offset_values, side_by_side
from coltile.kernels import Array
from coltile.ops.layout import to_matrix
from coltile.table.batch import Batch
from coltile.table.column_store import ColumnStore
from coltile.table.streams import slices
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import LABELS, kind_of
from coltile.types.layouts import Layout
from coltile.types.schema import Schema, as_names

Evals = Iterable[Any]
"""Datasets or containers, each alone or in a pair with its name."""
Names = str | Sequence[str]

_CHUNK_CELLS = 1 << 21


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


def float_positions(batch: Batch, bins: Bins) -> Any:
    """`positions` on the host as float32, with NaN for missing."""
    with batch.backend.activate():
        whole = batch.backend.download(positions(batch, bins))
    values = whole.astype(np.float32)
    np.putmask(values, whole == np.iinfo(whole.dtype).max, np.float32(np.nan))
    return values


def chunks(batch: Batch, columns: int) -> Iterator[Batch]:
    """Views of a batch that stay small as floats."""
    return slices(batch, range(batch.rows), max(_CHUNK_CELLS // columns, 1))


def require_dataset(ds: object, what: str) -> None:
    if not isinstance(ds, Dataset):
        # from_arrow() would take a ColumnStore's codes for raw values.
        remedy = "pass the one that it was collected from" if isinstance(ds, ColumnStore) else "see from_arrow()"
        raise ColumnTypeError(f"{what} must be a coltile Dataset, not {type(ds).__name__}: {remedy}")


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

    @classmethod
    def of(
        cls,
        ds: Dataset,
        label: Names,
        weight: str | None = None,
        *,
        features: Names | None = None,
        group: str | None = None,
        offset: Names | None = None,
    ) -> "Inputs":
        """From the arguments of `train`. Without `features`, those are all binned columns but the group."""
        require_dataset(ds, "the data")
        refuse_values(label=label, weight=weight, group=group, offset=offset)
        schema, offsets = query_of(ds).schema, () if offset is None else as_names(offset)
        names = tuple(name for name in schema.bins if name != group) if features is None else as_names(features)
        inputs = cls(Bins({name: schema.bins_of(name) for name in names}), as_names(label), weight, group, offsets)
        inputs._check_targets(schema)
        if not inputs.labels:
            raise ArgumentError("label must name a column")
        if not names:
            cause = "no column is binned" if features is None else "features is empty"
            raise ArgumentError(f"{cause}, so there is no feature: pass ds.bin(ds.fit_bins(features))")
        if features is None and (lost := sorted(schema.from_codes - {*inputs.names, group})):
            warn(
                f"column {lost[0]!r} was computed from codes and is not binned, so it is no feature: compute it "
                "before bin(), or name the features as features= to train without it"
            )
        return inputs

    @property
    def roles(self) -> list[tuple[str, str]]:
        """What each column that is read for its values is for, and its name."""
        weight = [] if self.weight is None else [("weight", self.weight)]
        return [*(("label", name) for name in self.labels), *weight, *(("offset", name) for name in self.offsets)]

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that go into a container. Of the group, only the sizes do."""
        return tuple(dict.fromkeys([*self.bins, *(name for _, name in self.roles)]))

    def _check_targets(self, schema: Schema) -> None:
        if self.group is not None:
            schema.type_of(as_names([self.group])[0])
            if self.group in schema.bins and not schema.bins[self.group].categorical:
                raise ColumnTypeError(f"the group {self.group!r} is binned, so queries share codes: leave it raw")
        for role, name in self.roles:
            type = schema.type_of(as_names([name])[0])
            if name in schema.bins or name in self.bins:
                raise ColumnTypeError(
                    f"the {role} {name!r} is binned, so its values are gone: "
                    "name only the features in fit_bins(), or give coltile build --keep"
                )
            if not (self.labels == (name,) and role == "label" and kind_of(type) in LABELS):
                check_numbers(role, name, type)

    def select(self, ds: Dataset, what: str) -> Dataset:
        """These columns of a Dataset. Raw features are binned, and codes of other bins are refused."""
        require_dataset(ds, what)
        schema = query_of(ds).schema
        self._check_targets(schema)
        refuse_computed_codes(schema, self.bins)
        if holds_unmarked_codes({n: type for n, type in schema.types.items() if n not in schema.bins}, self.bins):
            raise ArgumentError(
                f"in {what}, every feature has the type of its codes: if they are codes, pass the Dataset that "
                "they came from, which knows their bins; if they are raw values, pass ds.bin(bins)"
            )
        return ds.bin(self.bins).select(*dict.fromkeys([*self.names, *filter(None, [self.group])]))

    def targets(self, batch: Batch) -> dict[str, Array]:
        """The "label" and any "weight" as float32, and any "offset" as float64, on the batch's device.

        Several labels or offsets are rows by columns.
        """
        with batch.backend.activate():
            if self.classes is None:
                labels = [numbers(batch, "label", name) for name in self.labels]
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


def require_rows(rows: int, what: str) -> None:
    if not rows:
        raise ArgumentError(f"{what} has no rows: if it is a fold of few groups, pass balanced=True to kfold()")
