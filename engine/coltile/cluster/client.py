"""Run graphs on the cluster of a `distributed.Client`."""

import concurrent.futures
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from dask.task_spec import TaskRef
from distributed import Client, Future, KilledWorker

from coltile.cluster import tasks
from coltile.cluster.graphs import Graph, Key
from coltile.cluster.progress import progress_bar
from coltile.cluster.settings import Settings
from coltile.cluster.workers import Watchdog, check_workers, cluster_resources
from coltile.errors import ClusterError
from coltile.plan.sizing import Resources

_WATCH_SECONDS = 0.5


class Cluster:
    def __init__(self, client: Client) -> None:
        self._client = client

    def resources(self, settings: Settings) -> Resources:
        return cluster_resources(self._client, settings)

    def compute(self, graph: Graph, keys: Sequence[Key]) -> list[Any]:
        return self._run(graph, keys, ())[0]

    def persist(self, graph: Graph, keys: Sequence[Key]) -> tuple[list[Any], list[Any]]:
        """Futures of the batches, and what `tasks.measure` says of each. A lost batch is computed again."""
        measures, futures = self._run(graph, [graph.add("measure", tasks.measure, TaskRef(k)) for k in keys], keys)
        return futures, measures

    def stream(self, graph: Graph, keys: Sequence[Key]) -> Iterator[Any]:
        """Results in order, computed only a little ahead of the consumer."""
        graph.check_reachable(self._client)
        ahead: deque[Future[Any]] = deque()
        waiting, window = iter(keys), 1 + sum(self._client.nthreads().values())
        with self._cancelling(ahead):
            while True:
                for key in islice(waiting, window - len(ahead)):
                    ahead.extend(self._client.get(graph.only(key), [key], sync=False))
                if not ahead:
                    return
                yield self.gather([ahead[0]])[0]
                ahead.popleft()

    def _run(self, graph: Graph, fetched: Sequence[Key], kept: Sequence[Key]) -> tuple[list[Any], list[Any]]:
        graph.check_reachable(self._client)
        with progress_bar(graph) as bar:
            watched = [] if bar.disable else list(graph.rows)
            futures = self._client.get(graph.tasks, [*fetched, *kept, *watched], sync=False)
            # Each of these is let go as soon as it is done, or it would keep its result on the worker.
            pending = futures[len(fetched) + len(kept) :]
            del futures[len(fetched) + len(kept) :]

            def advance() -> None:
                done = {future.key for future in pending if future.done()}
                pending[:] = [future for future in pending if future.key not in done]
                bar.update(int(sum(graph.rows[key] for key in done)))

            with self._cancelling(futures), self._cancelling(pending):
                return self.gather(futures[: len(fetched)], advance), futures[len(fetched) :]

    def gather(self, futures: list[Any], advance: Callable[[], None] = lambda: None) -> list[Any]:
        """The results of futures, or a prompt error when the cluster cannot deliver them."""
        watchdog, pool = Watchdog(self._client), concurrent.futures.ThreadPoolExecutor(1, "coltile-gather")
        outcome = pool.submit(self._client.gather, futures)
        pool.shutdown(wait=False)
        while not concurrent.futures.wait([outcome], _WATCH_SECONDS).done:
            advance()
            check_workers(self._client, watchdog.workers())
        try:
            return list(outcome.result())
        except KilledWorker as error:
            raise ClusterError(
                f"workers kept dying at task {error.task}: look in their logs; if they ran out of memory, "
                "raise their limit or lower `memory`, and if new ones lack coltile, install it there"
            ) from error
        except ImportError:
            check_workers(self._client, watchdog.workers())
            raise
        except concurrent.futures.CancelledError as error:
            raise ClusterError(
                f"the job was cancelled, or data that it needs has left the cluster: {error}"
            ) from error

    @contextmanager
    def _cancelling(self, futures: Sequence[Any]) -> Iterator[None]:
        """On an error or an interrupt, take the job's tasks off the cluster."""
        try:
            yield
        except BaseException:
            if futures and self._client.status == "running":
                with suppress(OSError):
                    self._client.cancel(list(futures))
            raise
