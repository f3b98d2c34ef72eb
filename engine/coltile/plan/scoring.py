"""Extend a plan by a model's scores, or by the features of a model, a store or some bins."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from coltile.errors import ArgumentError, ColumnTypeError, Message, Remedy
from coltile.expr import Expr
from coltile.models.preparation import Preparation, repeated
from coltile.models.scorer import Predictor, Scorer
from coltile.plan import building
from coltile.plan.plan import Plan
from coltile.plan.steps import Predict, Rename
from coltile.plan.values import computed_lineage, recorded, unbinned
from coltile.types.bins import Bins, recipes_of
from coltile.types.dtypes import arrow_type
from coltile.types.lineage import Recipe
from coltile.types.schema import Schema, as_names


def with_predictions(plan: Plan, model: Predictor, name: str, margin: bool, prepared: bool | None = None) -> Plan:
    if not isinstance(model, Predictor):
        raise ColumnTypeError(
            f"with_predictions() takes a Model, not {type(model).__name__}: see load_model() and from_booster()"
        )
    made = model._preparation.expressions(plan.schema, prepared)
    # The features that are made are the model's affair, so the columns in their way are set aside.
    aside = {f"\0aside {each}": each for each in made if each in plan.schema.types}
    code_bytes = sum(plan.schema.bins[each].dtype.itemsize for each in made if each in plan.schema.bins)
    ready = plan.then(Rename(aside, code_bytes)) if aside else plan
    ready = building.with_columns(ready, made) if made else ready
    scorer, (name,) = model._scorer_for(ready.schema, bool(margin)), as_names([name])
    result = scored(ready, scorer, names := prediction_names(model, scorer, name))
    if back := {each: hidden for hidden, each in aside.items() if each not in names}:
        result = result.then(Rename(back, 0))
    scores = result.schema.select(names)
    return replace(result, schema=plan.schema.adding(scores.types).noting(scores.lineage))


def with_features(plan: Plan, preparation: Preparation, prepared: bool | None) -> Plan:
    """With the features that the rows lack or have raw. The plan itself if there is none."""
    return _with_made(plan, preparation.expressions(plan.schema, prepared), preparation.recipes)


def _with_made(plan: Plan, made: Mapping[str, Expr], recipes: Mapping[str, Recipe]) -> Plan:
    """The new columns have the recipes that they follow, not those of their expressions."""
    if not made:
        return plan
    plan = building.with_columns(plan, made)
    return replace(plan, schema=plan.schema.with_recipes({name: recipes[name] for name in made}))


def like_bins(plan: Plan, bins: Bins, prepared: bool | None) -> Plan:
    """With the columns that are about to get these bins as they were when those were fitted."""
    recipes = {name: each for name, each in recipes_of(bins).items() if name not in plan.schema.bins}
    return made_alike(plan, recipes, prepared, "where the bins were fitted")


def like_store(plan: Plan, stored: Schema, appends: bool, prepared: bool | None) -> Plan:
    """With the columns that are about to join a store's, or to replace them, made as those were."""
    recipes, given = stored.recipes, plan.schema
    if not appends:
        # What replaces a constant has nothing of it, unless it takes over its bins.
        names = (name for name in given.types if name in recipes and (recipes[name].inputs or name in stored.bins))
        recipes = {name: recipes[name] for name in names}
    made = made_alike(plan, recipes, prepared, "in the store")
    if appends and prepared is None:
        # These steps do no harm to rows that have been through them.
        present = (name for name in recipes if name in given.types and name not in given.bins)
        raw = [name for name in present if not given.lineage_of(name).recipe and recipes[name].is_idempotent(name)]
        made = _with_made(made, {name: repeated(name, recipes[name], given.types[name]) for name in raw}, recipes)
    inputs = Preparation(recipes).types if prepared is False else {}
    return building.drop(made, [name for name in inputs if name in given.types and name not in stored.types])


def made_alike(plan: Plan, recipes: Mapping[str, Recipe], prepared: bool | None, where: str) -> Plan:
    """For rows that will be mixed with others or coded like them. That cannot be undone, so nothing is guessed."""
    schema = plan.schema
    doubtful = schema.may_be_raw(recipes)
    if prepared is None and doubtful:
        problem = f"{where}, {doubtful[0]!r} took the place of a source's column, and this may be either: pass "
        remedy = Remedy("prepared", False), " to have it made alike, or if it is already ", Remedy("prepared", True)
        if recipes[doubtful[0]].is_opaque:
            raise ArgumentError(Message(problem, remedy[-1], " once you have made it alike"))
        raise ArgumentError(Message(problem, *remedy))
    if prepared is None:
        return plan
    # A constant, such as the month of a file, says nothing of other rows.
    recipes = {name: each for name, each in recipes.items() if each.inputs or name in doubtful}
    if not prepared:
        return with_features(plan, Preparation(recipes), False)
    unrecorded = (name for name in recipes if name in schema.types and not schema.lineage_of(name).recipe)
    return replace(plan, schema=schema.with_recipes({name: recipes[name] for name in (*unrecorded, *doubtful)}))


def prediction_names(model: Predictor, scorer: Scorer, name: str) -> list[str]:
    return [name] if scorer.outputs == 1 else [f"{name}_{each}" for each in model._output_names(scorer.outputs)]


def scored(plan: Plan, scorer: Scorer, names: Sequence[str]) -> Plan:
    coding = tuple(building.bin(plan, scorer.bins).steps[len(plan.steps) :])
    if offsets := [name for name in scorer.offsets if name in plan.schema.bins]:
        coding += unbinned(plan, offsets).steps[len(plan.steps) :]
    # Nothing here has a use for the raw values that a `bin` sets aside.
    coding = tuple(step for step in coding if not isinstance(step, Rename))
    schema = plan.schema.adding(dict.fromkeys(names, arrow_type(scorer.dtype)))
    lineage = {name: computed_lineage(plan.schema, name, (), False) for name in names}
    return plan.then(
        Predict(scorer, coding, tuple(names)), recorded(plan, schema.noting(lineage), dict.fromkeys(names))
    )
