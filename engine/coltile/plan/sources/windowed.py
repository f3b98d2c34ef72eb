"""The source that adds columns whose values depend on earlier rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from coltile.plan.cost import Cost
from coltile.plan.plan import Plan
from coltile.plan.sources.source import Context, Counter, Origin, Source
from coltile.plan.steps.step import Assign
from coltile.table.batch import Batch
from coltile.table.concat import concat
from coltile.table.streams import rebatch

_SHORT_HALO = 4096


@dataclass(frozen=True)
class Windowed(Source):
    """Reads a halo of rows before each span, and carries it from batch to batch."""

    plan: Plan
    assign: Assign
    names: tuple[str, ...] = ()

    @property
    def rows(self) -> int | None:
        return self.plan.rows

    @property
    def origin(self) -> Origin:
        return self.plan.origin

    def boundaries(self) -> Sequence[int] | None:
        return self.plan.boundaries()

    def resolve(self, counter: Counter) -> Self:
        return replace(self, plan=self.plan.resolve(counter))

    def narrow(self, names: Collection[str]) -> Source:
        if (assign := self.assign.narrow(names)) is None:
            return self.plan.narrow(names)
        needed = {name: None for name in names if name not in assign.writes} | dict.fromkeys(assign.reads)
        return Windowed(self.plan.narrow(needed), assign, tuple(names))

    def cost(self) -> Cost:
        return self.plan.cost() + self.assign.cost() + Cost(copies=2, halo=self.assign.halo)

    def _with_halo(self, span: range) -> range:
        return range(max(span.start - self.assign.halo, 0), span.stop) if span else span

    def cut(self, span: range, inputs: list[Any]) -> Self:
        return replace(self, plan=self.plan.cut(self._with_halo(span), inputs))

    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        halo, reach, reads = self.assign.halo, self._with_halo(span), self.assign.reads
        batches = self.plan.scan(reach, context)
        if halo > _SHORT_HALO:
            # Each batch computes its halo again, so short ones would make the time grow with the window.
            batches = rebatch(batches, context.batch_rows)
        position = reach.start
        earlier: list[Batch] = []
        for batch in batches:
            position += batch.rows
            inputs = concat([*earlier, batch.only(reads)])
            earlier = [inputs.slice(inputs.rows - halo, inputs.rows)]
            if position > span.start:
                rows = min(batch.rows, position - span.start)
                cut_off = position > inputs.rows
                added = self.assign.computed(inputs, cut_off).slice(inputs.rows - rows, inputs.rows)
                yield batch.slice(batch.rows - rows, batch.rows).adding(added.entries).only(self.names)
            del batch, inputs
