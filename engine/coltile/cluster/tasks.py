"""The functions that run on the workers."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from coltile.kernels import backend_for
from coltile.plan.allocator import Allowance, trim
from coltile.plan.plan import Plan
from coltile.plan.sinks import Reduction, Sink
from coltile.plan.sources.source import Context, Source
from coltile.plan.steps.step import Step
from coltile.table.batch import Batch
from coltile.table.concat import concat, side_by_side
from coltile.types.schema import Schema

local_job = threading.local()
"""In the threads of a job without a cluster, `cancelled` is the event that tells them to stop."""


@dataclass(frozen=True)
class Work:
    """What all tasks of a block share. It goes into the graph once, since bins can be large."""

    schema: Schema
    steps: tuple[Step, ...]
    sink: Sink
    device: str
    batch_rows: int
    kept_rows: int
    allowance: Allowance

    def context(self, inputs: Sequence[Any]) -> Context:
        self._pulse()
        return Context(backend_for(self.device), self.batch_rows, self.kept_rows, inputs, self._pulse)

    def _pulse(self) -> None:
        _stop_if_cancelled()
        self.allowance.check()

    def plan(self, piece: Source) -> Plan:
        return Plan(piece, self.schema, self.steps)


def _stop_if_cancelled() -> None:
    """Stop a task whose job has ended. Dask itself lets a running task go on to its end."""
    if (cancelled := getattr(local_job, "cancelled", None)) is not None and cancelled.is_set():
        raise CancelledError
    state = getattr(sys.modules.get("distributed.utils"), "thread_state", None)
    if worker := getattr(state, "execution_state", {}).get("worker"):
        task = worker.state.tasks.get(getattr(state, "key", None))
        if task is not None and task.state == "cancelled":
            # Should the scheduler want the result after all, it runs the task again.
            raise sys.modules["distributed"].Reschedule


def consume(work: Work, piece: Source, span: range, inputs: Sequence[Any]) -> Any:
    """Read one block of one partition, apply every step, and feed the sink."""
    context = work.context(inputs)
    with context.backend.activate():
        return work.sink.consume(work.plan(piece), span, context)


def hold(
    works: Sequence[Work],
    pieces: Sequence[Source],
    span: range,
    inputs: Sequence[Any],
    convert: Callable[[Batch], Any] | None,
) -> Any:
    """One whole partition, read a block at a time."""
    blocks = [
        consume(work, piece, span, inputs).only(work.schema.names)
        for work, piece in zip(works, pieces, strict=True)
    ]
    with blocks[0].backend.activate():
        return side_by_side(blocks) if convert is None else convert(side_by_side(blocks))


def fetch(work: Work, piece: Source, span: range, inputs: Sequence[Any]) -> Batch:
    """Rows of a source as they are, before any step of the block."""
    context = work.context(inputs)
    with context.backend.activate():
        return concat(list(piece.scan(span, context)))


def merge(work: Work, results: Sequence[Any], last: bool) -> Any:
    assert isinstance(work.sink, Reduction)
    trim()
    merged = work.sink.merge(results)
    return work.sink.finish(merged) if last else merged


def measure(batch: Batch) -> tuple[int, dict[str, int]]:
    """What planning needs to know of a persisted partition."""
    return batch.rows, batch.label_bytes


def stream(work: Work, piece: Source, span: range, inputs: Sequence[Any]) -> Iterator[Batch]:
    """The batches of one partition, in the calling thread. The device is current only while one is made."""
    context = work.context(inputs)
    batches = work.plan(piece).scan(span, context)
    while True:
        with context.backend.activate():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch.only(work.schema.names)
