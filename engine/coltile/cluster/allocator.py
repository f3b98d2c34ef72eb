"""Keep the memory that Arrow's allocator has freed, but not returned, from piling up."""

import psutil
import pyarrow as pa

_LEAST_SLACK_BYTES = 1 << 20


def trim() -> None:
    pa.default_memory_pool().release_unused()


class Trimmer:
    """Returns that memory once the process has grown by `slack_bytes`. Doing it always would cost page faults."""

    def __init__(self, slack_bytes: int) -> None:
        self._slack_bytes = max(slack_bytes, _LEAST_SLACK_BYTES)
        self._process = psutil.Process()
        self._trim()

    def _trim(self) -> None:
        trim()
        self._limit_bytes = self._process.memory_info().rss + self._slack_bytes

    def check(self) -> None:
        if self._process.memory_info().rss > self._limit_bytes:
            self._trim()
