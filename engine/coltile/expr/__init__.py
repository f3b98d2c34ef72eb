"""Expressions: what users write, how it is checked against a schema, and how it is computed."""

from coltile.expr.binding import bind, columns_in
from coltile.expr.terms import Term
from coltile.types.expressions import Expr, col, when

__all__ = ["Expr", "Term", "bind", "col", "columns_in", "when"]
