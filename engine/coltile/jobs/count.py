"""Count rows."""

from dataclasses import replace

from coltile.jobs.runner import Runner
from coltile.jobs.side_inputs import CountRows
from coltile.plan.schedule import Schedule
from coltile.plan.sources.counted import RowCounts


def count(runner: Runner) -> int:
    plan = runner.plan
    if plan.rows is not None:
        return plan.rows
    return sum(span.rows for span in runner.supply(RowCounts(plan, None, plan.counts)))


def count_each(runner: Runner, schedule: Schedule) -> list[int]:
    """The rows that come out of each span of another job's schedule."""
    if runner.plan.exact:
        return [len(span) for span in schedule.spans]
    counting = replace(schedule, blocks=(runner.plan.narrow(()),))
    return [span.rows for span in runner.executor.feed(CountRows(None), counting.by_block())[0]]
