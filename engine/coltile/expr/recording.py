"""From expressions and joins to records of preparation, and from a record back to an expression."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from coltile.columns.column import Column
from coltile.expr.lookup import column_from_json, column_to_json
from coltile.expr.terms import operands_first
from coltile.types.dtypes import is_ordered, type_from_json, type_to_json
from coltile.types.expressions import Expr, as_expr
from coltile.types.lineage import LEAVES, Recipe, Step, literal_from_json, literal_to_json
from coltile.types.schema import Schema, as_names

_MOST_STEPS = 4096
_UNRECORDED = ("codes", "shift", "rolling")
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
