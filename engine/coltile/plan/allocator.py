"""Keep the memory that Arrow's allocator has freed, but not returned, from piling up.

Returning it costs a page fault for every page that the next batch needs, so it is done only where the process
would otherwise outgrow what the job's tasks were projected to hold.
"""

import os
import threading
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import psutil
import pyarrow as pa

_LEAST_SLACK_BYTES = 1 << 20
_GLIBC_BLOCK_BYTES = 1 << 24


def trim() -> None:
    pa.default_memory_pool().release_unused()


def reused_block_bytes(slack_bytes: int) -> int:
    """The largest block that glibc is to keep for reuse once it is freed."""
    return min(slack_bytes // 2, _GLIBC_BLOCK_BYTES)


@lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def _resident_bytes() -> int:
    return int(_process(os.getpid()).memory_info().rss)


@dataclass
class _Usage:
    """One job in this process."""

    start_bytes: int
    trimmed_bytes: int
    threads: set[int] = field(default_factory=set)


@lru_cache(maxsize=8)
def _usage(job: str, slack_bytes: int) -> _Usage:
    trim()
    # glibc errs the other way: it returns freed memory at once, but for twice the largest block that it has
    # seen freed. This block is never touched.
    np.empty(reused_block_bytes(slack_bytes), np.uint8)
    return _Usage(resident := _resident_bytes(), resident)


@dataclass(frozen=True)
class Allowance:
    job: str
    peak_bytes: int
    """The projection for one task, its slack included."""
    slack_bytes: int

    def check(self) -> None:
        """Trim if the process is near the projection, and has grown by the slack since it was last trimmed."""
        usage, slack = _usage(self.job, self.slack_bytes), max(self.slack_bytes, _LEAST_SLACK_BYTES)
        usage.threads.add(threading.get_ident())
        near = usage.start_bytes + len(usage.threads) * (self.peak_bytes - 2 * slack)
        if _resident_bytes() > max(near, usage.trimmed_bytes + slack):
            trim()
            usage.trimmed_bytes = _resident_bytes()
