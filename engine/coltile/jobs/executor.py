"""What a job needs from whatever runs its tasks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from coltile.plan.partition import Partition
from coltile.plan.schedule import Resources
from coltile.plan.sink import Sink


class Executor(Protocol):
    resources: Resources

    def feed(self, sink: Sink, groups: Sequence[Sequence[Partition]]) -> list[list[Any]]:
        """For each group, what the sink makes of each partition, or the one result of a `MergingSink`."""

    def keep(
        self, sink: Sink, partitions: Sequence[Partition], measure: Callable[[Any], Any]
    ) -> tuple[list[Any], list[Any]]:
        """Handles of the results, which stay where they were made, and what `measure` says of each."""

    def stream(self, sink: Sink, partitions: Sequence[Partition]) -> Iterator[Any]:
        """The results in order, computed at most a little ahead of the consumer."""

    def apply(self, name: str, function: Callable[[Any], Any], handles: Sequence[Any]) -> list[Any]:
        """A function of the value behind each handle."""
