"""Share a Dataset's partitions out among the workers that are to train on them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import Client, Future

from coltile.cluster import tasks
from coltile.cluster.graphs import works
from coltile.dataset import Dataset
from coltile.interop.training.inputs import require_rows
from coltile.plan.sinks import CountRows, Hold
from coltile.plan.sources.memory import ArrowSource, FrameSource
from coltile.plan.sources.source import Source
from coltile.table.batch import Batch


@dataclass(frozen=True)
class _Partition:
    span: range
    pieces: list[Source]
    inputs: range
    """Where the persisted batches that it reads lie among those of its share."""


@dataclass(frozen=True)
class Share:
    """The partitions of one Dataset that one worker reads."""

    works: tuple[tasks.Work, ...]
    partitions: list[_Partition] = field(default_factory=list)

    def read(self, inputs: Sequence[Any]) -> Iterator[Batch]:
        for part in self.partitions:
            own = inputs[part.inputs.start : part.inputs.stop]
            if len(self.works) == 1:
                yield from tasks.stream(self.works[0], part.pieces[0], part.span, own)
            else:
                yield tasks.hold(self.works, part.pieces, part.span, own, None)


Dealt = dict[str, tuple[Share, list[Any]]]
"""For each worker, its share and the futures of the persisted batches that the share reads."""


def deal(client: Client, ds: Dataset, workers: Sequence[str], what: str) -> Dealt:
    """Give each partition that has rows to the worker that holds it, or else to the one with the fewest rows."""
    if isinstance(ds._plan.origin, ArrowSource | FrameSource):
        # Their raw rows would stay on the workers for as long as the training lasts. Codes are smaller.
        ds = ds.persist()
    runner = ds._runner()
    job, plan = runner.holding_job(runner.plan, ds._plan.schema.names), runner.plan
    rows = [len(span) for span in job.partitions]
    if not plan.exact:
        counting = replace(job, blocks=(plan.narrow(()),))
        rows = [count.rows for count in runner.feed(counting, CountRows(None))[0]]
    require_rows(sum(rows), what)
    shared, load = works(job, Hold()), Counter[str]()
    dealt: Dealt = {worker: (Share(shared), []) for worker in workers}
    for span, count in zip(job.partitions, rows, strict=True):
        if not count:
            continue
        handles: list[Any] = []
        pieces = [block.source.cut(span, handles) for block in job.blocks]
        futures = [handle for handle in handles if isinstance(handle, Future)]
        holders = {holder for held in client.who_has(futures).values() for holder in held} if futures else set()
        worker = min([each for each in workers if each in holders] or workers, key=load.__getitem__)
        share, inputs = dealt[worker]
        share.partitions.append(_Partition(span, pieces, range(len(inputs), len(inputs) + len(handles))))
        inputs.extend(handles)
        load[worker] += count
    return dealt
