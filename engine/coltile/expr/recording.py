"""From expressions and joins to recipes, from a recipe back to an expression, and whether recipes agree."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import pyarrow as pa

from coltile.columns.column import Column
from coltile.errors import ColumnTypeError
from coltile.expr.binding import bind
from coltile.expr.lookup import column_from_json, column_to_json
from coltile.expr.terms import operands_first
from coltile.types.dtypes import TEMPORAL, is_ordered, kind_of, time_unit, type_from_json, type_to_json, value_type
from coltile.types.expressions import Expr, as_expr, col
from coltile.types.lineage import LEAVES, Lineage, Recipe, Step, literal_from_json, literal_to_json
from coltile.types.schema import Schema, as_names

_MOST_STEPS = 4096
_UNRECORDED = ("codes", "shift", "rolling")
_UTC = ("Etc/UTC", "+00:00")
_CALENDAR_PARTS = ("year", "month", "day", "weekday", "hour", "minute")


def recipe_of(value: Any, schema: Schema) -> Recipe | None:
    """Of an expression that `bind` has accepted. None if it cannot be recorded."""
    order = operands_first(as_expr(value))
    steps: dict[str, Step] = {}
    inputs: dict[str, pa.DataType] = {}
    keys: list[str] = []
    through: set[str] = set()
    for expr, places in order:
        if expr.op == "col":
            (name,) = expr.options
            # The order of categories is no part of a single record.
            if len(order) > 1 and is_ordered(schema.raw_type_of(name)):
                return None
            own = schema.recipe_or_input(name)
            steps |= own.steps
            inputs |= own.inputs
            through |= own.through
            if own.hides_input(name) and own.steps[own.key].op != "opaque":
                through.add(name)
            keys.append(own.key)
            continue
        if expr.op in _UNRECORDED or len(steps) >= _MOST_STEPS:
            return None
        try:
            step = Step.of(expr.op, [keys[place] for place in places], *_options_to_json(expr))
        except (TypeError, ValueError):
            return None
        keys.append(step.key)
        steps[keys[-1]] = step
    return Recipe(steps, inputs, through=frozenset(through))


def lookup_recipe(schema: Schema, keys: Mapping[str, Column], values: Column) -> Recipe | None:
    """Of a column that a join adds, from the table's keys and its values."""
    columns = tuple(Expr("col", (), (name,)) for name in keys)
    return recipe_of(Expr("lookup", columns, (list(keys), list(keys.values()), values)), schema)


def _options_to_json(expr: Expr) -> Sequence[Any]:
    match expr.op, expr.options:
        case "literal", (value,):
            return [literal_to_json(value)]
        case "cast", (type,):
            return [type_to_json(type)]
        case "is_in", (values,):
            # A set's order differs between processes.
            return [sorted(map(literal_to_json, values), key=json.dumps)]
        case "lookup", (names, keys, values):
            return [names, list(map(column_to_json, keys)), column_to_json(values)]
    return expr.options


def _options_from_json(step: Step) -> tuple[Any, ...]:
    match step.op, json.loads(step.options):
        case "literal", [value]:
            return (literal_from_json(value),)
        case "cast", [type]:
            return (type_from_json(type),)
        case "is_in", [list(values)]:
            return (tuple(map(literal_from_json, values)),)
        case "lookup", [names, keys, values]:
            *keys, values = columns = [column_from_json(each) for each in (*keys, values)]
            if len(values) and all(len(each) == len(values) for each in columns):
                return as_names(names), keys, values
        case "round", [int(decimals)] if 0 <= decimals <= 300:
            return (decimals,)
        case "dt", [part] if part in _CALENDAR_PARTS:
            return (part,)
        case op, [] if op not in _UNRECORDED:
            return ()
    raise ValueError(f"there is no step {step.op!r} with the options {step.options[:80]}")


def expression_of(recipe: Recipe, given: Mapping[str, str], read: Callable[[Step, str | None], Expr]) -> Expr:
    """`given` names the column that holds a step's result already, by the step's key.

    `read` gives the expression for such a step and its column, or is asked for a leaf that no column holds.
    """
    needed = {recipe.key}
    for key, step in reversed(recipe.steps.items()):
        if key in needed and key not in given:
            needed.update(step.operands)
    made: dict[str, Expr] = {}
    for key, step in recipe.steps.items():
        if key in needed and (key in given or step.op in LEAVES):
            made[key] = read(step, given.get(key))
        elif key in needed:
            made[key] = Expr(step.op, tuple(made[each] for each in step.operands), _options_from_json(step))
    return made[recipe.key]


def reads_alike(recipe: Recipe, types: Mapping[str, pa.DataType]) -> bool:
    """Whether its steps would meet times in the same zones and units, where those count, in inputs of `types`."""
    times = {name: type for name, type in recipe.inputs.items() if kind_of(type) in TEMPORAL}
    others = {name: types[name] for name in times if kind_of(types[name]) == kind_of(times[name])}
    if all(type == times[name] for name, type in others.items()):
        return True
    try:
        return list(_clocks(recipe, recipe.inputs)) == list(_clocks(recipe, {**recipe.inputs, **others}))
    except ColumnTypeError:
        return False


def _clocks(recipe: Recipe, inputs: Mapping[str, pa.DataType]) -> Iterator[object]:
    """For each step that reads a time, the zone or the unit on which its result depends."""
    steps = list(recipe.steps.items())
    places = {key: place for place, (key, _) in enumerate(steps)}
    for step in (step for _, step in steps if step.op in ("cast", "dt")):
        operand = Recipe(dict(steps[: places[step.operands[0]] + 1]))
        type = value_type(bind(expression_of(operand, {}, lambda leaf, _: col(leaf.option)), Schema(inputs)).type)
        if kind_of(type) not in TEMPORAL:
            continue
        if step.op == "cast" and kind_of(type_from_json(step.option)) not in TEMPORAL:
            yield time_unit(type)
        elif step.op == "dt" or pa.types.is_date(type_from_json(step.option)):
            zone = getattr(type, "tz", None)
            yield "UTC" if zone in _UTC else zone


def joint_recipe(name: str, type: pa.DataType, sides: Sequence[Recipe | None]) -> Recipe | None:
    """Of a column with the rows of all sides. If they differ, all that stays known is that it is not raw."""
    types = sides[0].inputs if sides[0] else {}
    if len({side and side.key for side in sides}) == 1 and all(reads_alike(side, types) for side in sides if side):
        return max(sides, key=lambda side: side is not None and side.replaces)
    if any(side and side.hides_input(name) for side in sides):
        return Recipe.leaf("opaque", name, type)
    return None


def joint_lineage(sides: Sequence[Schema], whole: Schema) -> dict[str, Lineage]:
    """Of the columns of `whole`, which has the rows of all sides."""
    lineage = {
        name: reduce(Lineage.beside, (side.lineage_under(name, whole.bins.get(name)) for side in sides))
        for name in whole.types
    }
    for name in {name for side in sides for name in side.recipes if name in lineage}:
        recipe = joint_recipe(name, whole.raw_type_of(name), [side.lineage_of(name).recipe for side in sides])
        lineage[name] = replace(lineage[name], recipe=recipe)
    return lineage
