"""Turn the codes of some bins into those of others, without the raw values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.types.bins import FeatureBins


def code_table(old: FeatureBins, new: FeatureBins) -> NDArray[Any]:
    """The new code for each old one, where `old` extends `new`: the later categories are missing."""
    codes = np.arange(old.num_codes)
    return np.where(codes < new.num_codes, codes, 0).astype(new.dtype)


def recode(columns: Mapping[str, Column], tables: Mapping[str, NDArray[Any]]) -> dict[str, Column]:
    return {name: Column.of(column.backend, column.look_up(tables[name], 0)) for name, column in columns.items()}
