"""Let the tasks of one job that run in one process add up their counts as they go."""

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]


class _Ledger:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.spans: set[range] = set()
        self.totals: Any = 0


@lru_cache(maxsize=64)
def _ledger(key: Hashable) -> _Ledger:
    return _Ledger()


def pooled_counts(key: Hashable, span: range) -> Callable[[Counts], Counts]:
    """A function from the rising counts of one span to lower bounds on their totals over all spans of `key`.

    A span that is read again, as in a retry, adds nothing more.
    """
    ledger = _ledger(key)
    with ledger.lock:
        is_new = span not in ledger.spans
        ledger.spans.add(span)
    entered: Any = 0

    def pooled(counts: Counts) -> Counts:
        nonlocal entered
        with ledger.lock:
            if is_new:
                ledger.totals, entered = ledger.totals + counts - entered, counts.copy()
            bounds: Counts = np.maximum(ledger.totals, counts)
        return bounds

    return pooled
