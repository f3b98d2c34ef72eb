"""Expressions: what users write, how it is checked against a schema, and how it is computed."""

from coltile.table.expr.binding import bind, columns_in
from coltile.table.expr.syntax import Expr, col, when
from coltile.table.expr.terms import Term

__all__ = ["Expr", "Term", "bind", "col", "columns_in", "when"]
