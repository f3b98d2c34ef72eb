"""Share a Dataset's partitions out among the workers that are to train on them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import Client, Future

from coltile.cluster.tasks import stop_if_cancelled
from coltile.dataset import Dataset, query_of
from coltile.interop.training.inputs import require_rows
from coltile.jobs.count import count_each
from coltile.jobs.hold import Hold
from coltile.plan.partition import Partition, Piece, Work
from coltile.plan.sources.memory import ArrowSource, FrameSource
from coltile.table.batch import Batch


@dataclass(frozen=True)
class Share:
    """The partitions of one Dataset that one worker reads, without their inputs, which Dask has to see."""

    work: Work
    pieces: list[Piece] = field(default_factory=list)

    def read(self, inputs: Sequence[Sequence[Any]]) -> Iterator[Batch]:
        for piece, own in zip(self.pieces, inputs, strict=True):
            yield from Partition(self.work, piece, own, stop_if_cancelled).batches()


Dealt = dict[str, tuple[Share, list[Sequence[Any]]]]
"""For each worker, its share, and for each of those partitions the futures of the batches that it reads."""


def deal(client: Client, ds: Dataset, workers: Sequence[str], what: str) -> Dealt:
    """Give each partition that has rows to the worker that holds it, or else to the one with the fewest rows."""
    if any(isinstance(origin, ArrowSource | FrameSource) for origin in query_of(ds).plan.source.origins):
        # Their raw rows would stay on the workers for as long as the training lasts. Codes are smaller.
        ds = ds.persist()
    runner = query_of(ds).runner()
    schedule = Hold().schedule(runner)
    partitions, rows = schedule.partitions(), count_each(runner, schedule)
    require_rows(sum(rows), what)
    dealt: Dealt = {worker: (Share(partitions[0].work), []) for worker in workers}
    load = Counter[str]()
    for partition, count in zip(partitions, rows, strict=True):
        if not count:
            continue
        futures = [handle for handle in partition.inputs if isinstance(handle, Future)]
        holders = {holder for held in client.who_has(futures).values() for holder in held} if futures else set()
        worker = min([each for each in workers if each in holders] or workers, key=load.__getitem__)
        share, inputs = dealt[worker]
        share.pieces.append(partition.piece)
        inputs.append(partition.inputs)
        load[worker] += count
    return dealt
