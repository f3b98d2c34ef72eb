"""The stated limits, and the checks on whole-number arguments that enforce them."""

import operator
from typing import Any

from coltile.errors import ArgumentError, LimitError

MAX_ROWS = 10**12
MAX_COLUMNS = 100_000
MAX_BINS = 2**24
"""For `max_bins` and for `max_categories`."""
MAX_CLASSES = 65_536
MAX_FOLDS = 10_000
MAX_REPEATS = 100
"""The largest `fraction` of a sample with replacement."""
MAX_MANIFEST_BYTES = 2**30


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise LimitError(f"{what}: {count:,} is past the limit of {limit:,}")


def whole_number(name: str, value: Any, least: int | None = None, limit: int | None = None) -> int:
    """Return an argument as an int, or refuse it by name."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ArgumentError(f"{name} must be at least {least}, not {number}")
    if limit is not None:
        check_limit(name, number, limit)
    return number
