"""Check an expression against a schema, and find the values of each binned column in it."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from coltile.columns.arrow import to_arrow
from coltile.columns.batch import Batch
from coltile.errors import ColumnTypeError
from coltile.expr import elementwise
from coltile.expr.lookup import lookup_term
from coltile.expr.operations import MIRRORED, OPERATIONS, Literal, Operand, terms_of, without_dictionary
from coltile.expr.raw import Binned
from coltile.expr.terms import Term, operands_first
from coltile.types.dtypes import STRINGS, common_type, dictionary_type, is_ordered, kind_of, value_type
from coltile.types.expressions import Expr, as_expr
from coltile.types.lineage import raw_name
from coltile.types.schema import Schema

_COMPARISONS = {
    "==": "equal",
    "!=": "equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_RANKING = ("<", "<=", ">", ">=")


Peek = Callable[[Term], pa.Array]
"""Reads the categories that an ordered term has in its first rows. Its type does not list them."""


def bind(value: Any, schema: Schema, *, as_filter: bool = False, peek: Peek | None = None) -> Term:
    """The term for an expression or a literal. A wrong type or operand count is refused here."""
    order = operands_first(as_expr(value))
    null_is_false = _where_null_is_false(order, as_filter)
    bound: list[Operand | Binned] = []
    for place, (expr, positions) in enumerate(order):
        operands = [bound[each] for each in positions]
        bound.append(_operation(expr, operands, null_is_false[place], peek) if positions else _leaf(expr, schema))
    result = bound[-1]
    if isinstance(result, Binned):
        if as_filter and kind_of(result.type) == "bool":
            return _as_test(result)
        return result.values()
    return terms_of(result)[0]


def _as_test(operand: Operand | Binned) -> Term:
    if kind_of(operand.type) != "bool":
        raise ColumnTypeError(f"when() needs a boolean test, not {operand.type}")
    return operand.is_in([True], null_is_false=True) if isinstance(operand, Binned) else terms_of(operand)[0]


def _where_null_is_false(order: Sequence[tuple[Expr, Sequence[int]]], as_filter: bool) -> list[bool]:
    """For each node, whether null has the effect of False: in a filter or a when(), under nothing but & and |."""
    alike = [True] * (len(order) - 1) + [as_filter]
    for place in reversed(range(len(order))):
        expr, operands = order[place]
        for number, operand in enumerate(operands):
            is_test = expr.op == "when" and number == 0
            alike[operand] &= is_test or (alike[place] and expr.op in ("&", "|"))
    return alike


def _leaf(expr: Expr, schema: Schema) -> Operand | Binned:
    if expr.op == "literal":
        return Literal(expr.options[0])
    if expr.op not in ("col", "codes"):
        raise ColumnTypeError(f"there is no operation {expr.op!r} of 0 operands")
    (name,) = expr.options
    type, lineage = schema.type_of(name), schema.lineage_of(name)
    if expr.op == "codes":
        return Binned(name, schema.bins_of(name), lineage).codes()
    if name not in schema.bins:
        return Term(type, Batch.column, (), (name,))
    if lineage.raw_type is not None:
        return Term(lineage.raw_type, Batch.column, (), (raw_name(name),))
    return Binned(name, schema.bins[name], lineage)


def _operation(expr: Expr, given: Sequence[Operand | Binned], null_is_false: bool, peek: Peek | None) -> Term:
    if expr.op == "lookup":
        keys = [each.values() if isinstance(each, Binned) else terms_of(each)[0] for each in given]
        return lookup_term(keys, *expr.options)
    operation = OPERATIONS.get(expr.op)
    if operation is None or len(given) != operation.operands:
        raise ColumnTypeError(f"there is no operation {expr.op!r} of {len(given)} operands")
    if expr.op == "when":
        given = [_as_test(given[0]), *given[1:]]
    for arg, operand in zip(expr.args, given, strict=True):
        if kind_of(operand.type) not in operation.accepts and not _has_ranks(expr, given):
            remedy = "; test for nulls with is_null()" if kind_of(operand.type) == "null" else ""
            raise ColumnTypeError(
                f"{expr.op!r} accepts {', '.join(operation.accepts)}, but {arg!r} is {operand.type}{remedy}"
            )
    try:
        if (test := _test_of_binned(expr, given, null_is_false)) is not None:
            return test
        operands = [each.values() if isinstance(each, Binned) else each for each in given]
        if _has_ranks(expr, given):
            return operation.build(*operands)
        if expr.op in ("when", "fill_null") and (choice := _ordered_choice(operands, peek)) is not None:
            return choice
        if expr.op in (*_RANKING, "clip below", "clip above"):
            operands = [_rising(operand) for operand in operands]
        if operation.nan_is_a_value:
            operands = [_without_nan(operand) for operand in operands]
        if expr.op != "shift":
            # A shifted dictionary stays one, so that it is still binned as categories.
            operands = [_plain(operand) for operand in operands]
        return operation.build(*operands, *expr.options)
    except ColumnTypeError as error:
        raise ColumnTypeError(f"in {expr!r}: {error}") from None


def _has_ranks(expr: Expr, operands: Sequence[Operand | Binned]) -> bool:
    """Whether a column is compared by the order of its categories."""
    has_literal = any(isinstance(each, Literal) for each in operands)
    return expr.op in _RANKING and has_literal and any(is_ordered(each.type) for each in operands)


def _test_of_binned(expr: Expr, operands: Sequence[Operand | Binned], null_is_false: bool) -> Term | None:
    """The term for a test of one binned column against literals, which may not need its values."""
    if any(isinstance(each, Literal) and each.value != each.value for each in operands) and expr.op in _COMPARISONS:
        raise ColumnTypeError("NaN is null, which compares with nothing: test for it with is_null()")
    match expr.op, operands:
        case "is_null", [Binned() as column]:
            return column.is_null()
        case "is_in", [Binned() as column]:
            return column.is_in(expr.options[0], null_is_false)
        case op, [Binned() as column, Literal() as literal] if op in _COMPARISONS:
            ufunc = _COMPARISONS[op]
        case op, [Literal() as literal, Binned() as column] if op in _COMPARISONS:
            ufunc = MIRRORED.get(_COMPARISONS[op], "equal")
        case _:
            return None
    if expr.op != "!=":
        return column.compared(ufunc, literal.value, null_is_false)
    equal = column.compared(ufunc, literal.value, null_is_false=False)
    return Term(pa.bool_(), elementwise.unary, (equal,), ("logical_not",))


def _plain(operand: Operand) -> Operand:
    return without_dictionary(operand) if isinstance(operand, Term) else operand


def _without_nan(operand: Operand) -> Operand:
    if kind_of(operand.type) != "float" or (isinstance(operand, Literal) and operand.value == operand.value):
        return operand
    (term,) = terms_of(_plain(operand))
    return Term(term.type, elementwise.nan_as_null, (term,))


def columns_in(value: Any) -> tuple[list[str], bool]:
    """The columns that an expression names, and whether it asks for the codes of any."""
    leaves = [expr for expr, _ in operands_first(as_expr(value)) if expr.op in ("col", "codes")]
    return [leaf.options[0] for leaf in leaves], any(leaf.op == "codes" for leaf in leaves)


def _rising(operand: Operand) -> Operand:
    """Ordered numbers as plain ones, which is refused if their order is another."""
    if isinstance(operand, Term) and is_ordered(operand.type):
        return Term(value_type(operand.type), elementwise.rising_values, (operand,))
    return operand


def _ordered_choice(operands: Sequence[Operand], peek: Peek | None) -> Term | None:
    """The term for `when` or `fill_null` with an ordered side, unless the other brings values outside the order."""
    *test, first, second = operands
    ordered = [side for side in (first, second) if isinstance(side, Term) and is_ordered(side.type)]
    if not ordered:
        return None
    sides = [_in_order_of(ordered[0], side, peek) for side in (first, second)]
    if sides[0] is None or sides[1] is None:
        return None
    type = common_type(sides[0].type, sides[1].type)
    function = elementwise.choose if test else elementwise.fill_null
    return Term(type, function, (*terms_of(*test), sides[0], sides[1]), (type,))


def _in_order_of(ordered: Term, side: Operand, peek: Peek | None) -> Term | None:
    values = value_type(ordered.type)
    (term,) = terms_of(side)
    if kind_of(term.type) == "null":
        return Term(ordered.type, elementwise.cast, (term,), (ordered.type,))
    if is_ordered(term.type):
        return term if dictionary_type(term.type) == dictionary_type(ordered.type) else None
    if peek is None or common_type(term.type, values) is None or (literals := _literals(term)) is None:
        return None
    categories = peek(ordered)
    try:
        given = pa.concat_arrays([literal.cast(categories.type) for literal in literals]).drop_null()
        if not len(categories) or not pc.all(pc.is_in(given, categories), min_count=0).as_py():
            return None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    if kind_of(values) not in STRINGS:
        term = Term(values, elementwise.cast, (term,), (values,))
    return Term(ordered.type, elementwise.as_categories, (term,), (categories, ordered.type))


def _literals(term: Term) -> list[pa.Array] | None:
    """The values of a literal, or of a `when` that chooses among literals. None for any other term."""
    found, waiting = [], [term]
    while waiting:
        term = waiting.pop()
        if term.function is Batch.repeated:
            found.append(to_arrow(term.options[0]))
        elif term.function is elementwise.choose:
            waiting += term.args[1:]
        elif term.function is not elementwise.cast or kind_of(term.args[0].type) != "null":
            return None
    return found or None
