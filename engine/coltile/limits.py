"""The stated limits, and the checks on whole-number arguments that enforce them."""

import operator
from typing import Any

from coltile.errors import ArgumentError, LimitError, Message, Remedy, argument, must_be

MAX_ROWS = 10**12
MAX_COLUMNS = 100_000
MAX_BINS = 2**24
"""For `max_bins` and for `max_categories`."""
MAX_CLASSES = 65_536
MAX_LEAVES = 2**17
MAX_QUERY_ROWS = 50_000
"""For the built-in trainer."""
MAX_FOLDS = 10_000
MAX_REPEATS = 100
"""The largest `fraction` of a sample with replacement."""
MAX_NESTING = 200
"""Counting passes, takes and samples with replacement between a source, or a `persist()`, and a job."""
MAX_STEPS = 10_000
MAX_MANIFEST_BYTES = 2**30


def check_limit(what: str | Remedy, count: int, limit: int) -> None:
    if count > limit:
        raise LimitError(Message(what, f": {count:,} is past the limit of {limit:,}"))


def whole_number(name: str, value: Any, least: int | None = None, limit: int | None = None) -> int:
    """Return an argument as an int, or refuse it by name."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentError(must_be(name, "a whole number", value))
    number = operator.index(value)
    if least is not None and number < least:
        raise ArgumentError(must_be(name, f"at least {least}", number))
    if limit is not None:
        check_limit(argument(name), number, limit)
    return number
