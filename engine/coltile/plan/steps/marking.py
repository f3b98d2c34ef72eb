"""The step that takes columns of plain integers for the codes of some bins."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from coltile.columns.batch import Batch
from coltile.models.tables import taken_for_codes
from coltile.plan.cost import WORD_BYTES, Cost, live_columns, scratch
from coltile.plan.sources.source import Context
from coltile.plan.steps.step import Step
from coltile.types.bins import FeatureBins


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
        return map(lambda batch: taken_for_codes(batch, self.bins), batches)
