"""Keep the memory that allocators have freed, but not returned, from piling up.

Returning it costs a page fault for every page that the next batch needs, so it is done only where the process
would otherwise outgrow what the job's tasks were projected to hold.
"""

import ctypes
import os
import platform
import threading
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np
import psutil
import pyarrow as pa

_LEAST_SLACK_BYTES = 1 << 20
_GLIBC_BLOCK_BYTES = 1 << 24
_MOST_SKIPPED_LOOKS = 15

_earlier_start_bytes = 0
"""The resident bytes when the last job began."""


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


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


def _freed_bytes() -> int:
    """All that Arrow's allocator has ever been given back."""
    pool = pa.default_memory_pool()
    return int(pool.total_bytes_allocated() - pool.bytes_allocated())


@dataclass
class _Usage:
    """One job in this process. Its *other* bytes are the resident ones that no Arrow buffer holds."""

    start_bytes: int
    start_other_bytes: int
    trimmed_other_bytes: int
    seen_freed_bytes: int
    skipped_looks: int = 0
    threads: set[int] = field(default_factory=set)

    def is_worth_a_look(self) -> bool:
        """Asking for the resident bytes holds the GIL for long, and a trim returns only what Arrow has freed."""
        freed_bytes = _freed_bytes()
        if freed_bytes < self.seen_freed_bytes + _LEAST_SLACK_BYTES and self.skipped_looks < _MOST_SKIPPED_LOOKS:
            self.skipped_looks += 1
            return False
        self.seen_freed_bytes, self.skipped_looks = freed_bytes, 0
        return True


@lru_cache(maxsize=8)
def _usage(job: str, slack_bytes: int) -> _Usage:
    global _earlier_start_bytes
    trim()
    # Arrow cannot use what the job before has left with glibc.
    if (libc := glibc()) and _resident_bytes() > _earlier_start_bytes + slack_bytes:
        libc.malloc_trim(0)
    # glibc returns the end of its heap at once, but for twice the largest block that it has seen freed. This
    # block is never touched.
    np.empty(reused_block_bytes(slack_bytes), np.uint8)
    resident = _earlier_start_bytes = _resident_bytes()
    other = resident - pa.total_allocated_bytes()
    return _Usage(resident, other, other, _freed_bytes())


@dataclass(frozen=True)
class Allowance:
    job: str
    peak_bytes: int
    """The projection for one task, its slack included."""
    slack_bytes: int
    decoding_bytes: int = 0
    """What a task may take anew before the next check. The allocator need not put it where the last lay."""

    def check(self) -> None:
        """Trim if the process is near the projection, and may have freed the slack since it was last trimmed."""
        usage = _usage(self.job, self.slack_bytes)
        usage.threads.add(threading.get_ident())
        if not usage.is_worth_a_look():
            return
        tasks, resident, slack = len(usage.threads), _resident_bytes(), max(self.slack_bytes, _LEAST_SLACK_BYTES)
        other = resident - pa.total_allocated_bytes()
        is_near = resident - usage.start_bytes > tasks * (self.peak_bytes - 2 * slack)
        lacks_room = other - usage.start_other_bytes > tasks * (self.peak_bytes - self.decoding_bytes - slack)
        if (is_near or lacks_room) and other > usage.trimmed_other_bytes + slack:
            trim()
            usage.trimmed_other_bytes = _resident_bytes() - pa.total_allocated_bytes()
