"""The memory for the categories that a job gathers. How many are distinct, only the rows can tell."""

import math
from dataclasses import dataclass
from typing import Self

from coltile.errors import BudgetError, Message, Remedy
from coltile.jobs.runner import Runner
from coltile.plan.cost import Buffer, Cost
from coltile.plan.plan import Plan


@dataclass(frozen=True)
class CategoryBudget:
    size_bytes: int
    """For one column. The rest of the budget is for the allocator and the batches."""
    advice: Remedy
    memory_scale: float = 1
    """As in `Resources`."""

    @classmethod
    def of(cls, runner: Runner, advice: Remedy) -> Self:
        resources = runner.resources
        fetches = any(origin.fetched for origin in runner.plan.source.origins)
        return cls(
            resources.budget * 3 // 4 - (resources.ahead_bytes if fetches else 0), advice, resources.memory_scale
        )

    def beside(self, cost: Cost, block: Plan, name: str, most_bytes: int) -> Cost:
        """A column whose labels may not fit gets a block of its own, and what that has left."""
        if len(block.schema.names) == 1:
            most_bytes = min(most_bytes, max(self.size_bytes - cost.fixed_bytes - block.cost().fixed_bytes, 0))
        return cost + Cost.of(Buffer("output", name, "host", most_bytes))

    def check(self, name: str, size_bytes: int) -> None:
        if size_bytes > self.size_bytes:
            problem = f"the distinct strings of column {name!r} take {size_bytes:,} bytes or more"
            more = Remedy("memory", f"{math.ceil(4 * size_bytes * self.memory_scale / 2**20)}MiB")
            raise BudgetError(
                Message(f"{problem}, and a task has {self.size_bytes:,} for them: try ", more, ", or ", self.advice)
            )
