"""Extend a plan by one of the Dataset's lazy operations, checking the arguments against its schema."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.binning.applying import recoding_tables
from coltile.columns.arrow import column_from_arrow, to_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.expr import Expr, Term, bind, col, columns_in, when
from coltile.expr.binding import Peek
from coltile.expr.recording import recipe_of
from coltile.plan.plan import Plan, unique_name
from coltile.plan.sources.windowed import Windowed
from coltile.plan.steps import Assign, Bin, Filter, MapBatches, Recode, Rename
from coltile.plan.values import computed_lineage, recorded, unbinned, value_column
from coltile.types.bins import Bins
from coltile.types.dtypes import STRINGS, arrow_type, kind_of, storage_dtype
from coltile.types.lineage import raw_name
from coltile.types.schema import Schema, as_names

_PREDICATE = "\0predicate"


def select(plan: Plan, names: Iterable[str]) -> Plan:
    return replace(plan, schema=plan.schema.select(as_names(names)))


def drop(plan: Plan, names: Iterable[str]) -> Plan:
    dropped = plan.schema.select(as_names(names)).types
    return select(plan, [name for name in plan.schema.types if name not in dropped])


def rename(plan: Plan, mapping: Mapping[str, str]) -> Plan:
    if not isinstance(mapping, Mapping):
        raise ArgumentError(f"rename() takes a dict from old names to new ones, not {mapping!r}")
    schema = plan.schema
    for name in mapping:
        schema.type_of(name)
    old_names = dict(zip(as_names([mapping.get(name, name) for name in schema.types]), schema.types, strict=True))
    changed = {new: old for new, old in old_names.items() if new != old}
    renamed = Schema(
        {new: schema.types[old] for new, old in old_names.items()},
        {new: schema.bins[old] for new, old in old_names.items() if old in schema.bins},
        {new: replace(schema.lineage_of(old), version=schema.version_of(old)) for new, old in old_names.items()},
    )
    renamed = recorded(plan, renamed, {new: schema.recipe_or_input(old) for new, old in changed.items()})
    code_bytes = sum(schema.bins[old].dtype.itemsize for old in changed.values() if old in schema.bins)
    changed |= {raw_name(new): raw_name(old) for new, old in changed.items() if schema.has_raw(old)}
    return plan.then(Rename(changed, code_bytes), renamed)


def bin(plan: Plan, bins: Bins) -> Plan:
    schema = plan.schema
    schema.unbinned(bins)
    plan = unbinned(plan, [name for name in bins if schema.has_raw(name) and schema.bins[name] != bins[name]])
    pending = plan.schema.unbinned(bins)
    plan = _with_keys_as(plan, {name: feature.type for name, feature in pending.items()})
    if tables := recoding_tables(plan.schema, bins):
        coarser = {name: bins[name] for name in tables}
        plan = plan.then(Recode(coarser, tables), plan.schema.recoded(coarser))
    plan = plan.then(Rename({raw_name(name): name for name in pending}, 0))
    # Only a job can tell whether rows that may change are still the fitted ones.
    return plan.then(Bin(pending), plan.schema.coded(pending, () if plan.source.may_change else plan.ancestry))


def codes(plan: Plan) -> Plan:
    return with_columns(plan, {name: col(name).codes() for name in plan.schema.bins})


def as_in_store(plan: Plan, stored: Schema, by_any_case: bool) -> Plan:
    """For rows that are about to be appended to a store, or matched with its rows."""
    if by_any_case and (names := _stored_names(plan.schema, stored)):
        plan = rename(plan, names)
    types = {name: stored.bins[name].type if name in stored.bins else type for name, type in stored.types.items()}
    return _with_keys_as(plan, {name: type for name, type in types.items() if name in plan.schema.types})


def with_columns(plan: Plan, exprs: Mapping[str, Any], peek: Peek | None = None) -> Plan:
    assign = Assign({name: bind(expr, plan.schema, peek=peek) for name, expr in exprs.items()})
    lineage = {name: computed_lineage(plan.schema, name, *columns_in(expr)) for name, expr in exprs.items()}
    schema = plan.schema.adding({name: term.type for name, term in assign.terms.items()}).noting(lineage)
    schema = recorded(plan, schema, {name: recipe_of(expr, plan.schema) for name, expr in exprs.items()})
    if not assign.halo:
        return plan.then(assign, schema)
    if plan.subset:
        raise ArgumentError(
            "a window cannot follow a step that drops or moves rows: add the window first, "
            "or save() or persist() the subset and take the window over that"
        )
    return replace(plan, source=Windowed.after(plan.then(assign, schema)), steps=(), schema=schema)


def filter(plan: Plan, predicate: Expr, peek: Peek | None = None) -> Plan:
    if not isinstance(predicate, Expr):
        raise ColumnTypeError(f"filter() takes an expression such as col('x') > 0, not {predicate!r}")
    term = bind(predicate, plan.schema, as_filter=True, peek=peek)
    if kind_of(term.type) != "bool":
        raise ColumnTypeError(f"filter() needs a boolean expression, but {predicate!r} is {term.type}")
    if not term.halo:
        return plan.then(Filter(term))
    return select(filter(with_columns(plan, {_PREDICATE: predicate}, peek), col(_PREDICATE)), plan.schema.names)


def map_batches(
    plan: Plan, function: Callable[..., Any], reads: str | Iterable[str], adds: Mapping[str, Any]
) -> Plan:
    if not callable(function) or not isinstance(adds, Mapping) or not adds:
        raise ArgumentError("map_batches() takes a function, and as `adds` a dict from new names to their dtypes")
    inputs = {}
    for name in as_names(reads):
        if kind_of(bind(col(name), plan.schema).type) in STRINGS:
            raise ColumnTypeError(
                f"map_batches() passes arrays of numbers, and column {name!r} is text: bin it, and read a column "
                f"that with_columns() has made from col({name!r}).codes()"
            )
        plan, inputs[name] = value_column(plan, name)
    dtypes = {name: _number_dtype(name, adds[name]) for name in as_names(adds)}
    schema = plan.schema.adding({name: arrow_type(dtype) for name, dtype in dtypes.items()})
    lineage = {name: computed_lineage(plan.schema, name, inputs, False) for name in dtypes}
    return plan.then(
        MapBatches(function, inputs, dtypes), recorded(plan, schema.noting(lineage), dict.fromkeys(dtypes))
    )


def _number_dtype(name: str, given: Any) -> np.dtype[Any]:
    try:
        type = given if isinstance(given, pa.DataType) else arrow_type(np.dtype(given))
    except (TypeError, pa.ArrowException):
        type = pa.null()
    if kind_of(type) not in ("bool", "int", "float") or pa.types.is_dictionary(type):
        raise ColumnTypeError(f"map_batches() adds booleans, integers and floats, but {name!r} is {given!r}")
    return storage_dtype(type)


def split(plan: Plan, name: str, threshold: Any, missing: str) -> tuple[Plan, Plan]:
    if missing not in ("left", "right"):
        raise ArgumentError(f"missing must be 'left' or 'right', not {missing!r}")
    column = col(name)
    if isinstance(threshold, Real) and threshold != threshold:
        raise ArgumentError(f"the threshold for column {name!r} is NaN")
    # The test is for the side without the missing rows, which is all that the codes have to tell.
    if isinstance(threshold, Iterable) and not isinstance(threshold, str | bytes):
        test = column.is_in(threshold) if missing == "right" else ~column.is_in(threshold)
    else:
        test = column < threshold if missing == "right" else column >= threshold
    passed, others = filter(plan, test), filter(plan, when(test).then(False).otherwise(True))
    return (passed, others) if missing == "right" else (others, passed)


def _with_keys_as(plan: Plan, types: Mapping[str, pa.DataType]) -> Plan:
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


def _stored_names(schema: Schema, stored: Schema) -> dict[str, str]:
    """The store's name for each column that it has only in another case."""
    ours = [name for name in schema.types if name not in stored.types]
    theirs = [name for name in stored.types if name not in schema.types]
    counts, spellings = Counter(map(str.lower, ours + theirs)), {name.lower(): name for name in theirs}
    return {
        name: spellings[name.lower()] for name in ours if name.lower() in spellings and counts[name.lower()] == 2
    }
