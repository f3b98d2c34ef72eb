"""Samples and folds: the steps that draw rows by their hashes."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from coltile.columns.batch import Batch
from coltile.columns.hashing import chosen, keys_of, mix_on, poisson_limits
from coltile.devices import Array
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.sources import Context
from coltile.plan.steps import Step, Subset

RANK = "\0rank"
"""A hidden column: how many earlier rows are of the same class."""
HASHING = scratch("keys, on their way from floats to words", 4 * WORD_BYTES), scratch("hashes", WORD_BYTES)


@dataclass(frozen=True)
class _Draw(Step):
    changes_rows = True
    salt: int
    key: str

    @property
    def reads(self) -> Collection[str]:
        return (self.key,)

    def mask_buffers(self) -> Iterable[Buffer]:
        return HASHING

    def hashes(self, batch: Batch) -> Array:
        return mix_on(batch.backend, keys_of(batch.column(self.key)), self.salt)


@dataclass(frozen=True)
class Sample(_Draw, Subset):
    fraction: float

    def mask(self, batch: Batch) -> Array:
        return chosen(self.hashes(batch), self.fraction)


@dataclass(frozen=True)
class Resample(_Draw):
    """Each row a Poisson number of times."""

    mean: float

    @property
    def growth(self) -> float:
        return max(1, 1.25 * self.mean)

    def cost(self) -> Cost:
        repeats = scratch("where each row's repeats end", WORD_BYTES)
        positions = scratch("positions in the result, and their rows", 2 * WORD_BYTES)
        return Cost.of(*HASHING, repeats, positions, copies=1)

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        xp, limits = context.backend.xp, context.backend.upload(poisson_limits(self.mean))
        for batch in batches if len(limits) else ():
            ends = xp.cumsum(xp.searchsorted(limits, self.hashes(batch), side="right"))
            total = int(ends[-1]) if batch.rows else 0
            for start in range(0, total, context.batch_rows):
                positions = xp.arange(start, min(start + context.batch_rows, total))
                yield batch.gather(xp.searchsorted(ends, positions, side="right").astype(np.int64, copy=False))
            del batch


@dataclass(frozen=True)
class Fold(_Draw, Subset):
    folds: int
    fold: int
    inside: bool
    """True for the fold itself, false for all the others."""

    def folds_of(self, batch: Batch) -> Array:
        return self.hashes(batch) % np.uint64(self.folds)

    def mask(self, batch: Batch) -> Array:
        return (self.folds_of(batch) == np.uint64(self.fold)) == self.inside


@dataclass(frozen=True)
class StratifiedFold(Fold):
    """Deals each class out in rounds of one row to a fold. Each round begins at a random fold."""

    @property
    def reads(self) -> Collection[str]:
        return self.key, RANK

    def folds_of(self, batch: Batch) -> Array:
        ranks, folds = batch.column(RANK).values.view(np.uint64), np.uint64(self.folds)
        return (ranks + mix_on(batch.backend, self.hashes(batch) + ranks // folds, self.salt) % folds) % folds
