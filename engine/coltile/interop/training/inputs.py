"""Choose what a trainer reads from a Dataset, and turn batches into the arrays that it takes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from coltile.columns.arrow import decoded
from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.kernels import Array
from coltile.ops.layout import to_matrix
from coltile.table.batch import Batch
from coltile.table.column_store import ColumnStore
from coltile.table.streams import slices
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import kind_of
from coltile.types.layouts import Layout
from coltile.types.schema import as_names

Evals = Iterable[Dataset | tuple[Dataset, str]]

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


@dataclass(frozen=True)
class Inputs:
    """The columns of one training."""

    bins: Bins
    label: str
    weight: str | None

    @classmethod
    def of(cls, ds: Dataset, label: str, weight: str | None, bins: Bins | None = None) -> "Inputs":
        """The features are those of `bins`, or else all binned columns."""
        require_dataset(ds, "the data")
        inputs = cls(Bins(query_of(ds).schema.bins) if bins is None else bins, label, weight)
        inputs._check_targets(ds)
        if not inputs.bins:
            raise ArgumentError("no column is binned, so there is no feature: pass ds.bin(ds.fit_bins(features))")
        return inputs

    @property
    def _targets(self) -> dict[str, str]:
        return {"label": self.label} | ({} if self.weight is None else {"weight": self.weight})

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.bins, *self._targets.values()]))

    def _check_targets(self, ds: Dataset) -> None:
        schema = query_of(ds).schema
        for role, name in self._targets.items():
            type = schema.type_of(as_names([name])[0])
            if name in schema.bins or name in self.bins:
                raise ColumnTypeError(
                    f"the {role} {name!r} is binned, so its values are gone: "
                    "name only the features in fit_bins(), or give coltile build --keep"
                )
            if kind_of(type) not in ("bool", "int", "float"):
                raise ColumnTypeError(
                    f"the {role} {name!r} has type {type}: make numbers or booleans of it with with_columns()"
                )

    def select(self, ds: Dataset) -> Dataset:
        """These columns of a Dataset. Raw features are binned, and codes of other bins are refused."""
        self._check_targets(ds)
        return ds.bin(self.bins).select(*self.names)

    def select_evals(self, evals: Evals) -> dict[str, Dataset]:
        """Evaluation sets by name. One without a name is "valid_" and its place in the list."""
        lone_pair = isinstance(evals, tuple) and len(evals) == 2 and isinstance(evals[1], str)
        if lone_pair or isinstance(evals, Dataset | Mapping) or not isinstance(evals, Iterable):
            raise ArgumentError("evals must be a list of Datasets, or of (Dataset, name) pairs")
        named: dict[str, Dataset] = {}
        for place, entry in enumerate(evals):
            ds, name = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, f"valid_{place}")
            require_dataset(ds, "an evaluation set")
            if not isinstance(name, str) or name in named:
                raise ArgumentError(f"each evaluation set needs a name of its own, which {name!r} is not")
            named[name] = self.select(ds)
        return named

    def targets(self, batch: Batch) -> dict[str, Array]:
        """The "label", and the "weight" if there is one, as float32 on the batch's device."""
        with batch.backend.activate():
            return {role: _checked_values(batch, role, name) for role, name in self._targets.items()}


def _checked_values(batch: Batch, role: str, name: str) -> Array:
    column = decoded(batch.column(name))
    if column.null_count:
        raise ArgumentError(f"the {role} {name!r} has nulls: drop them with filter(~col({name!r}).is_null())")
    with np.errstate(over="ignore"):
        values = column.values.astype(np.float32)
    if not batch.backend.xp.isfinite(values).all():
        raise ArgumentError(f"the {role} {name!r} has values that are NaN or infinite as float32: filter them out")
    if role == "weight" and (values < 0).any():
        raise ArgumentError(f"the weight {name!r} has negative values")
    return values


def require_rows(rows: int, what: str) -> None:
    if not rows:
        raise ArgumentError(f"{what} has no rows")
