"""Read every column and keep none. Reading is what checks a store's checksums, lengths and ranges."""

from collections.abc import Sequence

from coltile.jobs.runner import Runner
from coltile.plan.partition import Partition
from coltile.plan.sink import MergingSink


def verify(runner: Runner) -> int:
    """Returns the number of rows."""
    return int(min(runner.merged(_Read())))


class _Read(MergingSink):
    name = "verify"

    def consume(self, partition: Partition) -> int:
        return sum(map(lambda batch: batch.rows, partition.scan()))

    def merge(self, results: Sequence[int]) -> int:
        return sum(results)
