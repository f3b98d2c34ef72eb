"""Cut rows into partitions and batches that fit a memory budget and balance over workers."""

from tileplan.errors import BudgetError, TilingError
from tileplan.factors import (
    align_up,
    ceil_div,
    divisors,
    divisors_with_powers_of_two,
    even_sizes,
    input_rows,
    shared_size,
)
from tileplan.search import Tiling, plan

__all__ = [
    "BudgetError",
    "Tiling",
    "TilingError",
    "align_up",
    "ceil_div",
    "divisors",
    "divisors_with_powers_of_two",
    "even_sizes",
    "input_rows",
    "plan",
    "shared_size",
]
