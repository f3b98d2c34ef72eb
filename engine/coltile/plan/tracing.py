"""Follow each column's lineage through the steps that make columns or draw by them."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from coltile.plan.plan import Plan, unique_name
from coltile.plan.steps.columns import Assign, Rename
from coltile.plan.steps.step import Step
from coltile.types.lineage import Lineage
from coltile.types.schema import Schema


def computed(schema: Schema, name: str, reads: Collection[str], reads_codes: bool) -> Lineage:
    """Of a column that is made from others, and may replace one."""
    inputs = [schema.lineage_of(read) for read in reads]
    return Lineage(
        from_codes=reads_codes or any(each.from_codes for each in inputs),
        was_feature=name in schema.bins or schema.lineage_of(name).was_feature,
        draws=frozenset(salt for each in inputs for salt in each.draws),
        version=unique_name(),
    )


def drawn(plan: Plan, key: str, salt: int) -> Schema:
    """The schema with a note of the draw on its key, and on the columns that may be copies of that."""
    family = {key}
    for step in (*reversed(plan.steps), *plan.steps):
        for pair in _made_of_one(step):
            if not family.isdisjoint(pair):
                family.update(pair)
    known = {name: plan.schema.lineage_of(name) for name in family if name in plan.schema.types}
    return plan.schema.noting({name: replace(each, draws=each.draws | {salt}) for name, each in known.items()})


def _made_of_one(step: Step) -> Iterable[tuple[str, ...]]:
    """Each column that the step makes from a single other, with that other."""
    if isinstance(step, Assign):
        return [(name, *term.reads) for name, term in step.terms.items() if len(term.reads) == 1]
    return step.old_names.items() if isinstance(step, Rename) else ()
