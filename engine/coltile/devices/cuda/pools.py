"""The pools of a card's memory: CuPy's own for work, and ours for results that are kept."""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

_SIZE_BITS = 4
"""Sizes share a pool if they agree in this many leading bits, and so differ by less than an eighth."""


class Pools:
    """A pool cuts a small array from any free block, and gives a block back only when it is wholly free.

    So a kept result could hold a block a thousand times its size, which dask-cuda neither counts nor spills.
    Kept results therefore come from a pool for each class of sizes. Callers have selected the card.
    """

    def __init__(self, cupy: Any) -> None:
        self._cuda, self._default = cupy.cuda, cupy.get_default_memory_pool()
        self._kept: defaultdict[int, Any] = defaultdict(cupy.cuda.MemoryPool)

    def keeping(self) -> AbstractContextManager[object]:
        """A block in which this thread's new arrays are for keeping. Another allocator, such as RMM's, stays."""
        is_default = self._cuda.get_allocator() == self._default.malloc
        block: AbstractContextManager[object] = (
            self._cuda.using_allocator(self._allocate) if is_default else nullcontext()
        )
        return block

    def _allocate(self, size: int) -> Any:
        low_bits = max(size.bit_length() - _SIZE_BITS, 9)
        pool = self._kept[size >> low_bits << low_bits]
        try:
            return pool.malloc(size)
        except self._cuda.memory.OutOfMemoryError:
            self.free_all_blocks()
            return pool.malloc(size)

    def _all(self) -> list[Any]:
        return [self._default, *self._kept.values()]

    def used_bytes(self) -> int:
        return sum(pool.used_bytes() for pool in self._all())

    def free_bytes(self) -> int:
        return sum(pool.free_bytes() for pool in self._all())

    def free_all_blocks(self) -> None:
        for pool in self._all():
            pool.free_all_blocks()
