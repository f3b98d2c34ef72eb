"""Fit a job to its budget: blocks of columns, partitions of rows, and a batch size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tileplan
from coltile.errors import BudgetError, LimitError
from coltile.plan.cost import Cost
from coltile.plan.plan import Plan
from coltile.plan.sinks import Sink

ALIGN = 32
"""A whole number of layout tiles, nibble pairs and bitmap bytes."""

# Below the first size, Python's cost for each column and batch shows, so blocks get narrower instead. Above
# the second, a batch takes memory and gains nothing. A GPU wants long launches.
_LEAST_GOOD_BATCH_ROWS = 1 << 14
_CPU_BATCH_ROWS = 1 << 18
_GPU_BATCH_ROWS = 1 << 22
_SHORT_TASK_BATCH_ROWS = 1 << 15


@dataclass(frozen=True)
class Resources:
    """What a job has to run on."""

    device: str
    budget: int
    threads: int
    partition_rows: int | None

    @property
    def slack_bytes(self) -> int:
        """The part of the budget that is set aside for memory that an allocator has not returned yet."""
        return self.budget // 8


@dataclass(frozen=True)
class Job:
    blocks: tuple[Plan, ...]
    """The plan narrowed to each run of its columns. All blocks give the same rows."""
    partitions: tuple[range, ...]
    batch_rows: int
    kept_rows: int
    cost: Cost
    """That of the dearest block."""
    resources: Resources
    peak_bytes: int


def size_job(
    plan: Plan,
    names: Sequence[str],
    sink: Sink,
    resources: Resources,
    *,
    kept_row_bytes: int = 0,
    short_tasks: bool = False,
) -> Job:
    """Size the job that feeds `names` of a resolved plan to a sink.

    With `kept_row_bytes`, a task goes through all blocks and holds that much for each row of its partition.
    `short_tasks` is for a counting pass, whose cuts are the only cheap ones that the next pass will have.
    """
    rows, budget = plan.length, resources.budget
    slack = Cost(slack_bytes=resources.slack_bytes)
    read_rows = max(rows, plan.origin.length, 1)
    blocks, costs = _blocks(plan, names, sink, slack, budget, read_rows, kept_row_bytes)
    kept = math.ceil(kept_row_bytes * plan.growth) + max(cost.kept_row_bytes for cost in costs)
    threads = (
        1
        if resources.partition_rows
        else tileplan.ceil_div(resources.threads, 1 if kept_row_bytes else len(blocks))
    )
    max_rows = min(filter(None, [resources.partition_rows, plan.origin.longest_task]), default=None)
    worst = max(range(len(costs)), key=lambda place: _peak(costs[place], ALIGN, read_rows))
    try:
        # The worst block goes first, so that a refusal has its numbers.
        batch_rows = min(_batch_rows(cost, read_rows, resources, bool(kept)) for cost in (costs[worst], *costs))
        cost = max(costs, key=lambda cost: _peak(cost, batch_rows, read_rows))
        peak = _peak(cost, batch_rows, read_rows)
        if kept:
            row_bytes, fixed_bytes, room = kept, peak, budget
        elif short_tasks:
            row_bytes, fixed_bytes, room = 1, 0, _SHORT_TASK_BATCH_ROWS + cost.halo
        else:
            row_bytes, fixed_bytes, room = cost.row_bytes, cost.fixed_bytes, budget
        tiling = tileplan.plan(
            rows,
            row_bytes=row_bytes,
            budget=room,
            workers=threads,
            align=1 if resources.partition_rows else ALIGN,
            halo=0 if kept else cost.halo,
            fixed_bytes=fixed_bytes,
            boundaries=plan.boundaries(),
            whole=bool(kept),
            max_rows=max_rows,
        )
    except tileplan.BudgetError as error:
        columns = ", ".join(map(repr, blocks[worst].schema.names[:3])) or "this plan"
        # The slack and a save's part grow with the budget, and take up to five eighths of it.
        enough = 3 * (_peak(costs[worst], ALIGN, read_rows) + ALIGN * kept)
        advice = f"; try memory='{tileplan.ceil_div(enough, 1 << 20)}MiB'" * (enough > budget)
        raise BudgetError(f"memory={budget:,} bytes cannot hold the work for {columns}: {error}{advice}") from None
    except tileplan.TilingError as error:
        raise LimitError(f"{error}: raise partition_rows") from None
    kept_rows = max((budget - peak) // kept, 1) if kept else batch_rows
    peak = tiling.peak_bytes if kept else peak
    # An empty table still has a result, so it gets one partition.
    return Job(blocks, tiling.partitions or (range(0),), batch_rows, kept_rows, cost, resources, peak)


def _peak(cost: Cost, batch_rows: int, read_rows: int) -> int:
    return cost.fixed_bytes + cost.row_bytes * min(batch_rows + cost.halo, read_rows)


def _batch_rows(cost: Cost, read_rows: int, resources: Resources, keeps: bool) -> int:
    """Batches are sized by the rows that are read, which can be many more than come out."""
    budget = resources.budget
    if keeps and (least := _peak(cost, ALIGN, read_rows)) < budget:
        budget = least + (budget - least) // 4
    useful = max(_CPU_BATCH_ROWS if resources.device == "cpu" else _GPU_BATCH_ROWS, 4 * cost.halo)
    rows = min(read_rows, useful + cost.halo)
    return tileplan.plan(
        rows, row_bytes=cost.row_bytes, budget=budget, align=ALIGN, halo=cost.halo, fixed_bytes=cost.fixed_bytes
    ).batch_rows


def _blocks(
    plan: Plan, names: Sequence[str], sink: Sink, slack: Cost, budget: int, read_rows: int, kept_row_bytes: int
) -> tuple[tuple[Plan, ...], list[Cost]]:
    """Few equal runs of the columns, each of which fits with a batch of a good size. At worst, single columns."""
    count = sink.least_blocks(len(names))
    while True:
        runs = [names[len(names) * n // count : len(names) * (n + 1) // count] for n in range(count)]
        blocks = tuple(plan.narrow(dict.fromkeys([*run, *sink.reads])) for run in runs)
        costs = [block.cost() + sink.cost(block) + slack for block in blocks]
        room = budget // 2 if kept_row_bytes or costs[0].kept_row_bytes else budget
        need = max(_peak(cost, max(_LEAST_GOOD_BATCH_ROWS, cost.halo), read_rows) for cost in costs)
        if need <= room or count >= len(names):
            return blocks, costs
        count = min(max(tileplan.ceil_div(count * need, max(room, 1)), count + 1 + count // 4), len(names))
