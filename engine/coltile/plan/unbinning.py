"""Reach back in a plan for the values that it bins."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from coltile.plan.cost import Cost
from coltile.plan.plan import Plan
from coltile.plan.sources.counted import Counted
from coltile.plan.sources.source import Context, Source
from coltile.plan.sources.taken import Taken
from coltile.plan.sources.windowed import Windowed
from coltile.plan.steps.columns import Bin
from coltile.plan.steps.step import Step
from coltile.table.batch import Batch


def unbinned(plan: Plan) -> Plan:
    """The same rows, with raw values in each column that the plan itself bins. Its steps still see the codes.

    Such a column has the type that its bins were fitted on in the schema, and its own in the batches.
    """
    exposed, names = _exposed(plan, set(plan.schema.bins))
    schema = plan.schema.adding({name: plan.schema.bins[name].type for name in names})
    return exposed.then(_Alias({name: _hidden(name) for name in names}), schema)


def _hidden(name: str) -> str:
    return f"\0raw {name}"


def _exposed(plan: Plan, names: set[str]) -> tuple[Plan, set[str]]:
    """The plan with a hidden copy of those columns that it bins, and their names."""
    steps: list[Step] = []
    found: set[str] = set()
    for step in reversed(plan.steps):
        steps.append(step)
        written = names.intersection(step.writes)
        names = names - written
        if isinstance(step, Bin) and written:
            steps.append(_Alias({_hidden(name): name for name in written}))
            found |= written
    source, deeper = _exposed_source(plan.source, names)
    return replace(plan, source=source, steps=tuple(reversed(steps))), found | deeper


def _exposed_source(source: Source, names: set[str]) -> tuple[Source, set[str]]:
    if isinstance(source, Taken):
        inner, found = _exposed_source(source.source, names)
        return replace(source, source=inner), found
    if isinstance(source, Counted | Windowed):
        plan, found = _exposed(source.plan, names)
        return replace(source, plan=plan), found
    return source, set()


@dataclass(frozen=True)
class _Alias(Step):
    sources: Mapping[str, str]
    """For each new name, the column that it stands for."""

    @property
    def reads(self) -> Collection[str]:
        return self.sources.values()

    @property
    def writes(self) -> Collection[str]:
        return self.sources

    def narrow(self, live: Collection[str]) -> Self | None:
        sources = {name: self.sources[name] for name in live if name in self.sources}
        return replace(self, sources=sources) if sources else None

    def cost(self) -> Cost:
        return Cost()

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        pairs = self.sources.items()
        return map(lambda batch: batch.adding({name: batch.column(source) for name, source in pairs}), batches)
