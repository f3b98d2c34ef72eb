"""Follow columns through a plan: their lineage, and the values of binned ones, raw or as the codes tell them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from coltile.expr import bind, col
from coltile.expr.raw import Binned
from coltile.plan.plan import Plan, unique_name
from coltile.plan.steps import Assign, Rename, Step
from coltile.types.bins import FeatureBins
from coltile.types.lineage import Lineage, Recipe, raw_name
from coltile.types.schema import Schema


def unbinned(plan: Plan, names: Iterable[str]) -> Plan:
    """With values in place of the codes of these columns. What the codes cannot tell is refused."""
    schema = plan.schema
    if not (terms := {name: bind(col(name), schema) for name in names if name in schema.bins}):
        return plan
    lineage = {name: schema.lineage_of(name).of_values() for name in terms}
    return plan.then(
        Assign(terms), schema.adding({name: term.type for name, term in terms.items()}).noting(lineage)
    )


def value_column(plan: Plan, name: str, missing_matters: bool = True) -> tuple[Plan, str]:
    """A plan with the same columns, and the name of one, hidden if need be, that has this column's values.

    Unless `missing_matters`, the missing code is null, whatever it may hide.
    """
    schema = plan.schema
    schema.type_of(name)
    if name not in schema.bins:
        return plan, name
    if schema.has_raw(name):
        return plan, raw_name(name)
    term = Binned(name, schema.bins[name], schema.lineage_of(name)).values(missing_matters)
    return plan.then(Assign({raw_name(name): term})), raw_name(name)


def has_values(plan: Plan, name: str) -> bool:
    """Whether a column is unbinned, or has bins that were made for single values and these can be had."""
    schema = plan.schema
    if (feature := schema.bins.get(name)) is None or feature.tells_values(schema.lineage_of(name)):
        return True
    return schema.has_raw(name) and _lists_each(feature)


def _lists_each(feature: FeatureBins) -> bool:
    """A fit that gave each category a code has left the one for others to those that it never saw."""
    if feature.categorical:
        return feature.shared is None and feature.fitted is not None
    return feature.values is not None


def for_export(plan: Plan) -> Plan:
    """The raw column answers for bins of single values, wherever their codes may not."""
    names = [name for name in plan.schema.bins if _needs_raw(plan.schema, name)]
    plan = unbinned(plan, names)
    lineage = {name: replace(plan.schema.lineage_of(name), was_feature=True) for name in names}
    return replace(plan, schema=plan.schema.noting(lineage))


def _needs_raw(schema: Schema, name: str) -> bool:
    feature, lineage = schema.bins[name], schema.lineage_of(name)
    is_untold = _lists_each(feature) and not feature.tells_values(lineage)
    return schema.has_raw(name) and (is_untold or feature.hides_values(lineage))


def without_raw(plan: Plan) -> Plan:
    """For rows of which only the codes will be used, so that no pass counts what their bins fold away."""
    return replace(plan, schema=plan.schema.without_raw())


def computed_lineage(schema: Schema, name: str, reads: Collection[str], reads_codes: bool) -> Lineage:
    """Of a column that is made from others, and may replace one."""
    inputs = [schema.lineage_of(read) for read in reads]
    return Lineage(
        from_codes=reads_codes or any(each.from_codes for each in inputs),
        was_feature=name in schema.bins or schema.lineage_of(name).was_feature,
        draws=frozenset(salt for each in inputs for salt in each.draws),
        version=unique_name(),
    )


def recorded(before: Plan, schema: Schema, recipes: Mapping[str, Recipe | None]) -> Schema:
    """`schema` with the records of the columns that a step after `before` makes, or None for no record."""
    named, in_source = {}, {name for origin in before.source.origins for name in origin.names}
    for name, recipe in recipes.items():
        earlier = before.schema.lineage_of(name).recipe
        replaces = earlier.replaces if earlier else name in before.schema.types or name in in_source
        if recipe is None and replaces:
            recipe = Recipe.leaf("opaque", name, schema.raw_type_of(name))
        # Codes have guards of their own.
        named[name] = None if recipe is None or schema.lineage_of(name).from_codes else recipe.named(name, replaces)
    return schema.with_recipes(named)


def noting_draw(plan: Plan, key: str, salt: int) -> Schema:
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
