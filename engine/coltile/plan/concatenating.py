"""Put plans end to end, after finding the schema that all of them fit."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

import pyarrow as pa

from coltile.errors import ColumnNotFoundError, ColumnTypeError
from coltile.limits import MAX_ROWS, check_limit
from coltile.plan.plan import Plan
from coltile.plan.sources.concatenated import Concatenated, Segment
from coltile.plan.sources.source import COPY_OF, ROW
from coltile.plan.splits import choosing
from coltile.types.dtypes import common_type
from coltile.types.lineage import Lineage, raw_name
from coltile.types.schema import Schema


def concat(plans: Sequence[Plan]) -> Plan:
    if len(plans) == 1:
        return plans[0]
    schema = _common_schema([plan.schema for plan in plans])
    raw_types = _common_raw_types([plan.schema for plan in plans])
    schema = schema.noting({name: replace(schema.lineage_of(name), raw_type=t) for name, t in raw_types.items()})
    held = schema.adding({raw_name(name): type for name, type in raw_types.items()})
    plans = [_showing_raw(plan, raw_types) for plan in plans]
    # A slice numbers the rows that come out.
    numbered = [plan if plan.exact else choosing.take_slice(plan, None, None, 1) for plan in plans]
    every_space = [space for plan in plans for space in plan.spaces]
    spaces = {space: number for number, space in enumerate(dict.fromkeys(every_space))}
    segments = [
        each for plan in numbered for each in _segments(plan, [spaces[space] for space in plan.spaces], held)
    ]
    source = Concatenated.of(segments, held)
    check_limit("rows", source.rows or 0, MAX_ROWS)
    return Plan(
        source,
        schema,
        draws=max(plan.draws for plan in plans),
        subset=any(plan.subset for plan in plans),
        renumbered=True,
        repeats=len(spaces) < len(every_space) or any(plan.repeats for plan in plans),
        identity=ROW if all(plan.identity == ROW for plan in plans) else COPY_OF,
        joined_spaces=tuple(spaces),
        nesting=1 + max(segment.plan.nesting for segment in segments),
    )


def _common_raw_types(schemas: Sequence[Schema]) -> dict[str, pa.DataType]:
    """For the binned columns whose raw values all plans still have."""
    types = {}
    for name in schemas[0].bins:
        found = [schema.lineage_of(name).raw_type for schema in schemas]
        types[name] = reduce(lambda a, b: None if a is None or b is None else common_type(a, b), found)
    return {name: type for name, type in types.items() if type is not None}


def _showing_raw(plan: Plan, names: Iterable[str]) -> Plan:
    raw = {raw_name(name): plan.schema.lineage_of(name).raw_type for name in names}
    return replace(plan, schema=plan.schema.adding(raw))


def _segments(plan: Plan, spaces: Sequence[int], schema: Schema) -> list[Segment]:
    """A concat of concats is flat, so that adding one Dataset after another has no limit."""
    source = plan.source
    if isinstance(source, Concatenated) and not plan.steps and plan.schema.types == schema.types:
        return [replace(each, spaces=[spaces[number] for number in each.spaces]) for each in source.segments]
    return [Segment(plan, spaces, plan.identity)]


def _common_schema(schemas: Sequence[Schema]) -> Schema:
    first = schemas[0]
    types = dict(first.types)
    for number, other in enumerate(schemas[1:], 1):
        for name in {**types, **other.types}:
            if name not in types or name not in other.types:
                has, lacks = (0, number) if name in types else (number, 0)
                raise ColumnNotFoundError(
                    f"Dataset {has} has column {name!r} and Dataset {lacks} does not: "
                    "drop() it there, or add it as None with with_columns()"
                )
            if (name in first.bins) != (name in other.bins):
                has, lacks = (0, number) if name in first.bins else (number, 0)
                raise ColumnTypeError(
                    f"column {name!r} is binned in Dataset {has} and not in Dataset {lacks}: bin all of them alike"
                )
            if first.bins.get(name) != other.bins.get(name):
                raise ColumnTypeError(f"column {name!r} has other bins in Dataset {number}: bin all of them alike")
            types[name] = _common(name, types[name], other.types[name], number)
    lineage = {name: reduce(Lineage.beside, (schema.lineage_of(name) for schema in schemas)) for name in types}
    for name, feature in first.bins.items():
        # Equal bins can have been fitted on other values.
        if not all(feature.fitted_alike(schema.bins[name]) for schema in schemas):
            lineage[name] = replace(lineage[name], folded=None)
    return Schema(types, first.bins, lineage)


def _common(name: str, so_far: pa.DataType, type: pa.DataType, number: int) -> pa.DataType:
    if (common := common_type(so_far, type)) is None:
        raise ColumnTypeError(f"column {name!r} is {type} in Dataset {number} and {so_far} before it: cast() one")
    return common
