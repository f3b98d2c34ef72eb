"""An expression that has been checked against a schema, ready to be computed on batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.expr import calendar, elementwise
from coltile.expr.walking import operands_first

# Per row: an operation's operands after promotion, its result, and their null masks.
_OPERATION_BYTES = 32
_LONG_OPERATION_BYTES = 64
"""A window, a calendar part, or arithmetic that is checked for overflow."""
_RESULT_BYTES = 9
_LONG_OPERATIONS = (calendar.part, elementwise.checked)


class _Instruction(NamedTuple):
    """A term whose operands are the results of earlier instructions."""

    type: pa.DataType
    function: Callable[..., Column]
    operands: tuple[int, ...]
    options: tuple[Any, ...]
    own_halo: int
    halo: int
    """Its own, and that of its operands."""
    spent: frozenset[int]
    """The operands that no later instruction needs."""


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """``function(*columns of args, *options)``, or for a leaf ``function(batch, *options)``."""

    type: pa.DataType
    function: Callable[..., Column]
    args: tuple["Term", ...] = ()
    options: tuple[Any, ...] = ()
    own_halo: int = 0

    @cached_property
    def _program(self) -> list[_Instruction]:
        order = operands_first(self)
        last_use = {operand: place for place, (_, operands) in enumerate(order) for operand in operands}
        program: list[_Instruction] = []
        for place, (term, operands) in enumerate(order):
            spent = frozenset(operand for operand in operands if last_use[operand] == place)
            halos = term.own_halo, term.own_halo + max((program[operand].halo for operand in operands), default=0)
            program.append(_Instruction(term.type, term.function, operands, term.options, *halos, spent))
        return program

    @property
    def reads(self) -> dict[str, None]:
        """The names of the columns that it needs, in order."""
        return {each.options[0]: None for each in self._program if each.function is Batch.column}

    @property
    def halo(self) -> int:
        """How many earlier rows a row's value depends on."""
        return self._program[-1].halo

    @cached_property
    def scratch_bytes(self) -> int:
        """The most temporary bytes for each row while it is computed."""
        held = most = 0
        for each in self._program:
            own = _OPERATION_BYTES if each.operands else 0
            if each.own_halo or each.function in _LONG_OPERATIONS:
                own = _LONG_OPERATION_BYTES
            most = max(most, own + _RESULT_BYTES * held)
            held += 1 - len(each.spent)
        return most

    def compute(self, batch: Batch, cut_off: bool = False) -> Column:
        """With `cut_off`, rows came before the batch, so a value that depends on them is unknown and left null."""
        results: dict[int, Column] = {}
        # Rows under a null hold arbitrary numbers, and NaN and infinity are ordinary results.
        with np.errstate(all="ignore"):
            for place, each in enumerate(self._program):
                operands: list[Any] = [results[operand] for operand in each.operands]
                results[place] = each.function(*(operands or [batch]), *each.options)
                if cut_off and each.halo:
                    # A wrong value would be dropped with the halo, but could fail a cast before that.
                    results[place] = _null_before(results[place], each.halo)
                for operand in each.spent:
                    del results[operand]
        return results[place]

    def __reduce__(self) -> tuple[Any, ...]:
        # Flat, because pickle recurses.
        return _restore, (self._program,)


def _null_before(column: Column, row: int) -> Column:
    valid = column.backend.xp.ones(len(column), np.bool_) if column.valid is None else column.valid.copy()
    valid[:row] = False
    return column.with_arrays([column.values, valid])


def _restore(program: Sequence[_Instruction]) -> Term:
    terms: list[Term] = []
    for type, function, operands, options, own_halo, *_ in program:
        terms.append(Term(type, function, tuple(terms[operand] for operand in operands), options, own_halo))
    return terms[-1]
