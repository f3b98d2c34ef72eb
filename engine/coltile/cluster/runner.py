"""Run one job: find where, count what must be counted, size the work, and bring back the result."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

import dask
import pyarrow as pa
from dask.base import get_scheduler
from dask.delayed import Delayed

from coltile.cluster import tasks
from coltile.cluster.explaining import explain
from coltile.cluster.graphs import Graph, works
from coltile.cluster.settings import Settings
from coltile.cluster.threads import Threads
from coltile.errors import ColtileWarning
from coltile.io.store.manifest import Manifest, Part
from coltile.io.store.publishing import Save
from coltile.plan.cost import row_width
from coltile.plan.plan import Plan
from coltile.plan.sinks import CountRows, Fit, Hold, Sink, Write
from coltile.plan.sizing import Job, size_job
from coltile.plan.sources.memory import PersistedSource
from coltile.plan.sources.source import ROW, Count
from coltile.table.batch import Batch
from coltile.table.concat import check_same_rows
from coltile.types.bins import Bins

if TYPE_CHECKING:
    from coltile.cluster.client import Cluster


def _scheduler() -> Any:
    # Dask imports distributed to look for a client, which takes 0.3 s. There can be none before that import.
    return get_scheduler() if "distributed" in sys.modules or dask.config.get("scheduler", None) else None


def current_client() -> Any:
    """The `distributed.Client` that Dask would use now, or None."""
    return getattr(_scheduler(), "__self__", None)


def _executor() -> "Threads | Cluster":
    if (client := current_client()) is None:
        return Threads(_scheduler())
    from coltile.cluster.client import Cluster

    return Cluster(client)


class Runner:
    """Lives for one job. `names` are the columns that the job needs, checked before anything runs."""

    def __init__(self, plan: Plan, settings: Settings, names: Sequence[str] | None = None) -> None:
        self._names = plan.schema.names if names is None else tuple(names)
        plan.narrow(self._names)
        plan.origin.check_fresh()
        self._given = plan
        self._resolved: Plan | None = None
        self._executor = Threads(None) if settings.in_process else _executor()
        self.resources = self._executor.resources(settings)

    @property
    def plan(self) -> Plan:
        """The plan with all positions known, which may take counting passes."""
        if self._resolved is None:
            self._resolved = self._given.resolve(self)
        return self._resolved

    def feed(self, job: Job, sink: Sink) -> list[list[Any]]:
        """For each block, the results of its partitions, or the one result of a reduction."""
        graph = Graph(sink.name)
        blocks = graph.feed(job, sink)
        results = iter(self._executor.compute(graph, list(chain.from_iterable(blocks))))
        return [[next(results) for _ in keys] for keys in blocks]

    def reduce(self, sink: Sink) -> list[Any]:
        """A reduction's result for each block."""
        return [result for (result,) in self.feed(size_job(self.plan, self._names, sink, self.resources), sink)]

    def counts(self, plan: Plan, by: str | None) -> list[Count]:
        sink = CountRows(by)
        return self.feed(size_job(plan, (), sink, self.resources, short_tasks=True), sink)[0]

    def lengths(self, handles: Sequence[Any]) -> list[int]:
        graph = Graph("count")
        return self._executor.compute(graph, [graph.add("count", len, graph.refer(handle)) for handle in handles])

    def count(self) -> int:
        rows = self.plan.known_rows
        return sum(count.rows for count in self.counts(self.plan, None)) if rows is None else rows

    def fit(self, sink: Fit) -> Bins:
        fitted = {name: result for block in self.reduce(sink) for name, result in block.items()}
        for name in (name for name, (_, crowded) in fitted.items() if crowded):
            warnings.warn(
                f"column {name!r} has more than max_categories={sink.max_categories:,} labels: "
                "all but the commonest in the sample count as missing",
                ColtileWarning,
                stacklevel=3,
            )
        return Bins({name: feature for name, (feature, _) in fitted.items()})

    def _save_job(self) -> Job:
        return size_job(self.plan, self._names, Write(self.resources.budget), self.resources)

    def explain(self) -> str:
        return explain(self._given, self.resources, None if self._given.rows is None else self._save_job())

    def save(self, save: Save) -> tuple[int, Manifest]:
        job, sink = self._save_job(), Write(self.resources.budget, save.destination)
        rows = min(sink.longest_part(block) for block in job.blocks)
        # A batch that is a part already need not be joined to another.
        rows = job.batch_rows if rows // 2 < job.batch_rows < rows else rows
        with save.writing():
            blocks = self.feed(job, replace(sink, part_rows=rows))
            written = [list(chain.from_iterable(partitions)) for partitions in blocks]
            check_same_rows(tuple(file.rows for file in block) for block in written)
            parts = [Part(files[0].rows, tuple(f.file for f in files)) for files in zip(*written, strict=True)]
            return save.publish(parts, _largest([file.label_bytes for block in written for file in block]))

    def holding_job(self, plan: Plan, names: Sequence[str], extra_row_bytes: int = 0) -> Job:
        # A partition is there twice while its batches are joined, or while it is turned into something else.
        narrowed = plan.narrow(names)
        kept = 2 * row_width(narrowed.schema, narrowed.cost()) + extra_row_bytes
        return size_job(plan, names, Hold(), self.resources, kept_row_bytes=max(kept, 1))

    def collect(self, convert: Callable[[Batch], Any] | None = None) -> list[Any]:
        """Every partition, brought to this process. Without a cluster, they are the client's from the start."""
        if isinstance(self._executor, Threads):
            job = size_job(self.plan, self._names, Hold(), self.resources)
        else:
            job = self.holding_job(self.plan, self._names)
        graph = Graph("collect")
        return self._executor.compute(graph, graph.hold(job, convert))

    def stream(self) -> Iterator[Batch]:
        """All rows in order, read as they are asked for."""
        if isinstance(self._executor, Threads) and not self.plan.origin.remote:
            job = size_job(self.plan, self._names, Hold(), replace(self.resources, threads=1))
            if len(job.blocks) == 1:
                return chain.from_iterable(map(lambda span: _scan(job, span), job.partitions))
        graph = Graph("load")
        return self._executor.stream(graph, graph.hold(self.holding_job(self.plan, self._names)))

    def delayed(
        self, label: str, convert: Callable[[Batch], Any], extra_row_bytes: int = 0
    ) -> tuple[list[Delayed], tuple[range, ...]]:
        """What `convert` makes of each partition, with room for `extra_row_bytes`, and the partitions' spans."""
        graph, job = Graph(label), self.holding_job(self.plan, self._names, extra_row_bytes)
        return [graph.delayed(key) for key in graph.hold(job, convert)], job.partitions

    def persist(self) -> Plan:
        plan = self.plan
        if plan.renumbered:
            plan = replace(plan, schema=plan.schema.adding({ROW: pa.int64()}))
        graph = Graph("persist")
        handles, measures = self._executor.persist(graph, graph.hold(self.holding_job(plan, plan.schema.names)))
        source = PersistedSource(
            names=plan.schema.names,
            chunks=handles,
            starts=tuple(accumulate((rows for rows, _ in measures), initial=0)),
            types=plan.schema.types,
            label_bytes=_largest([label_bytes for _, label_bytes in measures]),
        )
        return Plan(source, self._given.schema, draws=plan.draws, renumbered=plan.renumbered)


def _scan(job: Job, span: range) -> Iterator[Batch]:
    inputs: list[Any] = []
    return tasks.stream(works(job, Hold())[0], job.blocks[0].source.cut(span, inputs), span, inputs)


def _largest(tables: Sequence[dict[str, int]]) -> dict[str, int]:
    largest: dict[str, int] = {}
    for table in tables:
        largest |= {name: max(size, largest.get(name, 0)) for name, size in table.items()}
    return largest
