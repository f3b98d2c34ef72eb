"""A source and the steps that follow it."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from coltile.plan.cost import Cost
from coltile.plan.sources.source import Context, Counter, Origin, Source
from coltile.plan.steps.step import Keep, Step
from coltile.table.batch import Batch
from coltile.types.schema import Schema, require_flat


@dataclass(frozen=True)
class Plan(Source):
    """Spans number the rows of the source. Where the plan is `exact`, they number its own rows too."""

    source: Source
    schema: Schema
    steps: tuple[Step, ...] = ()
    draws: int = 0
    """How many random steps came before, which keeps the next one independent of them."""
    subset: bool = False
    """Whether rows have been dropped or moved since the data was last read, saved or persisted."""
    renumbered: bool = False
    """Whether a row's position can differ from its source row number."""

    @property
    def exact(self) -> bool:
        return not any(step.changes_rows for step in self.steps)

    @property
    def known_rows(self) -> int | None:
        """How many rows come out, where that is known without a pass."""
        return self.rows if self.exact else None

    @property
    def growth(self) -> float:
        return math.prod(step.growth for step in self.steps)

    def then(self, step: Step, schema: Schema | None = None) -> "Plan":
        plan = replace(self, steps=(*self.steps, step), schema=schema or self.schema)
        return replace(plan, subset=True, renumbered=True) if step.changes_rows else plan

    @property
    def rows(self) -> int | None:
        return self.source.rows

    @property
    def origin(self) -> Origin:
        return self.source.origin

    def boundaries(self) -> Sequence[int] | None:
        return self.source.boundaries()

    def resolve(self, counter: Counter) -> Self:
        return replace(self, source=self.source.resolve(counter))

    def narrow(self, names: Collection[str]) -> "Plan":
        """One backward pass finds what each step must leave behind, and so what must be read."""
        schema = self.schema.select([name for name in names if name in self.schema.types])
        for name, type in schema.types.items():
            require_flat(name, type)
        live = dict.fromkeys(names)
        steps: list[Step] = []
        for step in reversed(self.steps):
            if (narrowed := step.narrow(live)) is not None:
                steps += [Keep(tuple(live)), narrowed]
                written = narrowed.writes
                live = {name: None for name in live if name not in written} | dict.fromkeys(narrowed.reads)
        return Plan(self.source.narrow(live), schema, tuple(reversed(steps)))

    def cost(self) -> Cost:
        # Steps run one after another, so they share their scratch space.
        costs = [step.cost() for step in self.steps]
        scratch = Cost(scratch_row_bytes=max((cost.scratch_row_bytes for cost in costs), default=0))
        return sum((replace(cost, scratch_row_bytes=0) for cost in costs), self.source.cost() + scratch)

    def cut(self, span: range, inputs: list[Any]) -> "Plan":
        return replace(self, source=self.source.cut(span, inputs))

    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        batches = self.source.scan(span, context)
        for step in self.steps:
            batches = step.run(batches, context)
        return batches
