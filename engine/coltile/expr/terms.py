"""An expression that has been checked against a schema, ready to be computed on batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.batch import Batch
from coltile.column import Column

# Per row: an operation's operands after promotion, its result, and their null masks.
_OPERATION_BYTES = 32
_WINDOW_BYTES = 64


@dataclass(frozen=True, eq=False)
class Term:
    """``function(*columns of args, *options)``, or for a leaf ``function(batch, *options)``."""

    type: pa.DataType
    function: Callable[..., Column]
    args: tuple["Term", ...] = ()
    options: tuple[Any, ...] = ()
    own_halo: int = 0

    @property
    def reads(self) -> dict[str, None]:
        """The names of the columns that it needs, in order."""
        if self.function is Batch.column:
            return {self.options[0]: None}
        return {name: None for arg in self.args for name in arg.reads}

    @property
    def halo(self) -> int:
        """How many earlier rows a row's value depends on."""
        return self.own_halo + max((arg.halo for arg in self.args), default=0)

    @property
    def scratch_bytes(self) -> int:
        """The most temporary bytes for each row while it is computed."""
        own = _WINDOW_BYTES if self.own_halo else _OPERATION_BYTES if self.args else 0
        return max([own + 9 * len(self.args), *(9 + arg.scratch_bytes for arg in self.args)])

    def compute(self, batch: Batch) -> Column:
        # Rows under a null hold arbitrary numbers, and NaN and infinity are ordinary results.
        with np.errstate(all="ignore"):
            if not self.args:
                return self.function(batch, *self.options)
            return self.function(*(arg.compute(batch) for arg in self.args), *self.options)
