"""Run graphs on the cluster of a `distributed.Client`."""

import concurrent.futures
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from dask.task_spec import TaskRef
from distributed import Client, Future, KilledWorker, worker_client

from coltile.cluster.graphs import Graph, GraphExecutor, Key
from coltile.cluster.settings import Settings
from coltile.cluster.surroundings import enclosing_worker
from coltile.cluster.workers import Watchdog, check_workers, cluster_resources
from coltile.errors import ClusterError
from coltile.errors.remedies import Message, argument

_WATCH_SECONDS = 0.5


class Cluster(GraphExecutor):
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        super().__init__(replace(cluster_resources(client, settings), on_workers=True))

    def _compute(self, graph: Graph, keys: Sequence[Key]) -> list[Any]:
        return self._run(graph, keys, ())[0]

    def _keep(
        self, graph: Graph, keys: Sequence[Key], measure: Callable[[Any], Any]
    ) -> tuple[list[Any], list[Any]]:
        """The handles are futures, so a lost result is computed again."""
        measures, futures = self._run(graph, [graph.add("measure", measure, TaskRef(key)) for key in keys], keys)
        return futures, measures

    def _stream(self, graph: Graph, keys: Sequence[Key]) -> Iterator[Any]:
        graph.check_reachable(self._client)
        ahead: deque[Future[Any]] = deque()
        waiting, window = iter(keys), 1 + sum(self._client.nthreads().values())
        with self._cancelling(ahead):
            while True:
                for key in islice(waiting, window - len(ahead)):
                    ahead.extend(self._client.get(graph.only(key), [key], sync=False))
                if not ahead:
                    return
                yield gather(self._client, [ahead[0]])[0]
                ahead.popleft()

    def _run(self, graph: Graph, fetched: Sequence[Key], kept: Sequence[Key]) -> tuple[list[Any], list[Any]]:
        graph.check_reachable(self._client)
        with graph.progress_bar() as bar:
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
                return gather(self._client, futures[: len(fetched)], advance), futures[len(fetched) :]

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


def gather(client: Client, futures: list[Any], advance: Callable[[], None] = lambda: None) -> list[Any]:
    """The results of futures, or a prompt error when the cluster cannot deliver them."""
    watchdog, pool = Watchdog(client), concurrent.futures.ThreadPoolExecutor(1, "coltile-gather")
    outcome = pool.submit(client.gather, futures)
    pool.shutdown(wait=False)
    # A task that waits gives up its place among the worker's threads meanwhile.
    with worker_client() if enclosing_worker() else nullcontext():
        while not concurrent.futures.wait([outcome], _WATCH_SECONDS).done:
            advance()
            check_workers(client, watchdog.workers())
    try:
        return list(outcome.result())
    except KilledWorker as error:
        raise ClusterError(
            Message(
                f"workers kept dying at task {error.task}: look in their logs; if they ran out of memory, "
                "raise their limit or lower ",
                argument("memory"),
                ", and if new ones lack coltile, install it there",
            )
        ) from error
    except ImportError:
        check_workers(client, watchdog.workers())
        raise
    except concurrent.futures.CancelledError as error:
        raise ClusterError(f"the job was cancelled, or data that it needs has left the cluster: {error}") from error
