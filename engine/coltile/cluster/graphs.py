"""Turn partitions and their sink into a Dask graph, a plain dict of tasks, and run it on this process's threads."""

import sys
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

import dask
import dask.threaded
from dask.callbacks import Callback
from dask.core import get_dependencies
from dask.delayed import Delayed
from dask.local import get_sync
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, List, Task, TaskRef
from tqdm import tqdm

from coltile.cluster.hooks import register_hooks
from coltile.cluster.settings import Settings, task_share
from coltile.cluster.surroundings import memory_limit, task_was_cancelled
from coltile.columns.batch import Batch
from coltile.columns.concat import concat
from coltile.devices import backend_for, gpu_bytes
from coltile.errors import ClusterError
from coltile.plan.allocator import reusing, trim
from coltile.plan.partition import Partition, Piece, Work
from coltile.plan.schedule import FAN_IN, MergingSink, Resources, Sink
from coltile.plan.sources.taken import Fetch


class _LocalJob(threading.local):
    cancelled: threading.Event | None = None
    """In the threads of a job without a cluster, it tells them to stop."""


_local_job = _LocalJob()


def stop_if_cancelled() -> None:
    """Stop a task whose job has ended."""
    if (cancelled := _local_job.cancelled) is not None and cancelled.is_set():
        raise CancelledError
    if task_was_cancelled():
        from distributed import Reschedule

        # Should the scheduler want the result after all, it runs the task again.
        raise Reschedule


def _consume(sink: Sink, work: Work, piece: Piece, inputs: Sequence[Any]) -> Any:
    """Put a partition together from what was shipped apart, and feed it to the sink."""
    register_hooks()
    partition = Partition(work, piece, inputs, stop_if_cancelled)
    with nullcontext() if sink.returns_rows else reusing(work.allowance.slack_bytes), partition.backend.task():
        return sink.consume(partition)


def _merge(sink: MergingSink, results: Sequence[Any], last: bool, slack_bytes: int) -> Any:
    trim()
    with reusing(slack_bytes):
        merged = sink.merge(results)
        return sink.finish(merged) if last else merged


class _Fetching(Sink):
    """Gives rows of a source as they are, for another task to read."""

    name = "take"

    def consume(self, partition: Partition) -> Batch:
        batches = list(partition.scan())
        with partition.backend.keeping():
            return concat(batches)


Key = Any


class Graph:
    """The tasks of one job. Its keys are its own, so no result is ever taken from an earlier job."""

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.tasks: dict[Key, Any] = {}
        self.rows: dict[Key, float] = {}
        """How many source rows each reading task stands for, for the progress bar."""
        self.futures: list[Any] = []
        """The persisted partitions that it reads from a cluster."""
        self._threads = threads
        self._token = uuid.uuid4().hex
        self._merged: set[int] = set()

    def _key(self, kind: str) -> Key:
        return f"coltile-{kind}-{self._token}", len(self.tasks)

    def add(self, kind: str, function: Callable[..., Any], *args: Any) -> Key:
        key = self._key(kind)
        self.tasks[key] = Task(key, function, *args)
        return key

    def _share(self, value: Any, users: int) -> Any:
        """An argument for several tasks, which goes into the graph once where they are many.

        Dask deals tasks out evenly only when they are more than twice its threads. It sends fewer to whichever
        worker holds what they depend on, so those get a copy each.
        """
        if users <= 2 * self._threads:
            return value
        key = self._key("plan")
        self.tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def refer(self, handle: Any) -> Any:
        """An argument that becomes the value behind a handle: a Delayed, a Future or the value itself."""
        if isinstance(handle, TaskRef):
            self.futures.append(handle)
        if not isinstance(handle, Delayed):
            return handle
        if id(handle.dask) not in self._merged:
            self._merged.add(id(handle.dask))
            self.tasks.update(handle.dask)
        return TaskRef(handle.key)

    def feed(self, sink: Sink, partitions: Sequence[Partition], share: float = 1) -> list[Key]:
        """The keys of the results of partitions that share their work, or the one key of a merged result.

        `share` is how much of the job's columns they read.
        """
        # Nor does Dask deal out a group of tasks that shares five values, so these are a group of their own.
        self._token = uuid.uuid4().hex
        shared_sink, work = (self._share(value, len(partitions)) for value in (sink, partitions[0].work))
        keys = []
        for partition in partitions:
            key = self.add(sink.name, _consume, shared_sink, work, partition.piece, self._inputs(partition))
            self.rows[key] = len(partition.span) * share
            keys.append(key)
        if not isinstance(sink, MergingSink):
            return keys
        return [self._tree(f"{sink.name}-merge", shared_sink, keys, partitions[0].work.allowance.slack_bytes)]

    def _tree(self, kind: str, sink: Any, keys: Sequence[Key], slack_bytes: int) -> Key:
        while True:
            last = len(keys) <= FAN_IN
            groups = [List(*map(TaskRef, keys[start : start + FAN_IN])) for start in range(0, len(keys), FAN_IN)]
            keys = [self.add(kind, _merge, sink, group, last, slack_bytes) for group in groups]
            if last:
                return keys[0]

    def _inputs(self, partition: Partition) -> Any:
        inputs = [
            self._fetch(partition.fetching(handle)) if isinstance(handle, Fetch) else self.refer(handle)
            for handle in partition.inputs
        ]
        return List(*inputs) if inputs else ()

    def _fetch(self, partition: Partition) -> TaskRef:
        sink, inputs = _Fetching(), self._inputs(partition)
        return TaskRef(self.add(sink.name, _consume, sink, partition.work, partition.piece, inputs))

    def check_reachable(self, client: Any) -> None:
        """Refuse persisted data that is on another cluster than that of `client`, which may be None."""
        for owner in {future.client for future in self.futures}:
            # A future that was pickled, as into a task, has no owner. The scheduler tells if it does not know it.
            owner = owner or client
            if client is None or owner.status != "running" or owner.scheduler.address != client.scheduler.address:
                raise ClusterError(
                    "this Dataset was persisted on a cluster whose client is closed or is not the current one: "
                    "persist() it again, or save() it to keep it"
                )

    def only(self, key: Key) -> dict[Key, Any]:
        """The tasks that one key depends on."""
        needed, stack = {}, [key]
        while stack:
            if (key := stack.pop()) in self.tasks and key not in needed:
                needed[key] = self.tasks[key]
                stack.extend(get_dependencies(self.tasks, key))
        return needed

    def progress_bar(self) -> Any:
        return bar(self.name, round(sum(self.rows.values())), " rows", unit_scale=True)

    def delayed(self, key: Key) -> Delayed:
        return Delayed(key, self.only(key))


class GraphExecutor(ABC):
    """What the two kinds of `coltile.plan.schedule.Executor` share. The contracts are there."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    @abstractmethod
    def _compute(self, graph: Graph, keys: Sequence[Key]) -> list[Any]: ...

    def _graph(self, name: str) -> Graph:
        return Graph(name, self.resources.threads)

    def feed(self, sink: Sink, groups: Sequence[Sequence[Partition]]) -> list[list[Any]]:
        graph = self._graph(sink.name)
        keys = [graph.feed(sink, partitions, 1 / len(groups)) for partitions in groups]
        results = iter(self._compute(graph, list(chain.from_iterable(keys))))
        return [list(islice(results, len(group))) for group in keys]

    def apply(self, name: str, function: Callable[[Any], Any], handles: Sequence[Any]) -> list[Any]:
        graph = self._graph(name)
        return self._compute(graph, [graph.add(name, function, graph.refer(handle)) for handle in handles])


def bar(name: str, total: int, unit: str, wanted: bool = True, **options: Any) -> Any:
    """Shown once a job has run for a moment, on a terminal or in a notebook, unless `coltile.progress` says."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = wanted and dask.config.get("coltile.progress", watched)
    return tqdm(desc=name, total=total, unit=unit, delay=0.5, leave=False, disable=not shown, **options)


class Threads(GraphExecutor):
    """`get` is a local scheduler that the user has configured in place of the threaded one.

    `worker` is the Dask worker whose task has begun the job, which then has that task's share of the memory.
    """

    def __init__(self, get: Callable[..., Any] | None, settings: Settings, worker: Any = None) -> None:
        self._get = None if get is dask.threaded.get else get
        threads = 1 if get is get_sync else int(dask.config.get("num_workers", None) or CPU_COUNT)
        threads = min(threads, settings.most_threads or threads)
        device = backend_for(settings.device).device
        sharers = threads if worker is None else worker.state.nthreads
        share = task_share(memory_limit(worker), gpu_bytes(device), sharers)
        super().__init__(settings.resources(device, threads, share, CPU_COUNT * threads // sharers))

    def _compute(self, graph: Graph, keys: Sequence[Key]) -> list[Any]:
        """Returns or raises only when no task of the job is running any more."""
        graph.check_reachable(None)
        cancelled = threading.Event()
        pool = ThreadPoolExecutor(self.resources.threads, "coltile", setattr, (_local_job, "cancelled", cancelled))
        get = self._get or partial(dask.threaded.get, pool=pool)
        with graph.progress_bar() as bar, pool:
            advance = (None, None, None, lambda key, *_: bar.update(int(graph.rows.get(key, 0))), None)
            try:
                return list(get(graph.tasks, list(keys), callbacks=[advance, *Callback.active]))
            finally:
                cancelled.set()

    def keep(
        self, sink: Sink, partitions: Sequence[Partition], measure: Callable[[Any], Any]
    ) -> tuple[list[Any], list[Any]]:
        keys = (graph := self._graph(sink.name)).feed(sink, partitions)
        results = self._compute(graph, keys)
        return results, [measure(result) for result in results]

    def stream(self, sink: Sink, partitions: Sequence[Partition]) -> Iterator[Any]:
        keys = (graph := self._graph(sink.name)).feed(sink, partitions)
        graph.check_reachable(None)
        for key in keys:
            yield get_sync(graph.only(key), key)
