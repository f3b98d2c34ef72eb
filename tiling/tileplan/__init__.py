"""Cut rows into partitions and batches that fit a memory budget and balance over workers."""

from tileplan.errors import BudgetError, TilingError
from tileplan.rounding import align_up, ceil_div

__all__ = ["BudgetError", "TilingError", "align_up", "ceil_div"]
