"""Turn a sized job into a Dask graph: a plain dict of tasks."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

from dask.core import get_dependencies
from dask.delayed import Delayed
from dask.task_spec import DataNode, List, Task, TaskRef

from coltile.cluster import tasks
from coltile.errors import ClusterError
from coltile.plan.allocator import Allowance
from coltile.plan.sinks import FAN_IN, Hold, Reduction, Sink
from coltile.plan.sizing import Job
from coltile.plan.sources.fetching import Fetch
from coltile.plan.sources.taken import Taken
from coltile.table.batch import Batch

Key = Any


class Graph:
    """The tasks of one job. Its keys are its own, so no result is ever taken from an earlier job."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.tasks: dict[Key, Any] = {}
        self.rows: dict[Key, float] = {}
        """How many source rows each reading task stands for, for the progress bar."""
        self.futures: list[Any] = []
        """The persisted partitions that it reads from a cluster."""
        self._token = uuid.uuid4().hex
        self._merged: set[int] = set()

    def _key(self, kind: str) -> Key:
        return f"coltile-{kind}-{self._token}", len(self.tasks)

    def add(self, kind: str, function: Callable[..., Any], *args: Any) -> Key:
        key = self._key(kind)
        self.tasks[key] = Task(key, function, *args)
        return key

    def share(self, value: Any, job: Job) -> Any:
        """An argument for each of a job's partitions, which goes into the graph once where they are many.

        Dask deals tasks out evenly only when they are more than twice its threads. It sends fewer to whichever
        worker holds what they depend on, so those get a copy each.
        """
        if len(job.partitions) <= 2 * job.resources.threads:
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

    def feed(self, job: Job, sink: Sink) -> list[list[Key]]:
        """For each block, the keys of its partitions' results, or the one key of a reduction's."""
        blocks = []
        for block, work in zip(job.blocks, works(job, sink), strict=True):
            # Nor does Dask deal out a group of tasks that shares five values, so each block is its own group.
            self._token = uuid.uuid4().hex
            shared, keys = self.share(work, job), []
            for span in job.partitions:
                handles: list[Any] = []
                piece = block.source.cut(span, handles)
                keys.append(self.add(sink.name, tasks.consume, shared, piece, span, self._inputs(handles, shared)))
                self.rows[keys[-1]] = len(span) / len(job.blocks)
            blocks.append([self._tree(f"{sink.name}-merge", shared, keys)] if isinstance(sink, Reduction) else keys)
        return blocks

    def _tree(self, kind: str, shared: Any, keys: Sequence[Key]) -> Key:
        while True:
            last = len(keys) <= FAN_IN
            groups = [List(*map(TaskRef, keys[start : start + FAN_IN])) for start in range(0, len(keys), FAN_IN)]
            keys = [self.add(kind, tasks.merge, shared, group, last) for group in groups]
            if last:
                return keys[0]

    def hold(self, job: Job, convert: Callable[[Batch], Any] | None = None) -> list[Key]:
        """The key of each whole partition."""
        blocks, keys = works(job, Hold()), []
        shared = self.share(blocks, job)
        # Any block's work will do for a fetch, which uses only its device and sizes.
        fetching = self.share(blocks[0], job) if job.blocks[0].origin.remote else shared
        for span in job.partitions:
            handles: list[Any] = []
            pieces = [block.source.cut(span, handles) for block in job.blocks]
            inputs = self._inputs(handles, fetching)
            keys.append(self.add(self.label, tasks.hold, shared, pieces, span, inputs, convert))
            self.rows[keys[-1]] = len(span)
        return keys

    def _inputs(self, handles: Sequence[Any], work: Any) -> Any:
        inputs = [self._fetch(each, work) if isinstance(each, Fetch) else self.refer(each) for each in handles]
        return List(*inputs) if inputs else ()

    def _fetch(self, fetch: Fetch, work: Any) -> TaskRef:
        handles: list[Any] = []
        span = range(len(fetch.rows))
        piece = Taken(fetch.source, fetch.rows, rising=True).cut(span, handles)
        return TaskRef(self.add("take", tasks.fetch, work, piece, span, self._inputs(handles, work)))

    def check_reachable(self, client: Any) -> None:
        """Refuse persisted data that is on another cluster than that of `client`, which may be None."""
        for owner in {future.client for future in self.futures}:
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

    def delayed(self, key: Key) -> Delayed:
        return Delayed(key, self.only(key))


def works(job: Job, sink: Sink) -> tuple[tasks.Work, ...]:
    allowance = Allowance(uuid.uuid4().hex, job.peak_bytes, job.resources.slack_bytes)
    common = job.resources.device, job.batch_rows, job.kept_rows, allowance
    return tuple(tasks.Work(block.schema, block.steps, sink, *common) for block in job.blocks)
