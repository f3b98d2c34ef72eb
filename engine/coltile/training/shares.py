"""Share a Dataset's partitions out among the workers that are to train on them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from distributed import Client, Future
from numpy.typing import NDArray

from coltile.cluster.tasks import stop_if_cancelled
from coltile.columns.batch import Batch
from coltile.columns.concat import check_same_rows
from coltile.columns.streams import clip
from coltile.dataset import query_of
from coltile.jobs.count import count_each
from coltile.jobs.hold import Hold
from coltile.plan.partition import Partition, Piece, Work
from coltile.plan.sources.matrix import MatrixSource
from coltile.plan.sources.memory import ArrowSource, FrameSource
from coltile.training.memory import Footprint, Load, check_fits, spare_bytes
from coltile.training.survey import Reading, Rows
from coltile.training.task import Task


@dataclass
class Share:
    """The partitions of one Dataset that one worker reads, without their inputs, which Dask has to see."""

    work: Work
    pieces: list[tuple[Piece, range]] = field(default_factory=list)
    """Each with the rows, of those that come out of it, that are this worker's."""
    queries: NDArray[np.int64] | None = None

    @property
    def rows(self) -> int:
        return sum(len(own) for _, own in self.pieces)

    def reading(self, inputs: Sequence[Sequence[Any]]) -> Reading:
        return Reading(partial(self._batches, inputs), self.rows, self.queries)

    def _batches(self, inputs: Sequence[Sequence[Any]]) -> Iterator[Batch]:
        for (piece, own), values in zip(self.pieces, inputs, strict=True):
            yield from clip(Partition(self.work, piece, values, stop_if_cancelled).batches(), 0, own)


Dealt = dict[str, tuple[Share, list[Sequence[Any]]]]
"""For each worker, its share, and for each of those partitions the futures of the batches that it reads."""


def share_out(
    client: Client, task: Task, workers: Sequence[str], footprint: Footprint, whole_evals: bool
) -> dict[str, tuple[list[Share], list[Any]]]:
    """For each worker that takes part, its shares of the task's sets, and the futures that each of those reads.

    With `whole_evals`, every worker has all rows of the evaluation sets.
    """
    # A worker without training rows stays out, since the others would wait for it at every step.
    dealt = [{worker: own for worker, own in _deal(client, task.train, workers).items() if own[0].rows}]
    workers = list(dealt[0])
    for rows in task.evals.values():
        own = _deal(client, rows, workers[:1] if whole_evals else workers)
        dealt.append(dict.fromkeys(workers, own[workers[0]]) if whole_evals else own)
    shares = {worker: [each[worker][0] for each in dealt] for worker in workers}
    # A worker that gives no answer fails later, with a better error.
    spare = client.run(_spare_bytes, footprint.trainer, workers=workers, on_error="ignore")
    loads = [Load(f"worker {each}", spare[each], [share.rows for share in shares[each]]) for each in spare]
    check_fits(footprint, task.sets, loads)
    return {worker: (shares[worker], [each[worker][1] for each in dealt]) for worker in workers}


def _spare_bytes(trainer: str, dask_worker: Any) -> int:
    """Once the trainer's library has taken its part."""
    import_module(f"coltile.interop.{trainer.lower()}")
    return spare_bytes(dask_worker)


def _deal(client: Client, rows: Rows, workers: Sequence[str]) -> Dealt:
    """Give every row to one worker, and all rows of a query to the same one."""
    ds = rows.ds
    if any(
        isinstance(origin, ArrowSource | FrameSource | MatrixSource) for origin in query_of(ds).plan.source.origins
    ):
        # Their raw rows would stay on the workers for as long as the training lasts. Codes are smaller.
        ds = ds.persist()
    runner = query_of(ds).runner()
    schedule = Hold().schedule(runner)
    partitions, counts = schedule.partitions(), count_each(runner, schedule)
    check_same_rows([sum(counts), rows.count])
    dealt: Dealt = {worker: (Share(partitions[0].work), []) for worker in workers}
    if rows.queries is None:
        parts = _whole_partitions(client, partitions, counts, workers)
    else:
        queries = dict(zip(workers, _even_runs(rows.queries.sizes, len(workers)), strict=True))
        parts = _consecutive_rows(partitions, counts, {worker: int(own.sum()) for worker, own in queries.items()})
        for worker, own in queries.items():
            dealt[worker][0].queries = own
    for worker, partition, span in parts:
        share, inputs = dealt[worker]
        share.pieces.append((partition.piece, span))
        inputs.append(partition.inputs)
    return dealt


_Part = tuple[str, Partition, range]


def _whole_partitions(
    client: Client, partitions: Sequence[Partition], counts: Sequence[int], workers: Sequence[str]
) -> Iterator[_Part]:
    """Each partition that has rows goes to the worker that holds it, or else to the one with the fewest rows."""
    load = Counter[str]()
    for partition, count in zip(partitions, counts, strict=True):
        if not count:
            continue
        futures = [handle for handle in partition.inputs if isinstance(handle, Future)]
        holders = {holder for held in client.who_has(futures).values() for holder in held} if futures else set()
        worker = min([each for each in workers if each in holders] or workers, key=load.__getitem__)
        load[worker] += count
        yield worker, partition, range(count)


def _even_runs(queries: NDArray[np.int64], count: int) -> list[NDArray[np.int64]]:
    """`count` runs of whole queries, with near-equal rows."""
    ends = np.cumsum(queries)
    return np.split(queries, np.searchsorted(ends - queries // 2, ends[-1] * np.arange(1, count) // count, "right"))


def _consecutive_rows(
    partitions: Sequence[Partition], counts: Sequence[int], rows: dict[str, int]
) -> Iterator[_Part]:
    """Each worker in turn takes its number of rows. A partition on the border of two is read by both."""
    wanted = dict(rows)
    for partition, count in zip(partitions, counts, strict=True):
        start = 0
        while start < count:
            worker = next(worker for worker, left in wanted.items() if left)
            taken = min(wanted[worker], count - start)
            yield worker, partition, range(start, start + taken)
            start, wanted[worker] = start + taken, wanted[worker] - taken
