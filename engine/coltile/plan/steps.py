"""What a plan does to each batch that its source gives: keep rows, bin, compute, rename and score.

A step turns a stream of batches into another, and looks at one row at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.applying import SEARCH_BYTES, Binner, recode
from coltile.binning.coercion import rounds_values
from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch
from coltile.columns.column import Column, both_valid
from coltile.devices import Array
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.expr import Term
from coltile.expr.elementwise import nan_as_null
from coltile.models.scorer import Scorer
from coltile.models.tables import taken_for_codes
from coltile.plan.cost import HASHED_CATEGORY_BYTES, WORD_BYTES, Buffer, Cost, live_columns, scratch, width
from coltile.plan.sources import Context, Supply
from coltile.types.bins import FeatureBins

_WIDEST_CODE_BYTES = 4
_INDEX_BYTES_PER_CODE = 256
_EDGE_COPIES = 6
"""As given, in the column's type, as a category's values, and padded to a full tree in two orders."""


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

    @property
    def pending(self) -> bool:
        """Whether `resolve` has a pass over the data to make."""
        return False

    def resolve(self, supply: Supply) -> Self:
        """This step with the side inputs that it asks `supply` for."""
        return self

    def narrow(self, live: Collection[str]) -> Self | None:
        """This step when only the `live` columns are used after it, or None if it is then of no use."""
        return self if not self.writes or any(name in live for name in self.writes) else None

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


class Subset(Step):
    """A step that keeps the rows of a mask."""

    changes_rows = True

    @abstractmethod
    def mask(self, batch: Batch) -> Array: ...

    @abstractmethod
    def mask_buffers(self) -> Iterable[Buffer]:
        """What making the mask takes."""

    def cost(self) -> Cost:
        kept = scratch("a mask, and the numbers of the rows that it keeps", 2 + WORD_BYTES)
        return Cost.of(*self.mask_buffers(), kept, copies=1)

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return filter(lambda batch: batch.rows, map(lambda batch: batch.where(self.mask(batch)), batches))


@dataclass(frozen=True)
class Filter(Subset):
    predicate: Term

    @property
    def reads(self) -> Collection[str]:
        return self.predicate.reads

    def mask_buffers(self) -> Iterable[Buffer]:
        return [scratch("a predicate's temporaries", self.predicate.scratch_bytes)]

    def mask(self, batch: Batch) -> Array:
        column = decoded(self.predicate.compute(batch))
        return both_valid([column.values, column.valid])


def _point_bytes(feature: FeatureBins) -> int:
    """Strings are looked up where the job's bins have them."""
    points = feature.points
    return (
        HASHED_CATEGORY_BYTES * len(points) if isinstance(points, pa.Array) else int(_EDGE_COPIES * points.nbytes)
    )


@dataclass(frozen=True)
class Coding(Step):
    """A step that leaves some columns as the codes of these bins."""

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


@dataclass(frozen=True)
class Bin(Coding):
    def cost(self) -> Cost:
        features = self.bins.values()
        halves = sum(feature.type == pa.float16() for feature in features)
        index_bytes = sum(min(SEARCH_BYTES, _INDEX_BYTES_PER_CODE * feature.num_codes) for feature in features)
        return Cost.of(
            live_columns("codes", sum(feature.dtype.itemsize for feature in features)),
            scratch("a dictionary's positions, as words and without nulls", 2 * WORD_BYTES),
            scratch("the values that they or a category's codes stand for", WORD_BYTES),
            scratch("float16 columns as float32", 4 * halves),
            scratch("wider numbers, rounded to the bins' floats", 4 * sum(map(rounds_values, features))),
            Buffer("scratch", "search indexes", "device", index_bytes),
            Buffer("scratch", "edges and categories", "device", sum(map(_point_bytes, features))),
        )

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        if not self.bins:
            # The source has done it all.
            return iter(batches)
        binner = Binner(self.bins, context.backend)
        return map(lambda batch: batch.adding(binner(batch.columns(self.bins)), self.bins), batches)


@dataclass(frozen=True)
class Recode(Coding):
    tables: Mapping[str, NDArray[Any]]
    """For each column, the new code of each old one."""

    def narrow(self, live: Collection[str]) -> Self | None:
        step = super().narrow(live)
        return step and replace(step, tables={name: self.tables[name] for name in step.bins})

    def cost(self) -> Cost:
        return Cost.of(
            live_columns("new codes", sum(feature.dtype.itemsize for feature in self.bins.values())),
            scratch("one column's codes, as words", WORD_BYTES),
            Buffer("scratch", "tables of new codes", "device", 2 * sum(t.nbytes for t in self.tables.values())),
        )

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(lambda batch: batch.adding(recode(batch.columns(self.bins), self.tables), self.bins), batches)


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
        terms = self.terms.values()
        return Cost.of(
            live_columns("computed columns", sum(width(term.type) for term in terms)),
            scratch("an expression's temporaries", max(term.scratch_bytes for term in terms)),
            Buffer("scratch", "joined tables", "device", sum(term.table_bytes for term in terms)),
            halo=self.halo,
        )

    def computed(self, batch: Batch, cut_off: bool = False) -> Batch:
        """Just the new columns. `cut_off` is as for `Term.compute`."""
        columns = {name: term.compute(batch, cut_off) for name, term in self.terms.items()}
        return Batch(batch.backend, batch.rows, columns)

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(lambda batch: batch.adding(self.computed(batch).entries), batches)


@dataclass(frozen=True)
class Rename(Step):
    old_names: Mapping[str, str]
    """By the new name."""
    bundled_bytes: int
    """What a row's renamed codes take if they come in bundles, which know their features by name."""

    @property
    def reads(self) -> Collection[str]:
        return self.old_names.values()

    @property
    def writes(self) -> Collection[str]:
        return self.old_names

    def narrow(self, live: Collection[str]) -> Self | None:
        old_names = {name: self.old_names[name] for name in live if name in self.old_names}
        bundled_bytes = min(self.bundled_bytes, _WIDEST_CODE_BYTES * len(old_names))
        return replace(self, old_names=old_names, bundled_bytes=bundled_bytes) if old_names else None

    def cost(self) -> Cost:
        return Cost.of(live_columns("renamed codes", self.bundled_bytes))

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(self._renamed, batches)

    def _renamed(self, batch: Batch) -> Batch:
        columns = batch.columns(self.reads)
        bins = {new: batch.bins[old] for new, old in self.old_names.items() if old in batch.bins}
        return batch.adding({new: columns[old] for new, old in self.old_names.items()}, bins)


@dataclass(frozen=True)
class MapBatches(Step):
    function: Callable[[dict[str, Array]], Mapping[str, Array]]
    inputs: Mapping[str, str]
    """For each name that the function knows, the column with its values."""
    adds: Mapping[str, np.dtype[Any]]

    @property
    def reads(self) -> Collection[str]:
        return self.inputs.values()

    @property
    def writes(self) -> Collection[str]:
        return self.adds

    def cost(self) -> Cost:
        # Nobody knows what the function holds; two temporaries for each array is an allowance.
        arrays = len(self.inputs) + len(self.adds)
        return Cost.of(
            live_columns("mapped columns", sum(dtype.itemsize + 1 for dtype in self.adds.values())),
            scratch("copies of a function's inputs", WORD_BYTES * len(self.inputs)),
            scratch("its temporaries", 2 * WORD_BYTES * arrays),
        )

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(self._apply, filter(lambda batch: batch.rows, batches))

    def _apply(self, batch: Batch) -> Batch:
        columns = {name: nan_as_null(decoded(batch.column(held))) for name, held in self.inputs.items()}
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
            added[name] = nan_as_null(Column.of(batch.backend, values.astype(dtype, order="C"), valid))
        return batch.adding(added)


def _zeroed_copy(column: Column) -> Array:
    values = column.values
    return (
        values.copy()
        if column.valid is None
        else column.backend.xp.where(column.valid, values, values.dtype.type(0))
    )


@dataclass(frozen=True)
class Predict(Step):
    scorer: Scorer
    coding: tuple[Step, ...]
    """They give the features the model's bins, a batch for a batch. Only the scorer sees what they make."""
    names: tuple[str, ...]
    """A column for each output."""

    @property
    def reads(self) -> Collection[str]:
        return (*self.scorer.bins, *self.scorer.offsets, *(n for step in self._unbinning for n in step.reads))

    @property
    def _unbinning(self) -> list[Assign]:
        return [step for step in self.coding if isinstance(step, Assign)]

    @property
    def writes(self) -> Collection[str]:
        return self.names

    def apart(self, live: Collection[str]) -> tuple[Bin, Self]:
        """The same as two steps, if only the `live` columns are used after it. The first bins all the others."""
        live = {*live, *(name for step in self._unbinning for name in step.writes)}
        pending = {name: f for step in self.coding if isinstance(step, Bin) for name, f in step.bins.items()}
        own = Bin({name: feature for name, feature in pending.items() if name in live})
        coding = tuple(own if isinstance(step, Bin) else step for step in self.coding)
        return Bin({name: f for name, f in pending.items() if name not in live}), replace(self, coding=coding)

    def cost(self) -> Cost:
        scorer = self.scorer
        own = Cost.of(
            live_columns("predictions", scorer.outputs * scorer.dtype.itemsize),
            scratch("bundled features as columns, and margins on their way to predictions", scorer.scratch_bytes),
            Buffer("scratch", "the model", "device", scorer.model_bytes),
        )
        return sum((step.cost() for step in self.coding), own)

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        waiting: list[Batch] = []

        def set_aside(batch: Batch) -> Batch:
            waiting.append(batch)
            return batch

        coded: Iterable[Batch] = map(set_aside, batches)
        for step in self.coding:
            coded = step.run(coded, context)
        return map(lambda batch: waiting.pop().adding(self._scores(batch)), coded)

    def _scores(self, coded: Batch) -> dict[str, Column]:
        scores = self.scorer(coded)
        return {name: Column.of(coded.backend, scores[output]) for output, name in enumerate(self.names)}


@dataclass(frozen=True)
class MarkCodes(Coding):
    """Takes columns of plain integers for codes."""

    def cost(self) -> Cost:
        return Cost.of(
            live_columns("codes", sum(feature.dtype.itemsize for feature in self.bins.values())),
            scratch("a dictionary's positions and values, as words", 3 * WORD_BYTES),
        )

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(lambda batch: taken_for_codes(batch, self.bins), batches)
