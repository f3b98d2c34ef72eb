"""Ask a cluster's processes what they have, and notice when none of them can work."""

import math
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import dask
from dask.utils import parse_timedelta
from distributed import Client

from coltile.cluster.internals import adapts
from coltile.cluster.settings import Settings, task_share
from coltile.errors import ClusterError, DeviceError, warn
from coltile.errors.remedies import Message, Remedy, argument
from coltile.plan.schedule import Resources
from coltile.version import __version__

_POLL_SECONDS = 0.2
_SLOW_START = "; if it adapts slowly, raise coltile.worker-timeout in Dask's configuration"
_TIMEOUT_SECONDS = 15
_UNKNOWN_CLUSTER_SECONDS = 600
_UNLIMITED_BYTES = 16 << 30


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


_known: WeakKeyDictionary[Client, dict[tuple[str, str], int | None]] = WeakKeyDictionary()
"""The GPU memory of the workers that have passed the check, by address and device."""
_cores: WeakKeyDictionary[Client, dict[str, int]] = WeakKeyDictionary()


def check_workers(client: Client, addresses: Collection[str], device: str = "cpu") -> dict[str, int | None]:
    """Refuse workers that cannot run a job. Returns each one's GPU memory, leaving out any that has just died."""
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
        _cores.setdefault(client, {})[address] = cores
        known.update({(address, "cpu"): None, (address, device): gpu_bytes})
    return {address: known[address, device] for address in addresses if (address, device) in known}


def cluster_resources(client: Client, settings: Settings) -> Resources:
    """Check that every process can run the job, and size tasks by the smallest worker."""
    watchdog, device = Watchdog(client), settings.device
    if not _known.get(client):
        _check_version("the scheduler", client.run_on_scheduler(_make_probe(), "cpu")[0])
    while not (gpus := check_workers(client, workers := watchdog.workers(), device)):
        if workers and workers.keys() == watchdog.workers().keys():
            raise ClusterError(f"the scheduler cannot reach its workers: {', '.join(workers)}")
        time.sleep(_POLL_SECONDS)
    if device == "auto":
        device = "cuda" if all(gpus.values()) else "cpu"
    share = min(
        task_share(workers[address]["memory_limit"] or _UNLIMITED_BYTES, gpu_bytes, workers[address]["nthreads"])
        for address, gpu_bytes in gpus.items()
    )
    cores_by_host = {workers[address]["host"]: _cores[client][address] for address in gpus}
    threads = sum(workers[address]["nthreads"] for address in gpus)
    return settings.resources(device, threads, share, sum(cores_by_host.values()))


def _check_version(process: str, version: str) -> None:
    if version != __version__:
        has = f"has coltile {version}" if version else "does not have coltile"
        raise ClusterError(f"{process} {has}: install coltile {__version__}, as on the client, and restart it")
