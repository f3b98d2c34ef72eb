"""Give columns the names and types that a store or its bins have for them, where files leave those open."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from coltile.columns.arrow import column_from_arrow, to_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.expr import Term
from coltile.plan.plan import Plan, unique_name
from coltile.plan.steps.columns import Assign
from coltile.types.dtypes import kind_of
from coltile.types.schema import Schema


def with_keys_as(plan: Plan, types: Mapping[str, pa.DataType]) -> Plan:
    """Hive keys of digits as text or as integers, where `types` has them as the other."""
    schema, terms = plan.schema, {}
    for name, wanted in types.items():
        if schema.can_respell(name, wanted):
            type = pa.string() if kind_of(wanted) == "text" else pa.int64()
            terms[name] = Term(type, _respelled, (Term(schema.types[name], Batch.column, (), (name,)),), (type,))
    if not terms:
        return plan
    respelled = schema.adding({name: term.type for name, term in terms.items()})
    lineage = {name: replace(schema.lineage_of(name), version=unique_name()) for name in terms}
    return plan.then(Assign(terms), respelled.noting(lineage))


def _respelled(key: Column, type: pa.DataType) -> Column:
    return column_from_arrow(pc.dictionary_encode(to_arrow(key)), type, key.backend)


def stored_names(schema: Schema, stored: Schema) -> dict[str, str]:
    """The store's name for each column that it has only in another case."""
    ours = [name for name in schema.types if name not in stored.types]
    theirs = [name for name in stored.types if name not in schema.types]
    counts, spellings = Counter(map(str.lower, ours + theirs)), {name.lower(): name for name in theirs}
    return {
        name: spellings[name.lower()] for name in ours if name.lower() in spellings and counts[name.lower()] == 2
    }
