"""The plan of a table that is in this process, and the columns that any outside table shows."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pyarrow as pa

from coltile.io.arrow import whole_table
from coltile.io.parquet.hints import UNNAMED_INDEX
from coltile.plan.plan import Plan
from coltile.plan.sources.memory import ArrowSource
from coltile.table.decimals import reaches_of, settle
from coltile.table.export import noted_codes
from coltile.types.schema import Schema, as_names, flat_types


def shown_schema(
    types: Mapping[str, pa.DataType],
    columns: str | Iterable[str] | None = None,
    row_labels: Collection[str] = (),
) -> Schema:
    """The columns that were asked for, or all but unnamed row labels."""
    named = (name for name in types if not UNNAMED_INDEX.fullmatch(name) and name not in row_labels)
    return Schema(types).select(tuple(named) if columns is None else as_names(columns))


def arrow_plan(data: Any, caller: str) -> Plan:
    table = whole_table(data, caller)
    settle(types := flat_types(table.schema, "the table"), reaches_of(table))
    return Plan(ArrowSource.of(table, types), shown_schema(types).noting(noted_codes(table.schema)))
