"""Cut a job's columns into blocks, each of which is read on its own.

Narrower blocks have longer batches, but each reads and computes anew whatever its columns share with the others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from coltile.plan.cost import Cost
from coltile.plan.plan import Plan
from coltile.plan.schedule import Resources
from coltile.plan.sink import Sink
from tileplan import ceil_div

_OVERHEAD_ROWS = 1 << 12
"""Python's cost for each column and batch, as the rows that could be processed in that time."""
_GOOD_BATCH_ROWS = 4 * _OVERHEAD_ROWS
_MUCH = 1.5
"""A ratio of times."""
# Two blocks are joined if that takes at most this share of their time. The second is for `least_blocks`.
_WORTH_JOINING, _WORTH_OVERRULING = 1.1, 0.8


class Block(NamedTuple):
    names: Sequence[str]
    plan: Plan
    cost: Cost


@dataclass(frozen=True)
class Cutter:
    plan: Plan
    sink: Sink
    resources: Resources
    shared: Cost
    """What a task holds whatever its block."""
    read_rows: int
    """Batches are sized by the rows that are read, which can be many more than come out."""

    def quickest(self, names: Sequence[str]) -> tuple["Cutter", list[Block]]:
        """The blocks for this sink, or for a leaner one if only that fits or is much quicker."""
        leaner = self.sink.leaner()
        if leaner is not None and not self._batch_rows(self._block(names[:1]).cost):
            return replace(self, sink=leaner).quickest(names)
        blocks = self._blocks(names)
        if leaner is None or self.are_good(blocks):
            return self, blocks
        other, wider = replace(self, sink=leaner).quickest(names)
        return (other, wider) if _MUCH * other._time(wider) <= self._time(blocks) else (self, blocks)

    def are_good(self, blocks: Sequence[Block]) -> bool:
        need, limit = self._need_and_limit(blocks)
        return need <= limit

    def _blocks(self, names: Sequence[str]) -> list[Block]:
        """Few equal runs that fit with a batch of a good size, unless wider ones are quicker. At worst, columns."""
        least = count = self.sink.least_blocks(len(names))
        quickest: list[Block] = []
        least_time = math.inf
        while True:
            runs = [names[len(names) * n // count : len(names) * (n + 1) // count] for n in range(count)]
            blocks = list(map(self._block, runs))
            if (time := self._time(blocks)) <= least_time:
                quickest, least_time = blocks, time
            need, limit = self._need_and_limit(blocks)
            if need <= limit or count >= len(names) or time > _MUCH * least_time:
                break
            in_proportion, a_quarter_more = ceil_div(count * need, max(limit, 1)), count + 1 + count // 4
            count = min(max(in_proportion, a_quarter_more), len(names))
        if least_time == math.inf:
            return quickest
        return self._joined(quickest, _WORTH_JOINING if len(quickest) > least else _WORTH_OVERRULING)

    def _need_and_limit(self, blocks: Sequence[Block]) -> tuple[int, int]:
        """The bytes that batches of a good size take, and those that they may. Kept rows get half."""
        costs = [block.cost for block in blocks]
        need = max(cost.peak_bytes(max(_GOOD_BATCH_ROWS, cost.halo), self.read_rows) for cost in costs)
        return need, self.resources.budget // (2 if any(cost.kept_row_bytes for cost in costs) else 1)

    def _block(self, names: Sequence[str]) -> Block:
        plan = self.plan.narrow(dict.fromkeys([*names, *self.sink.reads]))
        return Block(names, plan, (plan.cost() + self.sink.cost(plan) + self.shared).on(self.resources.device))

    def _joined(self, blocks: list[Block], worth: float) -> list[Block]:
        """Join neighbours pair by pair, where they repeat each other's work or gain no longer batches apart."""
        batch_rows = min(self._batch_rows(block.cost) for block in blocks)
        while True:
            fewer, rest = [], blocks[::-1]
            while len(rest) > 1:
                first, second = rest.pop(), rest[-1]
                both = self._block([*first.names, *second.names])
                if self._time([both], batch_rows) <= worth * self._time([first, second], batch_rows):
                    first = both
                    rest.pop()
                fewer.append(first)
            if len(fewer + rest) == len(blocks):
                return blocks
            blocks = fewer + rest

    def _time(self, blocks: Sequence[Block], most_rows: float = math.inf) -> float:
        """For each row, as the bytes that are read and computed. All blocks have batches of one size."""
        costs = [block.cost for block in blocks]
        if not (rows := min(most_rows, *map(self._batch_rows, costs))):
            return math.inf
        return sum(
            cost.label_row_bytes + cost.column_row_bytes * (1 + (_OVERHEAD_ROWS + cost.halo) / rows)
            for cost in costs
        )

    def _batch_rows(self, cost: Cost) -> int:
        """About as many as fit, or 0 if the least batch does not."""
        spare_bytes, rows = self.resources.budget - cost.fixed_bytes, self.read_rows
        if cost.kept_row_bytes:
            rows = min(rows, spare_bytes // 2 // cost.kept_row_bytes)
            spare_bytes //= 4
        if cost.row_bytes * self.read_rows > spare_bytes:
            rows = min(rows, spare_bytes // max(cost.row_bytes, 1) - cost.halo)
        return rows if rows >= min(cost.align_rows, self.read_rows) else 0
