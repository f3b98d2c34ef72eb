"""Fit a job to its budget: blocks of columns, a batch size, and spans of rows. Each mode has a function."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import tileplan
from coltile.errors import BudgetError, LimitError, Message, warn
from coltile.plan.cost import Buffer, Cost
from coltile.plan.plan import Plan
from coltile.plan.schedule import Resources, Schedule, Sink

# A longer batch takes memory and gains nothing. A GPU wants long launches.
_CPU_BATCH_ROWS = 1 << 18
_GPU_BATCH_ROWS = 1 << 22
_COUNTED_SPAN_ROWS = 1 << 15
# A task takes longer to start than to read less than this, and that shows once there are many.
_LEAST_GOOD_SPAN_BYTES = 1 << 16
_MANY_SPANS = 100
# The slack, what is fetched ahead and a save's part grow with the budget, and take up to three quarters of it.
_ADVISED_PEAKS = 4
# A training writes no part, so on the CPU they take a quarter at most.
_ADVISED_TRAINING_PEAKS = 1.5


_OVERHEAD_ROWS = 1 << 12
"""Python's cost for each column and batch, as the rows that could be processed in that time."""
_GOOD_BATCH_ROWS = 4 * _OVERHEAD_ROWS
_MUCH = 1.5
"""A ratio of times."""
# Two blocks are joined if that takes at most this share of their time. The second is for `least_blocks`.
_WORTH_JOINING, _WORTH_OVERRULING = 1.1, 0.8


def size_streaming(plan: Plan, names: Sequence[str], sink: Sink, resources: Resources) -> Schedule:
    """A task for each block and span, which holds one batch at a time. The plan is resolved."""
    blocks = _Blocks.of(plan, names, sink, resources, Cost())
    workers = tileplan.ceil_div(resources.threads, len(blocks.plans))
    return _keeping(blocks, workers) if blocks.kept_row_bytes else _streaming(blocks, workers)


def size_holding(plan: Plan, names: Sequence[str], sink: Sink, resources: Resources, *kept: Buffer) -> Schedule:
    """A task for each span, which goes through all blocks. `kept` is what it holds for each row that comes out."""
    grown = [buffer._replace(kept_row_bytes=math.ceil(buffer.kept_row_bytes * plan.growth)) for buffer in kept]
    return _keeping(_Blocks.of(plan, names, sink, resources, Cost.of(*grown)), resources.threads)


def size_counting(plan: Plan, sink: Sink, resources: Resources) -> Schedule:
    """Short spans, since their cuts are the only cheap ones that later passes over the counted rows will have."""
    blocks = _Blocks.of(plan, (), sink, resources, Cost())
    if blocks.kept_row_bytes:
        return _keeping(blocks, resources.threads)
    with blocks.refusals():
        batch_rows, cost = blocks.batch()
        most_rows = _COUNTED_SPAN_ROWS + cost.halo
        tiling = blocks.tile(resources.threads, row_bytes=1, budget=most_rows, halo=cost.halo)
    return blocks.schedule(tiling, batch_rows, cost)


def _streaming(blocks: "_Blocks", workers: int) -> Schedule:
    with blocks.refusals():
        batch_rows, cost = blocks.batch()
        budget = blocks.resources.budget
        # The planner gives a task as many rows as would fill the budget several times.
        row_bytes = cost.row_bytes // max(map(blocks.sink.task_length, blocks.plans))
        tiling = blocks.tile(workers, row_bytes, budget, fixed_bytes=cost.fixed_bytes, halo=cost.halo)
    return blocks.schedule(tiling, batch_rows, cost)


def _keeping(blocks: "_Blocks", workers: int) -> Schedule:
    """Spans that fit whole in what a batch leaves of the budget."""
    budget = blocks.resources.budget
    with blocks.refusals():
        batch_rows, cost = blocks.batch()
        batch_bytes = blocks.peak(cost, batch_rows)
        tiling = blocks.tile(workers, blocks.kept_row_bytes, budget, fixed_bytes=batch_bytes, whole=True)
    # The block with the dearest batch need not be the one that keeps the most.
    keeper = max(blocks.costs, key=lambda each: each.kept_row_bytes)
    buffers = [buffer for buffer in cost.declared if not buffer.kept_row_bytes]
    buffers += [buffer for buffer in keeper.declared if buffer.kept_row_bytes]
    schedule = blocks.schedule(tiling, batch_rows, replace(cost, declared=tuple(buffers)))
    kept_rows = max((budget - batch_bytes) // blocks.kept_row_bytes, 1)
    longest_rows = max(map(len, schedule.spans))
    is_crumbled = len(schedule.spans) > _MANY_SPANS and kept_rows * blocks.kept_row_bytes < _LEAST_GOOD_SPAN_BYTES
    if is_crumbled and not blocks.resources.partition_rows:
        problem = f" leaves room for {kept_rows:,} rows in each of {len(schedule.spans):,} partitions"
        more = blocks.resources.memory_for(_ADVISED_PEAKS * budget)
        warn(Message(blocks.resources.given_memory, problem, ", which is slow: try ", more))
    return replace(schedule, kept_rows=kept_rows, held_rows=(schedule.held_rows[0], longest_rows))


@dataclass(frozen=True)
class _Blocks:
    """A plan cut into runs of columns, with what each costs."""

    plan: Plan
    plans: tuple[Plan, ...]
    costs: tuple[Cost, ...]
    resources: Resources
    read_rows: int
    sink: Sink

    @classmethod
    def of(cls, plan: Plan, names: Sequence[str], sink: Sink, resources: Resources, kept: Cost) -> "_Blocks":
        shared = kept + Cost.of(Buffer("allocator", "freed but not yet returned", "host", resources.slack_bytes))
        if any(origin.fetched for origin in plan.source.origins):
            shared += Cost.of(Buffer("decoding", "bytes fetched ahead", "host", resources.ahead_bytes))
        elif resources.reads_ahead and any(origin.reads_files for origin in plan.source.origins):
            shared += Cost.of(Buffer("decoding", "batches read ahead", "host", resources.ahead_bytes))
        shared += Cost.of(gpu_only=[Buffer("scratch", "pinned memory", "host", resources.pinned_bytes)])
        read_rows = max(plan.source.length, *(origin.length for origin in plan.source.origins), 1)
        cutter, blocks = _Cutter(plan, sink, resources, shared, read_rows).quickest(names)
        _, plans, costs = zip(*blocks, strict=True)
        if not cutter.are_good(blocks) and resources.reads_ahead:
            # Reading ahead is the first thing that a tight budget does without.
            return cls.of(plan, names, sink, replace(resources, reading_threads=0), kept)
        return cls(plan, plans, costs, resources, read_rows, cutter.sink)

    @cached_property
    def align_rows(self) -> int:
        return min(cost.align_rows for cost in self.costs)

    @property
    def kept_row_bytes(self) -> int:
        return max(cost.kept_row_bytes for cost in self.costs)

    def held_rows(self, cost: Cost, batch_rows: int) -> int:
        return min(batch_rows + cost.halo, self.read_rows)

    def peak(self, cost: Cost, batch_rows: int) -> int:
        return cost.peak_bytes(batch_rows, self.read_rows)

    def _least_peak(self, cost: Cost) -> int:
        return self.peak(cost, self.align_rows)

    def _worst(self) -> int:
        """The block whose least batch needs the most."""
        return max(range(len(self.costs)), key=lambda place: self._least_peak(self.costs[place]))

    def batch(self) -> tuple[int, Cost]:
        """The batch size that every block can afford, and the cost of the block that is dearest at that size."""
        keeps = self.kept_row_bytes > 0
        # The worst block goes first, so that a refusal has its numbers.
        rows = min(self._batch_rows(cost, keeps) for cost in (self.costs[self._worst()], *self.costs))
        return rows, max(self.costs, key=lambda cost: self.peak(cost, rows))

    def _batch_rows(self, cost: Cost, keeps: bool) -> int:
        budget, least = self.resources.budget, self._least_peak(cost)
        if keeps and least < budget:
            # Three quarters of what can be spared go to the kept rows.
            budget = least + (budget - least) // 4
        useful = max(_CPU_BATCH_ROWS if self.resources.device == "cpu" else _GPU_BATCH_ROWS, 4 * cost.halo)
        rows, align = self.held_rows(cost, useful), self.align_rows
        return tileplan.plan(
            rows, row_bytes=cost.row_bytes, budget=budget, align=align, halo=cost.halo, fixed_bytes=cost.fixed_bytes
        ).batch_rows

    def tile(
        self, workers: int, row_bytes: int, budget: int, *, fixed_bytes: int = 0, halo: int = 0, whole: bool = False
    ) -> tileplan.Tiling:
        """Cut the source into spans. A user's `partition_rows` overrides the balance and the alignment."""
        source, asked_rows = self.plan.source, self.resources.partition_rows
        return tileplan.plan(
            source.length,
            row_bytes=row_bytes,
            budget=budget,
            workers=1 if asked_rows else workers,
            align=1 if asked_rows else self.align_rows,
            halo=halo,
            fixed_bytes=fixed_bytes,
            boundaries=source.boundaries(),
            whole=whole,
            max_rows=min(filter(None, [asked_rows, source.longest_task]), default=None),
        )

    def schedule(self, tiling: tileplan.Tiling, batch_rows: int, cost: Cost) -> Schedule:
        # An empty table still has a result, so it gets one span.
        spans, held_rows = tiling.partitions or (range(0),), (self.held_rows(cost, batch_rows), 0)
        return Schedule(self.plans, spans, batch_rows, batch_rows, cost, self.resources, self.sink, held_rows)

    @contextmanager
    def refusals(self) -> Iterator[None]:
        """Say in the user's terms why the planner found no way."""
        try:
            yield
        except tileplan.BudgetError as error:
            raise BudgetError(self._too_small(error)) from None
        except tileplan.TilingError as error:
            raise LimitError(f"{error}: raise partition_rows") from None

    def _too_small(self, error: tileplan.BudgetError) -> Message:
        worst, budget = self._worst(), self.resources.budget
        columns = ", ".join(map(repr, self.plans[worst].schema.names[:3])) or "this plan"
        resources, peaks = self.resources, float(_ADVISED_PEAKS)
        if resources.training_bytes is None:
            message = Message(resources.given_memory, f" bytes cannot hold the work for {columns}: {error}")
        else:
            problem = f" leaves {budget:,} bytes to read the rows, too few for {columns}"
            message = Message(resources.given_memory, problem)
            peaks = _ADVISED_TRAINING_PEAKS if resources.device == "cpu" else peaks
        enough = math.ceil(peaks * (self._least_peak(self.costs[worst]) + self.align_rows * self.kept_row_bytes))
        if enough > budget:
            message = Message(message, "; try ", resources.memory_for(enough))
        if self.sink.advice and resources.training_bytes is None and self._fits_without_sink(worst):
            message = Message(message, ", or ", self.sink.advice)
        return message

    def _fits_without_sink(self, block: int) -> bool:
        own = self.sink.cost(self.plans[block]).on(self.resources.device)
        return self._least_peak(self.costs[block]) - self._least_peak(own) < self.resources.budget


class _Block(NamedTuple):
    names: Sequence[str]
    plan: Plan
    cost: Cost


@dataclass(frozen=True)
class _Cutter:
    """Cuts a job's columns into blocks, each of which is read on its own.

    Narrower blocks have longer batches, but each reads and computes anew what its columns share with the others.
    """

    plan: Plan
    sink: Sink
    resources: Resources
    shared: Cost
    """What a task holds whatever its block."""
    read_rows: int
    """Batches are sized by the rows that are read, which can be many more than come out."""

    def quickest(self, names: Sequence[str]) -> tuple["_Cutter", list[_Block]]:
        """The blocks for this sink, or for a leaner one if only that fits or is much quicker."""
        leaner = self.sink.leaner()
        if leaner is not None and not self._batch_rows(self._block(names[:1]).cost):
            return replace(self, sink=leaner).quickest(names)
        blocks = self._blocks(names)
        if leaner is None or self.are_good(blocks):
            return self, blocks
        other, wider = replace(self, sink=leaner).quickest(names)
        return (other, wider) if _MUCH * other._time(wider) <= self._time(blocks) else (self, blocks)

    def are_good(self, blocks: Sequence[_Block]) -> bool:
        need, limit = self._need_and_limit(blocks)
        return need <= limit

    def _blocks(self, names: Sequence[str]) -> list[_Block]:
        """Few equal runs that fit with a batch of a good size, unless wider ones are quicker. At worst, columns."""
        least = count = self.sink.least_blocks(len(names))
        quickest: list[_Block] = []
        least_time = math.inf
        while True:
            runs = [names[len(names) * n // count : len(names) * (n + 1) // count] for n in range(count)]
            blocks = list(map(self._block, runs))
            if (time := self._time(blocks)) <= least_time:
                quickest, least_time = blocks, time
            need, limit = self._need_and_limit(blocks)
            if need <= limit or count >= len(names) or time > _MUCH * least_time:
                break
            in_proportion, a_quarter_more = tileplan.ceil_div(count * need, max(limit, 1)), count + 1 + count // 4
            count = min(max(in_proportion, a_quarter_more), len(names))
        if least_time == math.inf:
            return quickest
        return self._joined(quickest, _WORTH_JOINING if len(quickest) > least else _WORTH_OVERRULING)

    def _need_and_limit(self, blocks: Sequence[_Block]) -> tuple[int, int]:
        """The bytes that batches of a good size take, and those that they may. Kept rows get half."""
        costs = [block.cost for block in blocks]
        need = max(cost.peak_bytes(max(_GOOD_BATCH_ROWS, cost.halo), self.read_rows) for cost in costs)
        return need, self.resources.budget // (2 if any(cost.kept_row_bytes for cost in costs) else 1)

    def _block(self, names: Sequence[str]) -> _Block:
        plan = self.plan.narrow(dict.fromkeys([*names, *self.sink.reads]))
        return _Block(names, plan, (plan.cost() + self.sink.cost(plan) + self.shared).on(self.resources.device))

    def _joined(self, blocks: list[_Block], worth: float) -> list[_Block]:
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

    def _time(self, blocks: Sequence[_Block], most_rows: float = math.inf) -> float:
        """For each row, as the bytes that are read and computed. All blocks have batches of one size."""
        costs = [block.cost for block in blocks]
        if not (rows := min(most_rows, *map(self._batch_rows, costs))):
            return math.inf
        return sum(
            cost.text_row_bytes + cost.column_row_bytes * (1 + (_OVERHEAD_ROWS + cost.halo) / rows)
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
