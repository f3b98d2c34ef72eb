"""Run graphs on the cluster of a `distributed.Client`, once its workers are checked and while any can work."""

import concurrent.futures
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import dask
from dask.task_spec import TaskRef
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker, worker_client

from coltile.cluster.graphs import Graph, GraphExecutor, Key
from coltile.cluster.settings import Settings, task_share
from coltile.cluster.surroundings import adapts, enclosing_worker
from coltile.errors import ClusterError, DeviceError, Message, Remedy, argument, warn
from coltile.plan.partition import Partition
from coltile.plan.schedule import Resources, Sink
from coltile.version import __version__

WATCH_SECONDS = 0.25
"""How long any wait goes without a look at whether it can still end."""
_SLOW_START = "; if it adapts slowly, raise coltile.worker-timeout in Dask's configuration"
_TIMEOUT_SECONDS = 15
_UNKNOWN_CLUSTER_SECONDS = 600
_UNLIMITED_BYTES = 16 << 30


class Cluster(GraphExecutor):
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        super().__init__(replace(cluster_resources(client, settings), on_workers=True))

    def _compute(self, graph: Graph, keys: Sequence[Key]) -> list[Any]:
        return self._run(graph, keys, ())[0]

    def keep(
        self, sink: Sink, partitions: Sequence[Partition], measure: Callable[[Any], Any]
    ) -> tuple[list[Any], list[Any]]:
        """The handles are futures, so a lost result is computed again."""
        keys = (graph := self._graph(sink.name)).feed(sink, partitions)
        measures, futures = self._run(graph, [graph.add("measure", measure, TaskRef(key)) for key in keys], keys)
        return futures, measures

    def stream(self, sink: Sink, partitions: Sequence[Partition]) -> Iterator[Any]:
        keys = (graph := self._graph(sink.name)).feed(sink, partitions)
        graph.check_reachable(self._client)
        ahead: deque[Future[Any]] = deque()
        unsent, window = iter(keys), 1 + sum(self._client.nthreads().values())
        with self._cancelling(ahead):
            while True:
                for key in islice(unsent, window - len(ahead)):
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
            cancel(self._client, futures)
            raise


def cancel(client: Client, futures: Collection[Any]) -> None:
    """As far as the cluster can still be reached."""
    if futures and client.status == "running":
        with suppress(OSError):
            client.cancel(list(futures))


def waiting() -> AbstractContextManager[Any]:
    """Within it, a task that waits for others gives up its place among its worker's threads."""
    return worker_client() if enclosing_worker() else nullcontext()


def watched_call(call: Callable[[], Any], check: Callable[[], None]) -> concurrent.futures.Future[Any]:
    """The outcome of a call that might never return. It gets a thread, and `check` can raise meanwhile."""
    pool = concurrent.futures.ThreadPoolExecutor(1, "coltile-call")
    outcome = pool.submit(call)
    pool.shutdown(wait=False)
    while not concurrent.futures.wait([outcome], WATCH_SECONDS).done:
        check()
    return outcome


def gather(client: Client, futures: list[Any], advance: Callable[[], None] = lambda: None) -> list[Any]:
    """The results of futures, or a prompt error when the cluster cannot deliver them."""
    watchdog = Watchdog(client)

    def check() -> None:
        advance()
        check_workers(client, watchdog.workers())

    with waiting():
        outcome = watched_call(partial(client.gather, futures), check)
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


class Watchdog:
    """Raises once a cluster has been unable to run tasks for `coltile.worker-timeout`, and no worker is coming."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._chosen_timeout = parse_timedelta(dask.config.get("coltile.worker-timeout", None))
        self.timeout = _TIMEOUT_SECONDS if self._chosen_timeout is None else self._chosen_timeout
        self._last_seen = time.monotonic()
        self._demand: Any = None
        self._has_warned = False

    def workers(self) -> Mapping[str, Any]:
        if self._client.status != "running":
            raise ClusterError(f"the connection to the scheduler is {self._client.status}")
        workers = self._ask_scheduler()
        if not workers and self._demand is None:
            # An adaptive cluster starts a worker only for a task that waits, and tasks cannot be sized without one.
            self._demand = self._client.submit(int, key=f"coltile-wait-{uuid.uuid4().hex}")
        if (problem := _standstill(workers)) is None:
            self._last_seen = time.monotonic()
        elif (waited := time.monotonic() - self._last_seen) > self.timeout:
            if waited > (patience := self.timeout if workers else self._patience_without_workers()):
                raise ClusterError(Message(f"for {patience:g} s, ", problem))
            if not self._has_warned:
                self._has_warned = True
                warn(f"the cluster has had no worker for {self.timeout:g} s: the job is waiting for one to start")
        return workers

    def _patience_without_workers(self) -> float:
        if (cluster := self._client.cluster) is None:
            # The scheduler does not know whether something scales it.
            return _UNKNOWN_CLUSTER_SECONDS if self._chosen_timeout is None else self.timeout
        # Workers that have come and gone stay in the plan.
        is_starting = getattr(cluster, "plan", None) and not _known.get(self._client)
        return math.inf if is_starting or adapts(cluster) else self.timeout

    def _ask_scheduler(self) -> Mapping[str, Any]:
        # `scheduler_info` answers from a cache, which a timer overwrites with a list of no workers.
        if (scheduler := self._client.scheduler) is not None:
            with suppress(OSError):
                return dict(self._client.sync(scheduler.identity, n_workers=-1)["workers"])
        raise ClusterError("the connection to the scheduler is lost")


def _standstill(workers: Mapping[str, Any]) -> str | None:
    """Why no task can go on, if that is so."""
    if not workers:
        wait = Remedy("wait", wording="wait for them with client.wait_for_workers()")
        return Message("the cluster has had no worker: start some, or ", wait, _SLOW_START)
    counts = {address: worker["metrics"].get("task_counts", {}) for address, worker in workers.items()}
    # A worker that is still at a task, paused or not, may free memory when that ends.
    if any(count.get("executing") or count.get("long-running") for count in counts.values()):
        return None
    paused = [address for address, worker in workers.items() if worker.get("status") == "paused"]
    remedy = Message("for lack of memory: raise the workers' memory limit or lower ", argument("memory"))
    if len(paused) == len(workers):
        return Message("every worker has been paused ", remedy)
    # Dask does not take its last tasks away from a paused worker, however idle the others are.
    stuck = [address for address in paused if counts[address].get("ready") or counts[address].get("waiting")]
    return Message(f"worker {stuck[0]} has kept tasks waiting while paused ", remedy) if stuck else None


def _make_probe() -> Callable[[str], tuple[str, int | None, str | None, int]]:
    """The probe gives a process's version of coltile, GPU memory, reason not to use the device, and cores."""

    # A nested function is pickled whole, so it can run where coltile is missing.
    def probe(device: str) -> tuple[str, int | None, str | None, int]:
        import importlib.util

        if importlib.util.find_spec("coltile") is None:
            return "", None, None, 0
        import coltile

        if coltile.__version__ != expected:
            return coltile.__version__, None, None, 0
        from dask.system import CPU_COUNT

        from coltile.cluster.hooks import register_hooks
        from coltile.devices import gpu_bytes

        register_hooks()
        try:
            return expected, gpu_bytes(device), None, CPU_COUNT
        except coltile.ColtileError as error:
            return expected, None, str(error), CPU_COUNT

    expected = __version__
    return probe


class _Hardware(NamedTuple):
    gpu_bytes: int | None
    cores: int


_known: WeakKeyDictionary[Client, dict[tuple[str, str], _Hardware]] = WeakKeyDictionary()
"""Of the workers that have passed the check, by address and device."""


def check_workers(client: Client, addresses: Collection[str], device: str = "cpu") -> dict[str, _Hardware]:
    """Refuse workers that cannot run a job. Returns what each one has, leaving out any that has just died."""
    known = _known.setdefault(client, {})
    new = [address for address in addresses if (address, device) not in known]
    answers = client.run(_make_probe(), device, workers=new, on_error="return") if new else {}
    for address, answer in answers.items():
        if isinstance(answer, OSError):
            continue
        if isinstance(answer, BaseException):
            raise ClusterError(f"worker {address} cannot load coltile: {answer!r}") from answer
        version, gpu_bytes, device_problem, cores = answer
        _check_version(f"worker {address}", version)
        if device_problem:
            raise DeviceError(f"on worker {address}: {device_problem}")
        known[address, "cpu"] = _Hardware(None, cores)
        known[address, device] = _Hardware(gpu_bytes, cores)
    return {address: known[address, device] for address in addresses if (address, device) in known}


def cluster_resources(client: Client, settings: Settings) -> Resources:
    """Check that every process can run the job, and size tasks by the smallest worker."""
    watchdog, device = Watchdog(client), settings.device
    if not _known.get(client):
        _check_version("the scheduler", client.run_on_scheduler(_make_probe(), "cpu")[0])
    while not (found := check_workers(client, workers := watchdog.workers(), device)):
        if workers and workers.keys() == watchdog.workers().keys():
            raise ClusterError(f"the scheduler cannot reach its workers: {', '.join(workers)}")
        time.sleep(WATCH_SECONDS)
    if device == "auto":
        device = "cuda" if all(each.gpu_bytes for each in found.values()) else "cpu"
    able = [(workers[address], hardware) for address, hardware in found.items()]
    share = min(
        task_share(worker["memory_limit"] or _UNLIMITED_BYTES, hardware.gpu_bytes, worker["nthreads"])
        for worker, hardware in able
    )
    cores_by_host = {worker["host"]: hardware.cores for worker, hardware in able}
    threads = sum(worker["nthreads"] for worker, _ in able)
    return settings.resources(device, threads, share, sum(cores_by_host.values()))


def _check_version(process: str, version: str) -> None:
    if version != __version__:
        has = f"has coltile {version}" if version else "does not have coltile"
        raise ClusterError(f"{process} {has}: install coltile {__version__}, as on the client, and restart it")


def running_workers(client: Client) -> list[str]:
    watchdog = Watchdog(client)
    while not (running := [name for name, w in watchdog.workers().items() if w["status"] == "running"]):
        time.sleep(WATCH_SECONDS)
    return sorted(running)
