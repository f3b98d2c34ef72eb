"""Put plans end to end, after finding the schema that all of them fit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import pyarrow as pa

from coltile.errors import ColumnNotFoundError, ColumnTypeError
from coltile.limits import MAX_ROWS, check_limit
from coltile.plan import building
from coltile.plan.plan import Plan
from coltile.plan.sources.concatenated import Concatenated, Segment
from coltile.plan.sources.source import COPY_OF, ROW
from coltile.plan.splits import choosing
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import common_type
from coltile.types.lineage import raw_name
from coltile.types.schema import Schema, joint_lineage


def concat(plans: Sequence[Plan]) -> Plan:
    if len(plans) == 1:
        return plans[0]
    longest = reduce(Schema.with_longer_bins, (plan.schema for plan in plans)).bins
    plans = [_rebinned(plan, longest) for plan in plans]
    schema = _common_schema([plan.schema for plan in plans], longest)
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


def _rebinned(plan: Plan, longest: Mapping[str, FeatureBins]) -> Plan:
    """Raw values get the codes that longer bins have for them."""
    schema = plan.schema
    due = [name for name in longest if schema.has_raw(name) and not schema.lineage_of(name).covered]
    longer = {name: longest[name] for name in due if longest[name].is_longer_than(schema.bins[name])}
    return building.bin(plan, Bins(longer)) if longer else plan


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


def _common_schema(schemas: Sequence[Schema], bins: Mapping[str, FeatureBins]) -> Schema:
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
            if name in bins and not bins[name].extends(other.bins[name]):
                raise ColumnTypeError(f"column {name!r} has other bins in Dataset {number}: bin all of them alike")
            types[name] = _common(name, types[name], other.types[name], number)
    return Schema(types, bins, joint_lineage(schemas, Schema(types, bins)))


def _common(name: str, so_far: pa.DataType, type: pa.DataType, number: int) -> pa.DataType:
    if (common := common_type(so_far, type)) is None:
        raise ColumnTypeError(f"column {name!r} is {type} in Dataset {number} and {so_far} before it: cast() one")
    return common
