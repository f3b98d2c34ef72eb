"""The functions that run on the workers."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from typing import Any

from coltile.cluster.hooks import register_hooks
from coltile.cluster.internals import task_was_cancelled
from coltile.columns.batch import Batch
from coltile.columns.concat import concat
from coltile.plan.allocator import reusing, trim
from coltile.plan.partition import Partition, Piece, Work
from coltile.plan.sink import MergingSink, Sink


class _LocalJob(threading.local):
    cancelled: threading.Event | None = None
    """In the threads of a job without a cluster, it tells them to stop."""


local_job = _LocalJob()


def stop_if_cancelled() -> None:
    """Stop a task whose job has ended."""
    if (cancelled := local_job.cancelled) is not None and cancelled.is_set():
        raise CancelledError
    if task_was_cancelled():
        from distributed import Reschedule

        # Should the scheduler want the result after all, it runs the task again.
        raise Reschedule


def consume(sink: Sink, work: Work, piece: Piece, inputs: Sequence[Any]) -> Any:
    """Put a partition together from what was shipped apart, and feed it to the sink."""
    register_hooks()
    partition = Partition(work, piece, inputs, stop_if_cancelled)
    with nullcontext() if sink.returns_rows else reusing(work.allowance.slack_bytes), partition.backend.task():
        return sink.consume(partition)


def merge(sink: MergingSink, results: Sequence[Any], last: bool, slack_bytes: int) -> Any:
    trim()
    with reusing(slack_bytes):
        merged = sink.merge(results)
        return sink.finish(merged) if last else merged


class Fetching(Sink):
    """Gives rows of a source as they are, for another task to read."""

    name = "take"

    def consume(self, partition: Partition) -> Batch:
        batches = list(partition.scan())
        with partition.backend.keeping():
            return concat(batches)
