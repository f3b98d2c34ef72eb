"""Let a worker's batches reuse each other's memory.

Dask's nanny sets `MALLOC_TRIM_THRESHOLD_`, which also makes glibc map each block of 128 KiB or more afresh, so that
all its pages fault. That slows a build by a third. The setting is lifted while tasks that keep nothing are running.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from coltile.plan.allocator import glibc, reused_block_bytes, trim

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""The parameters of mallopt(3)."""
_DEFAULT_MMAP_BYTES = 1 << 17

_lock = threading.Lock()
_tasks = 0


@contextmanager
def reusing(slack_bytes: int) -> Iterator[None]:
    """glibc may keep that much freed memory for a thread. It and Arrow return all when the last such task ends."""
    global _tasks
    asked_bytes = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not asked_bytes.isdecimal() or "MALLOC_MMAP_THRESHOLD_" in os.environ or (libc := glibc()) is None:
        yield
        return
    block_bytes = reused_block_bytes(slack_bytes)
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
                libc.malloc_trim(0)
                trim()
