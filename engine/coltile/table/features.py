"""The record of one binned column in a store, in the terms of LightGBM's column store."""

from dataclasses import dataclass

import numpy as np

from coltile.binning.applying import Binner
from coltile.binning.histograms.counting import Tally
from coltile.columns.column import Column
from coltile.columns.encoding.bundles import Member, Slot
from coltile.devices import backend_for
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import LABELS, kind_of, storage_dtype


@dataclass(frozen=True)
class Feature:
    """A stored value v from `min_bin` to `max_bin` is the code ``v - min_bin + offset``.

    Any other stored value is `most_freq_bin`.
    """

    column: int
    """The number of the physical column, which bundled features share."""
    min_bin: int
    max_bin: int
    offset: int
    most_freq_bin: int
    default_bin: int
    """The code of the value zero."""
    missing_is_zero: bool
    """Whether zeros count as missing, along with nulls and NaN."""

    @property
    def missing_is_na(self) -> bool:
        """Whether only nulls and NaN count as missing."""
        return not self.missing_is_zero

    @property
    def mfb_is_zero(self) -> bool:
        """Whether the commonest code is the missing one, and zeros have it."""
        return self.most_freq_bin == 0 and self.missing_is_zero

    @property
    def mfb_is_na(self) -> bool:
        """Whether the commonest code is the missing one, and only nulls and NaN have it."""
        return self.most_freq_bin == 0 and self.missing_is_na


def describe_feature(name: str, bins: FeatureBins, entry: Column | Member, column: int) -> Feature:
    """A bundled feature's slot is stored. For any other, the commonest code is counted now."""
    if isinstance(entry, Member):
        slot = entry.bundle.slots[name]
    else:
        tally = Tally({name: bins}, (), entry.backend)
        tally.add({name: entry})
        slot = Slot(0, bins.num_codes - 1, 0, int(tally.cells().argmax()))
    default_bin = 0
    if kind_of(bins.type) not in LABELS:
        cpu = backend_for("cpu")
        zero = Column(cpu, bins.type, np.zeros(1, storage_dtype(bins.type)))
        default_bin = int(Binner({name: bins}, cpu)({name: zero})[name].values[0])
    return Feature(column, *slot, default_bin, bins.zero_as_missing)
