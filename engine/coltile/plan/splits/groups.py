"""Folds of whole groups, which a counting pass deals out."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from coltile.columns.batch import Batch
from coltile.devices import Array
from coltile.plan.cost import WORD_BYTES, Buffer, scratch
from coltile.plan.plan import Plan
from coltile.plan.side_inputs import Memo, SideInput, Supply
from coltile.plan.splits.draws import HASHING, Fold
from coltile.plan.splits.group_folds import Deal


@dataclass(frozen=True, eq=False)
class GroupFolds(SideInput[Deal]):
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
class DealtFold(Fold):
    deal: Deal | GroupFolds

    @property
    def pending(self) -> bool:
        return isinstance(self.deal, GroupFolds)

    def resolve(self, supply: Supply) -> Self:
        return replace(self, deal=supply(self.deal)) if isinstance(self.deal, GroupFolds) else self

    def mask_buffers(self) -> Iterable[Buffer]:
        assert isinstance(self.deal, Deal)
        table_bytes = self.deal.groups.nbytes + self.deal.folds.nbytes
        places = scratch("each row's group, and its fold", 3 * WORD_BYTES)
        return *HASHING, places, Buffer("scratch", "the fold of each group", "device", table_bytes)

    def folds_of(self, batch: Batch) -> Array:
        assert isinstance(self.deal, Deal)
        backend, groups = batch.backend, self.hashes(batch) >> np.uint64(self.deal.dropped_bits)
        places = backend.xp.searchsorted(backend.upload(self.deal.groups[:-1]), groups)
        return backend.upload(self.deal.folds)[places].astype(np.uint64)
