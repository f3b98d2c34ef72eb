"""Predict how a scheduler loads the workers with a list of partitions."""

from collections.abc import Sequence
from heapq import heapreplace


def slowest_rows(lengths: Sequence[int], workers: int) -> int:
    """Return the rows of the busiest worker when each partition goes to the first one free.

    Dask promises no order, so this is the worse of row order and largest first. On two workers,
    lengths 1, 1, 2 end as 1 + 2 beside 1 in row order, and as 2 beside 1 + 1 largest first.

    >>> slowest_rows([1, 1, 2], workers=2)
    3
    """
    slowest = 0
    for order in (lengths, sorted(lengths, reverse=True)):
        loads = [0] * min(workers, len(lengths))
        for length in order:
            heapreplace(loads, loads[0] + length)
        slowest = max(slowest, *loads)
    return slowest


def balanced_rows(rows: int, workers: int) -> int:
    """Return the most rows that a worker may get while staying within 5% of the mean."""
    return rows * 105 // (workers * 100)
