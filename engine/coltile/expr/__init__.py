"""Expressions: what users write, how it is checked against a schema, and how it is computed."""

from coltile.expr.binding import bind
from coltile.expr.syntax import Expr, col
from coltile.expr.terms import Term

__all__ = ["Expr", "Term", "bind", "col"]
