"""The step that takes columns of plain integers for the codes of some bins."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.errors import ArgumentError
from coltile.plan.cost import WORD_BYTES, Cost, live_columns, scratch
from coltile.plan.sources.source import Context
from coltile.plan.steps.step import Step
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import kind_of


@dataclass(frozen=True)
class MarkCodes(Step):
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
        return Cost.of(
            live_columns("codes", sum(feature.dtype.itemsize for feature in self.bins.values())),
            scratch("a dictionary's positions and values, as words", 3 * WORD_BYTES),
        )

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(self.marked, batches)

    def marked(self, batch: Batch) -> Batch:
        columns = batch.columns(self.bins)
        return batch.adding({name: self._codes(name, column) for name, column in columns.items()}, self.bins)

    def _codes(self, name: str, column: Column) -> Column:
        column, feature = decoded(column), self.bins[name]
        values, whole = column.values, kind_of(column.type) == "int" and not column.null_count
        if len(values) and not (whole and int(values.min()) >= 0 and int(values.max()) < feature.num_codes):
            raise ArgumentError(
                f"with binned=True, column {name!r} must hold codes from 0 to {feature.num_codes - 1}"
            )
        return Column.of(column.backend, values.astype(feature.dtype))
