"""The steps of a plan. Each turns a stream of batches into another, and looks at one row at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.columns.arrow import decoded
from coltile.columns.column import Column, both_valid
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.kernels import Array
from coltile.ops.binning import SEARCH_BYTES, Binner
from coltile.ops.splitting import rows_with_codes
from coltile.plan.cost import Cost, width
from coltile.plan.sources.source import Context
from coltile.table.batch import Batch
from coltile.table.expr import Term
from coltile.types.bins import FeatureBins


class Step(ABC):
    changes_rows: ClassVar[bool] = False

    @property
    @abstractmethod
    def reads(self) -> Collection[str]: ...

    @property
    def writes(self) -> Collection[str]:
        return ()

    @property
    def growth(self) -> float:
        """An upper estimate of the rows that come out for each that goes in."""
        return 1

    def narrow(self, live: Collection[str]) -> Self | None:
        """This step when only the `live` columns are used after it, or None if it is then of no use."""
        return self

    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        """Steps use `map` where they can: a generator would hold one batch while the next is made."""


@dataclass(frozen=True)
class Keep(Step):
    """Lets go of the columns that nothing later needs."""

    names: tuple[str, ...]

    @property
    def reads(self) -> Collection[str]:
        return self.names

    def cost(self) -> Cost:
        return Cost()

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(lambda batch: batch.only(self.names), batches)


@dataclass(frozen=True)
class Bin(Step):
    bins: Mapping[str, FeatureBins]

    @property
    def reads(self) -> Collection[str]:
        return self.bins

    @property
    def writes(self) -> Collection[str]:
        return self.bins

    def narrow(self, live: Collection[str]) -> Self | None:
        bins = {name: self.bins[name] for name in live if name in self.bins}
        return replace(self, bins=bins) if bins else None

    def cost(self) -> Cost:
        features = self.bins.values()
        return Cost(
            column_row_bytes=sum(feature.dtype.itemsize for feature in features),
            scratch_row_bytes=24 + 4 * sum(feature.type == pa.float16() for feature in features),
            table_bytes=sum(min(SEARCH_BYTES, 256 * f.num_codes) + 6 * f.points.nbytes for f in features),
        )

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        binner = Binner(self.bins, context.backend)
        return map(lambda batch: batch.adding(binner(batch.columns(self.bins)), self.bins), batches)


@dataclass(frozen=True)
class Assign(Step):
    terms: Mapping[str, Term]

    @property
    def reads(self) -> Collection[str]:
        return {name: None for term in self.terms.values() for name in term.reads}

    @property
    def writes(self) -> Collection[str]:
        return self.terms

    @property
    def halo(self) -> int:
        return max((term.halo for term in self.terms.values()), default=0)

    def narrow(self, live: Collection[str]) -> Self | None:
        terms = {name: self.terms[name] for name in live if name in self.terms}
        return replace(self, terms=terms) if terms else None

    def cost(self) -> Cost:
        return Cost(
            column_row_bytes=sum(width(term.type) for term in self.terms.values()),
            scratch_row_bytes=max(term.scratch_bytes for term in self.terms.values()),
        )

    def computed(self, batch: Batch, cut_off: bool = False) -> Batch:
        """Just the new columns. `cut_off` is as for `Term.compute`."""
        columns = {name: term.compute(batch, cut_off) for name, term in self.terms.items()}
        return Batch(batch.backend, batch.rows, columns)

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(lambda batch: batch.adding(self.computed(batch).entries), batches)


@dataclass(frozen=True)
class MapBatches(Step):
    function: Callable[[dict[str, Array]], Mapping[str, Array]]
    inputs: tuple[str, ...]
    adds: Mapping[str, np.dtype[Any]]

    @property
    def reads(self) -> Collection[str]:
        return self.inputs

    @property
    def writes(self) -> Collection[str]:
        return self.adds

    def narrow(self, live: Collection[str]) -> Self | None:
        return self if any(name in live for name in self.adds) else None

    def cost(self) -> Cost:
        # Nobody knows what the function holds; two temporaries for each array is an allowance.
        scratch = 8 * len(self.inputs) + 16 * (len(self.inputs) + len(self.adds))
        return Cost(column_row_bytes=sum(d.itemsize + 1 for d in self.adds.values()), scratch_row_bytes=scratch)

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(self._apply, filter(lambda batch: batch.rows, batches))

    def _apply(self, batch: Batch) -> Batch:
        columns = {name: decoded(column) for name, column in batch.columns(self.inputs).items()}
        # Copies, since the function may work in place and the batch may be persisted or retried.
        results = self.function({name: _zeroed_copy(column) for name, column in columns.items()})
        if not isinstance(results, Mapping) or results.keys() != self.adds.keys():
            found = list(results) if isinstance(results, Mapping) else type(results).__name__
            raise ArgumentError(f"the map_batches function must return a dict of {list(self.adds)}, not {found}")
        valid, added = both_valid(column.valid for column in columns.values()), {}
        for name, dtype in self.adds.items():
            values = batch.backend.xp.asarray(results[name])
            if values.shape != (batch.rows,):
                raise ArgumentError(f"map_batches got shape {values.shape} for {name!r} from {batch.rows:,} rows")
            if not np.can_cast(values.dtype, dtype, "same_kind" if dtype.kind == "f" else "safe"):
                raise ColumnTypeError(f"map_batches got {values.dtype} for {name!r}, which `adds` calls {dtype}")
            added[name] = Column.of(batch.backend, values.astype(dtype, order="C"), valid)
        return batch.adding(added)


def _zeroed_copy(column: Column) -> Array:
    values = column.values
    return (
        values.copy()
        if column.valid is None
        else column.backend.xp.where(column.valid, values, values.dtype.type(0))
    )


class Subset(Step):
    """A step that keeps the rows of a mask."""

    changes_rows = True

    @abstractmethod
    def mask(self, batch: Batch) -> Array: ...

    def cost(self) -> Cost:
        return Cost(scratch_row_bytes=48, copies=1)

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return filter(lambda batch: batch.rows, map(lambda batch: batch.where(self.mask(batch)), batches))


@dataclass(frozen=True)
class Filter(Subset):
    predicate: Term

    @property
    def reads(self) -> Collection[str]:
        return self.predicate.reads

    def cost(self) -> Cost:
        return Cost(scratch_row_bytes=10 + self.predicate.scratch_bytes, copies=1)

    def mask(self, batch: Batch) -> Array:
        column = decoded(self.predicate.compute(batch))
        return both_valid([column.values, column.valid])


@dataclass(frozen=True, eq=False)
class WithCodes(Subset):
    """One side of a split of a binned column."""

    name: str
    wanted: NDArray[np.bool_]

    @property
    def reads(self) -> Collection[str]:
        return (self.name,)

    def mask(self, batch: Batch) -> Array:
        return rows_with_codes(self.name, batch.entries[self.name], self.wanted)
