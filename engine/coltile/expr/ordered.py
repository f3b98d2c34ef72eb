"""Keep the order of ordered categories through `when` and `fill_null`."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from coltile.columns.arrow import to_arrow
from coltile.columns.batch import Batch
from coltile.expr import elementwise
from coltile.expr.operations import Operand, terms_of
from coltile.expr.terms import Term
from coltile.types.dtypes import LABELS, common_type, is_ordered, kind_of, label_type, value_type

Peek = Callable[[Term], pa.Array]
"""Reads the categories that an ordered term has in its first rows. Its type does not list them."""


def rising(operand: Operand) -> Operand:
    """Ordered numbers as plain ones, which is refused if their order is another."""
    if isinstance(operand, Term) and is_ordered(operand.type):
        return Term(value_type(operand.type), elementwise.rising_values, (operand,))
    return operand


def ordered_choice(operands: Sequence[Operand], peek: Peek | None) -> Term | None:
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
        return term if label_type(term.type) == label_type(ordered.type) else None
    if peek is None or common_type(term.type, values) is None or (literals := _literals(term)) is None:
        return None
    categories = peek(ordered)
    try:
        given = pa.concat_arrays([literal.cast(categories.type) for literal in literals]).drop_null()
        if not len(categories) or not pc.all(pc.is_in(given, categories), min_count=0).as_py():
            return None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    if kind_of(values) not in LABELS:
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
