"""The source that adds columns whose values depend on earlier rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from coltile.columns.batch import Batch
from coltile.columns.concat import concat
from coltile.columns.streams import rebatch
from coltile.plan.cost import Cost
from coltile.plan.plan import Plan
from coltile.plan.sources import Context, Origin, Source, Supply
from coltile.plan.steps import Assign, Step

_SHORT_HALO = 4096


@dataclass(frozen=True)
class Windowed(Source):
    """The rows of a plan whose steps keep all rows, and some of which are windows.

    A span is read with the halos of all its windows before it, and each window drops its own.
    """

    plan: Plan

    @classmethod
    def after(cls, plan: Plan) -> "Windowed":
        """Of a plan whose last step is a window. Windows on windows become one source, however many they are."""
        if not isinstance(plan.source, Windowed):
            return cls(plan)
        earlier = plan.source.plan
        return cls(Plan(earlier.source, plan.schema, earlier.steps + plan.steps))

    @cached_property
    def halo(self) -> int:
        return sum(map(_halo, self.plan.steps))

    @property
    def rows(self) -> int | None:
        return self.plan.rows

    @property
    def origins(self) -> tuple[Origin, ...]:
        return self.plan.source.origins

    def boundaries(self) -> Sequence[int] | None:
        return self.plan.source.boundaries()

    def resolve(self, supply: Supply) -> "Windowed":
        return Windowed(self.plan.resolve(supply))

    def on_host(self) -> "Source":
        return Windowed(self.plan.on_host())

    def narrow(self, names: Collection[str]) -> "Windowed":
        return Windowed(self.plan.narrow(names))

    def cost(self) -> Cost:
        # A window's inputs are copied behind its halo, and those of the batch before live on in that halo.
        return self.plan.cost() + Cost(copies=2 if self.halo else 0)

    def _with_halo(self, span: range) -> range:
        return range(max(span.start - self.halo, 0), span.stop) if span else span

    def cut(self, span: range, inputs: list[Any]) -> "Windowed":
        return Windowed(self.plan.cut(self._with_halo(span), inputs))

    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        reach = self._with_halo(span)
        batches = self.plan.source.scan(reach, context)
        if self.halo > _SHORT_HALO:
            # Each batch computes its halo again, so short ones would make the time grow with the window.
            batches = rebatch(batches, context.batch_rows)
        first_row, later_halos = reach.start, self.halo
        for step in self.plan.steps:
            if isinstance(step, Assign) and step.halo:
                later_halos -= step.halo
                first_wanted = max(span.start - later_halos, 0)
                batches = filter(None, map(_Window(step, first_row, first_wanted).advance, batches))
                first_row = first_wanted
            else:
                batches = step.run(batches, context)
        return batches


def _halo(step: Step) -> int:
    return step.halo if isinstance(step, Assign) else 0


class _Window:
    """Carries one step's halo from batch to batch."""

    def __init__(self, step: Assign, first_row: int, first_wanted: int) -> None:
        self._step = step
        self._position = first_row
        self._first_wanted = first_wanted
        self._earlier: list[Batch] = []

    def advance(self, batch: Batch) -> Batch | None:
        """The next batch with the step's columns, less the rows that are only there as its halo."""
        self._position += batch.rows
        inputs = concat([*self._earlier, batch.only(self._step.reads)])
        self._earlier = [inputs.slice(inputs.rows - self._step.halo, inputs.rows)]
        rows = min(batch.rows, self._position - self._first_wanted)
        if rows <= 0:
            return None
        cut_off = self._position > inputs.rows
        added = self._step.computed(inputs, cut_off).slice(inputs.rows - rows, inputs.rows)
        return batch.slice(batch.rows - rows, batch.rows).adding(added.entries)
