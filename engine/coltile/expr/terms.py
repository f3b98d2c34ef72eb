"""An expression that has been checked against a schema, ready to be computed on batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from coltile.columns.batch import Batch
from coltile.columns.column import Column, both_valid
from coltile.devices import Array
from coltile.errors import ArgumentError
from coltile.expr import calendar, elementwise

# Per row: an operation's operands after promotion, its result, and their null masks.
_OPERATION_BYTES = 32
_LONG_OPERATION_BYTES = 64
"""A window, a calendar part, or arithmetic that is checked for overflow."""
_RESULT_BYTES = 9
_CHOICE_BYTES = 3
"""The test of a choice, and the rows of its branches."""
_CHOICES = (elementwise.choose, elementwise.fill_null)
_LONG_OPERATIONS = (calendar.part, elementwise.checked, elementwise.compare_with_floats)


class _HasArgs(Protocol):
    @property
    def args(self) -> Sequence[Self]: ...


Node = TypeVar("Node", bound=_HasArgs)


def operands_first(root: Node) -> list[tuple[Node, tuple[int, ...]]]:
    """Each node once, after its operands, with their positions in the list. The root is last.

    It does not recurse: the sum of a thousand columns is a thousand levels deep.
    """
    order: list[tuple[Node, tuple[int, ...]]] = []
    positions: dict[int, int] = {}
    stack = [root]
    while stack:
        if waiting := [arg for arg in stack[-1].args if id(arg) not in positions]:
            stack += reversed(waiting)
        elif id(node := stack.pop()) not in positions:
            positions[id(node)] = len(order)
            order.append((node, tuple(positions[id(arg)] for arg in node.args)))
    return order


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

    def run(self, batch: Batch, operands: Sequence[Any], rows: Array | None) -> Column | str:
        """Its result for the rows of a mask, or the message of its own failure or an operand's."""
        if failures := [operand for operand in operands if isinstance(operand, str)]:
            return failures[0]
        if rows is not None:
            operands = [elementwise.only_where(operand, rows) for operand in operands]
        try:
            return self.function(*(operands or [batch]), *self.options)
        except ArgumentError as error:
            return str(error)


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """``function(*columns of args, *options)``, or for a leaf ``function(batch, *options)``."""

    type: pa.DataType
    function: Callable[..., Column]
    args: tuple["Term", ...] = ()
    options: tuple[Any, ...] = ()
    own_halo: int = 0
    own_table_bytes: int = 0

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
    def table_bytes(self) -> int:
        """What its lookups hold, however many rows there are."""
        return sum(term.own_table_bytes for term, _ in operands_first(self))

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
        return most + _CHOICE_BYTES * sum(each.function in _CHOICES for each in self._program)

    def compute(self, batch: Batch, cut_off: bool = False) -> Column:
        """With `cut_off`, rows came before the batch, so a value that depends on them is unknown and left null.

        After a failure it starts again, and spares each branch of a choice the rows that do not take it.
        """
        tests: dict[int, Array] = {}
        while True:
            known = len(tests)
            # Rows under a null hold arbitrary numbers, and NaN and infinity are ordinary results.
            with np.errstate(all="ignore"):
                result = self._attempt(batch, cut_off, tests)
            if isinstance(result, Column):
                return result
            if len(tests) == known:
                raise ArgumentError(result)

    def _attempt(self, batch: Batch, cut_off: bool, tests: dict[int, Array]) -> Column | str:
        """The result or the error's message. `tests` gains the rows that take the first branch of each choice."""
        needed = self._needed_rows(tests) if tests else {}
        results: dict[int, Column | str] = {}
        for place, each in enumerate(self._program):
            operands = [results[operand] for operand in each.operands]
            if each.function in _CHOICES and isinstance(first := operands[0], Column):
                tests[place] = _taking_first_branch(each.function, first)
            results[place] = result = each.run(batch, operands, None if each.own_halo else needed.get(place))
            if cut_off and each.halo and isinstance(result, Column):
                # A wrong value would be dropped with the halo, but could fail a cast before that.
                results[place] = elementwise.only_where(result, batch.backend.xp.arange(batch.rows) >= each.halo)
            for operand in each.spent:
                del results[operand]
        return results[place]

    def _needed_rows(self, tests: Mapping[int, Array]) -> dict[int, Array | None]:
        """For each instruction, the rows in which its result is used, or None for all."""
        needed: dict[int, Array | None] = {}
        for place, each in reversed(list(enumerate(self._program))):
            rows = None if each.own_halo else needed.get(place)
            branches: list[Array | None] = [None] * len(each.operands)
            if place in tests:
                branches[1:] = [tests[place], ~tests[place]] if len(branches) == 3 else [~tests[place]]
            for operand, branch in zip(each.operands, branches, strict=True):
                used = both_valid([rows, branch])
                before = needed.setdefault(operand, used)
                if before is not used:
                    needed[operand] = None if before is None or used is None else before | used
        return needed

    def __reduce__(self) -> tuple[Any, ...]:
        # Flat, because pickle recurses.
        return _restore, (self._program,)


def _taking_first_branch(choice: Callable[..., Column], first: Column) -> Array:
    """The rows where the test of a `when` holds, or where a `fill_null` has nothing to fill."""
    if choice is elementwise.choose:
        return both_valid([first.values, first.valid])
    return first.backend.xp.ones(len(first), np.bool_) if first.valid is None else first.valid


def _restore(program: Sequence[_Instruction]) -> Term:
    terms: list[Term] = []
    for type, function, operands, options, own_halo, *_ in program:
        terms.append(Term(type, function, tuple(terms[operand] for operand in operands), options, own_halo))
    return terms[-1]
