"""Follow each column's lineage through the steps that make columns or draw by them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from coltile.plan.plan import Plan, unique_name
from coltile.plan.steps.columns import Assign, Rename
from coltile.plan.steps.step import Step
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import LABELS, kind_of, value_type
from coltile.types.lineage import Lineage
from coltile.types.schema import Schema


def computed(schema: Schema, reads: Collection[str], reads_codes: bool) -> Lineage:
    """Of a new column that is made from others."""
    inputs = [schema.lineage_of(name) for name in reads]
    return Lineage(
        from_codes=reads_codes or any(each.from_codes for each in inputs),
        draws=frozenset(salt for each in inputs for salt in each.draws),
        version=unique_name(),
    )


def binned(plan: Plan, bins: Mapping[str, FeatureBins]) -> dict[str, Lineage]:
    """Of the columns of a plan, once they hold the codes of these bins."""
    return {name: _binned(plan, name, feature) for name, feature in bins.items()}


def _binned(plan: Plan, name: str, feature: FeatureBins) -> Lineage:
    fitted, type = feature.fitted, value_type(plan.schema.types[name])
    covered = (
        fitted is not None
        and fitted.version == plan.schema.version_of(name)
        and fitted.ancestry == plan.ancestry[: len(fitted.ancestry)]
    )
    kinds = {kind_of(type), kind_of(feature.type)}
    same_scale = type == feature.type or kinds == {"int"} or "null" in kinds or kinds <= set(LABELS)
    return Lineage(
        covered=covered,
        retyped=not same_scale,
        had_nan=fitted is not None and fitted.had_nan,
        draws=plan.schema.lineage_of(name).draws,
    )


def recoded(schema: Schema, name: str, feature: FeatureBins) -> Lineage:
    """Of a binned column, once a table has given it the codes of coarser bins."""
    old, known = schema.bins[name], schema.lineage_of(name)
    if feature.categorical:
        keeps_all = old.categorical and set(old.listed.points.tolist()) <= set(feature.listed.points.tolist())
    else:
        keeps_all = feature.values is None
    return replace(known, covered=known.covered and bool(keeps_all))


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
