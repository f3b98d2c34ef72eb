"""Keep freed memory for the next batch, and return it before it outgrows what a job's tasks were projected to hold.

Returning it costs a page fault for every page that the next batch needs.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np
import psutil
import pyarrow as pa

_LEAST_SLACK_BYTES = 1 << 20
_GLIBC_BLOCK_BYTES = 1 << 24

_earlier_start_bytes = 0
"""The resident bytes when the last job began."""
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""The parameters of mallopt(3)."""
_DEFAULT_MMAP_BYTES = 1 << 17

_lock = threading.Lock()
_tasks = 0


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    pa.default_memory_pool().release_unused()


def trim_all() -> None:
    """glibc's too, which takes longer."""
    trim()
    if libc := _glibc():
        libc.malloc_trim(0)


def _reused_block_bytes(slack_bytes: int) -> int:
    """The largest block that glibc is to keep for reuse once it is freed."""
    return min(slack_bytes // 2, _GLIBC_BLOCK_BYTES)


@lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def _resident_bytes() -> int:
    return int(_process(os.getpid()).memory_info().rss)


@dataclass
class _Usage:
    """One job in this process. Its *other* bytes are the resident ones that no Arrow buffer holds."""

    start_bytes: int
    start_other_bytes: int
    trimmed_other_bytes: int
    threads: set[int] = field(default_factory=set)


@lru_cache(maxsize=8)
def _usage(job: str, slack_bytes: int) -> _Usage:
    global _earlier_start_bytes
    trim()
    # Arrow cannot use what the job before has left with glibc.
    if (libc := _glibc()) and _resident_bytes() > _earlier_start_bytes + slack_bytes:
        libc.malloc_trim(0)
    # glibc returns the end of its heap at once, but for twice the largest block that it has seen freed. This
    # block is never touched, and saves up to a sixth of a build.
    np.empty(_reused_block_bytes(slack_bytes), np.uint8)
    resident = _earlier_start_bytes = _resident_bytes()
    other = resident - pa.total_allocated_bytes()
    return _Usage(resident, other, other)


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
        tasks, resident, slack = len(usage.threads), _resident_bytes(), max(self.slack_bytes, _LEAST_SLACK_BYTES)
        other = resident - pa.total_allocated_bytes()
        is_near = resident - usage.start_bytes > tasks * (self.peak_bytes - 2 * slack)
        is_crowded = other - usage.start_other_bytes > tasks * (self.peak_bytes - self.decoding_bytes - slack)
        if (is_near or is_crowded) and other > usage.trimmed_other_bytes + slack:
            trim()
            usage.trimmed_other_bytes = _resident_bytes() - pa.total_allocated_bytes()


@contextmanager
def reusing(slack_bytes: int) -> Iterator[None]:
    """glibc may keep that much freed memory for a thread. It and Arrow return all when the last such task ends.

    Dask's nanny sets `MALLOC_TRIM_THRESHOLD_`, which also makes glibc map each block of 128 KiB or more afresh, so
    that all its pages fault. That can double the time of a build, so it is lifted for tasks that keep nothing.
    """
    global _tasks
    asked_bytes = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not asked_bytes.isdecimal() or "MALLOC_MMAP_THRESHOLD_" in os.environ or (libc := _glibc()) is None:
        yield
        return
    block_bytes = _reused_block_bytes(slack_bytes)
    with _lock:
        _tasks += 1
        libc.mallopt(_MMAP_THRESHOLD, max(block_bytes, _DEFAULT_MMAP_BYTES))
        libc.mallopt(_TRIM_THRESHOLD, 2 * block_bytes)
    try:
        yield
    finally:
        with _lock:
            _tasks -= 1
            if not _tasks:
                libc.mallopt(_MMAP_THRESHOLD, _DEFAULT_MMAP_BYTES)
                libc.mallopt(_TRIM_THRESHOLD, int(asked_bytes))
                trim_all()
