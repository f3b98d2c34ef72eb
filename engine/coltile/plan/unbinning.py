"""Reach back in a plan for the values that it bins."""

from collections.abc import Mapping
from dataclasses import replace

from coltile.plan.plan import Plan
from coltile.plan.sources.counted import Counted
from coltile.plan.sources.source import Source
from coltile.plan.sources.taken import Taken
from coltile.plan.sources.windowed import Windowed
from coltile.plan.steps.columns import Bin, Recode, Rename
from coltile.plan.steps.step import Step


def unbinned(plan: Plan) -> Plan:
    """The same rows, with raw values in each column that the plan itself bins. Its steps still see the codes.

    Such a column has the type that its bins were fitted on in the schema, and its own in the batches.
    """
    exposed, names = _exposed(plan, {name: name for name in plan.schema.bins})
    schema = plan.schema.adding({name: plan.schema.bins[name].type for name in plan.schema.bins if name in names})
    return exposed.then(Rename({name: _hidden(name) for name in names}, 0), schema)


def _hidden(name: str) -> str:
    return f"\0raw {name}"


def _exposed(plan: Plan, sought: Mapping[str, str]) -> tuple[Plan, set[str]]:
    """The plan with a hidden copy of those columns that it bins, and which they are.

    `sought` has, for each column's final name, the one that it has at the end of this plan.
    """
    steps: list[Step] = []
    found: set[str] = set()
    for step in reversed(plan.steps):
        steps.append(step)
        if isinstance(step, Rename):
            sought = {final: step.old_names.get(name, name) for final, name in sought.items()}
            continue
        if isinstance(step, Recode):
            # Its bins nest in the earlier ones, so they give the raw values the same codes.
            continue
        written = {final: name for final, name in sought.items() if name in step.writes}
        sought = {final: name for final, name in sought.items() if final not in written}
        if isinstance(step, Bin) and written:
            steps.append(Rename({_hidden(final): name for final, name in written.items()}, 0))
            found.update(written)
    source, deeper = _exposed_source(plan.source, sought)
    return replace(plan, source=source, steps=tuple(reversed(steps))), found | deeper


def _exposed_source(source: Source, sought: Mapping[str, str]) -> tuple[Source, set[str]]:
    if isinstance(source, Taken):
        inner, found = _exposed_source(source.source, sought)
        return replace(source, source=inner), found
    if isinstance(source, Counted | Windowed):
        plan, found = _exposed(source.plan, sought)
        return replace(source, plan=plan), found
    return source, set()
