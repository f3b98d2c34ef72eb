"""Assign whole groups of rows to folds, so that the folds and their classes come out near equal.

A group is known by its hash. Where groups are too many to list, those whose hashes begin alike count as one,
so the memory is bounded. Users' folds are defined by these steps: they must never change.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.devices import Array
from coltile.errors import ArgumentError, LimitError
from coltile.plan.cost import WORD_BYTES, Buffer, scratch
from coltile.plan.plan import Plan
from coltile.plan.sources import Memo, SideInput, Supply
from coltile.plan.splits import HASHING, Fold

MAX_CELLS = 1 << 15
"""The most pairs of a group and a class that are told apart."""
_LEAST_JOINED_GROUPS_IN_A_FOLD = 4
_LEAST_LONE_ROWS = 100
Words = NDArray[np.uint64]


@dataclass(frozen=True)
class Cells:
    """The rows of each pair of a group and a class, sorted by both."""

    groups: Words
    classes: Words
    rows: NDArray[np.int64]
    dropped_bits: int = 0
    """How many of the low bits of each group's hash have been shifted out."""

    @classmethod
    def merged(cls, pieces: Sequence["Cells"]) -> "Cells":
        """With the fewest dropped bits that keep the limit, which does not depend on how the rows were cut."""
        dropped_bits = max(piece.dropped_bits for piece in pieces)
        groups = np.concatenate([piece.groups >> np.uint64(dropped_bits - piece.dropped_bits) for piece in pieces])
        classes = np.concatenate([piece.classes for piece in pieces])
        cells = cls(groups, classes, np.concatenate([piece.rows for piece in pieces]), dropped_bits)._summed()
        return cells if len(cells.rows) <= MAX_CELLS else cells._coarser()

    def _summed(self) -> "Cells":
        order = np.lexsort((self.classes, self.groups))
        groups, classes = self.groups[order], self.classes[order]
        (starts,) = (_begins_run(groups) | _begins_run(classes)).nonzero()
        rows = np.add.reduceat(self.rows[order], starts) if len(starts) else self.rows
        return Cells(groups[starts], classes[starts], rows, self.dropped_bits)

    def _coarser(self) -> "Cells":
        # Within a class, two neighbouring cells stay apart until the highest bit in which they differ is dropped.
        order = np.argsort(self.classes, kind="stable")
        groups, first_of_class = self.groups[order], _begins_run(self.classes[order])
        differences = np.sort((groups[1:] ^ groups[:-1])[~first_of_class[1:]])
        spare_cells = MAX_CELLS - int(first_of_class.sum())
        if spare_cells < MAX_CELLS // 2:
            raise too_many_classes()
        bits = int(differences[-spare_cells - 1]).bit_length()
        return Cells(self.groups >> np.uint64(bits), self.classes, self.rows, self.dropped_bits + bits)._summed()


def _begins_run(values: NDArray[Any]) -> NDArray[np.bool_]:
    begins = np.ones(len(values), np.bool_)
    begins[1:] = values[1:] != values[:-1]
    return begins


def check_strata(name: str, class_rows: NDArray[Any]) -> None:
    """Refuse classes that cannot be spread over folds, as those of a measurement cannot."""
    alone, rows = int((class_rows == 1).sum()), int(class_rows.sum())
    if alone >= _LEAST_LONE_ROWS and 2 * alone > rows:
        raise ArgumentError(
            f"cannot stratify by column {name!r}, in which {alone:,} of {rows:,} rows have a value of their own: "
            "stratify by a copy that is binned into a few ranges"
        )


def too_many_classes() -> LimitError:
    return LimitError(
        "there are too many classes and folds to balance while groups or copies of rows stay together: "
        "stratify by a coarser column, or take fewer folds"
    )


@dataclass(frozen=True, eq=False)
class Assignment:
    groups: Words
    """Sorted, and without their dropped bits."""
    folds: NDArray[np.uint16]
    dropped_bits: int


def assign_groups(cells: Cells, folds: int) -> Assignment:
    """The weightiest group first, each to the fold that leaves its classes most even, or else the smallest."""
    (starts,) = _begins_run(cells.groups).nonzero()
    if cells.dropped_bits and len(starts) < _LEAST_JOINED_GROUPS_IN_A_FOLD * folds:
        raise too_many_classes()
    if 0 < len(starts) < folds:
        raise ArgumentError(f"{len(starts):,} groups cannot fill {folds:,} folds: take fewer folds")
    _, classes = np.unique(cells.classes, return_inverse=True)
    class_rows = np.bincount(classes, cells.rows)
    shares = cells.rows / class_rows[classes]
    spans = [slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(shares)])]
    weights = np.maximum.reduceat(shares, starts) if spans else shares
    assigned_rows, fold_rows = np.zeros((len(class_rows), folds)), np.zeros(folds, np.int64)
    assigned = np.empty(len(spans), np.uint16)
    for group in np.argsort(-weights, kind="stable"):
        own, rows = classes[spans[group]], cells.rows[spans[group], None]
        crowding = _spread_after(assigned_rows[own], rows) / class_rows[own, None]
        # A running sum rounds alike on every processor.
        crowding = np.cumsum(crowding, axis=0)[-1]
        assigned[group] = fold = np.lexsort((fold_rows, crowding))[0]
        assigned_rows[own, fold] += rows[:, 0]
        fold_rows[fold] += rows.sum()
    return Assignment(cells.groups[starts], assigned, cells.dropped_bits)


def _spread_after(assigned_rows: NDArray[np.float64], rows: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each class and fold, how unevenly the class lies if that fold gets its `rows` more."""
    excess = assigned_rows - assigned_rows.min(axis=1, keepdims=True)
    total, squares = (np.cumsum(each, axis=1)[:, -1:] for each in (excess, excess * excess))
    total, squares = total + rows, squares + rows * (2 * excess + rows)
    spread: NDArray[np.float64] = np.sqrt(np.maximum(squares - total * total / assigned_rows.shape[1], 0))
    return spread


@dataclass(frozen=True, eq=False)
class GroupFolds(SideInput[Assignment]):
    """The fold of each group of a plan's rows. All folds of one call share it."""

    plan: Plan
    salt: int
    key: str
    by: str | None
    folds: int
    shared: Memo

    @property
    def memo(self) -> Memo:
        names = [self.key] if self.by is None else [self.key, self.by]
        return self.shared.for_data(self.plan.narrow(names).source.stamps())


@dataclass(frozen=True)
class GroupFold(Fold):
    assignment: Assignment | GroupFolds

    @property
    def pending(self) -> bool:
        return isinstance(self.assignment, GroupFolds)

    def resolve(self, supply: Supply) -> Self:
        return (
            replace(self, assignment=supply(self.assignment)) if isinstance(self.assignment, GroupFolds) else self
        )

    def mask_buffers(self) -> Iterable[Buffer]:
        assert isinstance(self.assignment, Assignment)
        table_bytes = self.assignment.groups.nbytes + self.assignment.folds.nbytes
        positions = scratch("each row's group, and its fold", 3 * WORD_BYTES)
        return *HASHING, positions, Buffer("scratch", "the fold of each group", "device", table_bytes)

    def folds_of(self, batch: Batch) -> Array:
        assert isinstance(self.assignment, Assignment)
        backend, groups = batch.backend, self.hashes(batch) >> np.uint64(self.assignment.dropped_bits)
        positions = backend.xp.searchsorted(backend.upload(self.assignment.groups[:-1]), groups)
        return backend.upload(self.assignment.folds)[positions].astype(np.uint64)
