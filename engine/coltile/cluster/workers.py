"""Ask a cluster's processes what they have, and notice when none of them can work."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import dask
from dask.utils import parse_timedelta
from distributed import Client

from coltile.cluster.settings import Settings, task_share
from coltile.errors import ClusterError, DeviceError
from coltile.plan.sizing import Resources
from coltile.version import __version__

_POLL_SECONDS = 0.2
_UNLIMITED_BYTES = 16 << 30


class Watchdog:
    """Raises once a cluster has gone without a running worker for `coltile.worker-timeout`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._timeout = parse_timedelta(dask.config.get("coltile.worker-timeout", "15s"))
        self._last_seen = time.monotonic()

    def workers(self) -> Mapping[str, Any]:
        if self._client.status != "running":
            raise ClusterError(f"the connection to the scheduler is {self._client.status}")
        workers: Mapping[str, Any] = self._client.scheduler_info(n_workers=-1)["workers"]
        # A paused worker that is still at a task may free its memory when that ends.
        if any(
            w.get("status") != "paused" or w["metrics"]["task_counts"].get("executing") for w in workers.values()
        ):
            self._last_seen = time.monotonic()
        elif time.monotonic() - self._last_seen > self._timeout:
            problem = (
                "every worker has been paused for lack of memory: raise their memory limit or lower `memory`"
                if workers
                else "the cluster has had no worker: start some, or wait for them with client.wait_for_workers()"
            )
            raise ClusterError(f"for {self._timeout:g} s, {problem}")
        return workers


class _Facts(NamedTuple):
    version: str
    gpu_bytes: int | None
    device_problem: str | None


def _make_probe() -> Callable[[str], tuple[str, int | None, str | None]]:
    # A nested function is pickled whole, so it can run where coltile is missing.
    def probe(device: str) -> tuple[str, int | None, str | None]:
        import importlib.util

        if importlib.util.find_spec("coltile") is None:
            return "", None, None
        import coltile

        if coltile.__version__ != expected:
            return coltile.__version__, None, None
        from coltile.kernels import gpu_bytes

        try:
            return expected, gpu_bytes(device), None
        except coltile.ColtileError as error:
            return expected, None, str(error)

    expected = __version__
    return probe


_known: WeakKeyDictionary[Client, dict[tuple[str, str], _Facts]] = WeakKeyDictionary()


def cluster_resources(client: Client, settings: Settings) -> Resources:
    """Check that every process can run the job, and size tasks by the smallest worker."""
    watchdog, known, device = Watchdog(client), _known.setdefault(client, {}), settings.device
    if not known:
        _check_version("the scheduler", client.run_on_scheduler(_make_probe(), "cpu")[0])
    while True:
        workers = watchdog.workers()
        if new := [address for address in workers if (address, device) not in known]:
            # A worker that has just died gives no answer, and is left out.
            answers = client.run(_make_probe(), device, workers=new, on_error="return")
            for address, answer in answers.items():
                if isinstance(answer, ImportError):
                    raise ClusterError(f"worker {address} cannot import coltile: {answer}")
                if not isinstance(answer, BaseException):
                    known[address, device] = _Facts(*answer)
        if facts := {address: known[address, device] for address in workers if (address, device) in known}:
            break
        if new:
            raise ClusterError(f"no worker could say what it has: {answers}")
        time.sleep(_POLL_SECONDS)
    for address, fact in facts.items():
        _check_version(f"worker {address}", fact.version)
        if fact.device_problem:
            raise DeviceError(f"on worker {address}: {fact.device_problem}")
    if device == "auto":
        device = "cuda" if all(fact.gpu_bytes for fact in facts.values()) else "cpu"
    share = min(
        task_share(
            workers[address]["memory_limit"] or _UNLIMITED_BYTES, fact.gpu_bytes, workers[address]["nthreads"]
        )
        for address, fact in facts.items()
    )
    return settings.resources(device, sum(workers[address]["nthreads"] for address in facts), share)


def _check_version(process: str, version: str) -> None:
    if version != __version__:
        has = f"has coltile {version}" if version else "does not have coltile"
        raise ClusterError(f"{process} {has}: install coltile {__version__}, as on the client, and restart it")
