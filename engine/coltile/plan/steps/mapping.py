"""The step that adds columns with a user's function."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch
from coltile.columns.column import Column, both_valid
from coltile.devices import Array
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.expr.elementwise import nan_as_null
from coltile.plan.cost import WORD_BYTES, Cost, live_columns, scratch
from coltile.plan.sources.source import Context
from coltile.plan.steps.step import Step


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

    def narrow(self, live: Collection[str]) -> Self | None:
        return self if any(name in live for name in self.adds) else None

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
