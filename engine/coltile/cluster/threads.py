"""Run graphs in this process, on Dask's threaded scheduler."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import dask
import dask.threaded
from dask.callbacks import Callback
from dask.local import get_sync
from dask.system import CPU_COUNT

from coltile.cluster import tasks
from coltile.cluster.graphs import Graph, GraphExecutor, Key
from coltile.cluster.internals import process_memory_limit
from coltile.cluster.settings import Settings, task_share
from coltile.devices import backend_for, gpu_bytes


class Threads(GraphExecutor):
    """`get` is a local scheduler that the user has configured in place of the threaded one.

    `worker` is the Dask worker whose task has begun the job, which then has that task's share of the memory.
    """

    def __init__(self, get: Callable[..., Any] | None, settings: Settings, worker: Any = None) -> None:
        self._get = None if get is dask.threaded.get else get
        threads = 1 if get is get_sync else int(dask.config.get("num_workers", None) or CPU_COUNT)
        threads = min(threads, settings.most_threads or threads)
        device = backend_for(settings.device).device
        host_bytes, sharers = process_memory_limit(), threads
        if worker is not None:
            host_bytes, sharers = worker.memory_manager.memory_limit or host_bytes, worker.state.nthreads
        share = task_share(host_bytes, gpu_bytes(device), sharers)
        super().__init__(settings.resources(device, threads, share, CPU_COUNT * threads // sharers))

    def _compute(self, graph: Graph, keys: Sequence[Key]) -> list[Any]:
        """Returns or raises only when no task of the job is running any more."""
        graph.check_reachable(None)
        cancelled = threading.Event()
        pool = ThreadPoolExecutor(
            self.resources.threads, "coltile", setattr, (tasks.local_job, "cancelled", cancelled)
        )
        get = self._get or partial(dask.threaded.get, pool=pool)
        with graph.progress_bar() as bar, pool:
            advance = (None, None, None, lambda key, *_: bar.update(int(graph.rows.get(key, 0))), None)
            try:
                return list(get(graph.tasks, list(keys), callbacks=[advance, *Callback.active]))
            finally:
                cancelled.set()

    def _keep(
        self, graph: Graph, keys: Sequence[Key], measure: Callable[[Any], Any]
    ) -> tuple[list[Any], list[Any]]:
        results = self._compute(graph, keys)
        return results, [measure(result) for result in results]

    def _stream(self, graph: Graph, keys: Sequence[Key]) -> Iterator[Any]:
        graph.check_reachable(None)
        for key in keys:
            yield get_sync(graph.only(key), key)
