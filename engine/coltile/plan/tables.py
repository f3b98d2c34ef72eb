"""The plan of a table that is in this process."""

import sys
from typing import Any

import pyarrow as pa

from coltile.errors import ColumnTypeError
from coltile.io.arrow_inputs import frame_to_arrow
from coltile.plan.plan import Plan
from coltile.plan.sources.memory import ArrowSource
from coltile.types.schema import Schema, flat_types


def arrow_plan(data: Any) -> Plan:
    if not hasattr(data, "__arrow_c_stream__"):
        raise ColumnTypeError(f"expected a table with __arrow_c_stream__, not {type(data).__name__}")
    if "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame):
        data = frame_to_arrow(data)
    table = pa.table(data)
    types = flat_types(table.schema, "the table")
    return Plan(ArrowSource.of(table, types), Schema(types))
