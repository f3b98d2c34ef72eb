"""Run tasks that talk to each other, one on each of some workers: all of them at once, or none."""

import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distributed import Client, Future, Lock, wait
from distributed.comm.addressing import get_address_host

from coltile.cluster.client import gather
from coltile.cluster.tasks import stop_if_cancelled
from coltile.cluster.workers import Watchdog
from coltile.errors import ClusterError, ColtileError

Meet = Callable[[Any], Sequence[Any]]
"""Waits until every member has called it, and gives what each passed, in their order. A member calls it once."""
Member = tuple[Callable[[Meet, Any], Any], Any]
"""A task's function, and its last argument, in which Dask puts values in the place of futures."""

_WATCH_SECONDS = 0.25
_GRACE_SECONDS = 2
_LOCK = "coltile-gang"


@dataclass
class _Gate:
    offer: Any
    offers: Sequence[Any] = ()
    opened: threading.Event = field(default_factory=threading.Event)


_gates: dict[str, _Gate] = {}
"""In a worker's process, by task key, what the tasks that have started are waiting on."""


def running_workers(client: Client) -> list[str]:
    watchdog = Watchdog(client)
    while not (running := [name for name, w in watchdog.workers().items() if w["status"] == "running"]):
        time.sleep(_WATCH_SECONDS)
    return sorted(running)


def host_of(address: str) -> str:
    """Where a process of the cluster can be reached by other means than Dask's."""
    return "127.0.0.1" if address.startswith("inproc") else get_address_host(address).strip("[]")


def run_gang(client: Client, name: str, members: Mapping[str, Member], echo: type[Exception]) -> list[Any]:
    """The result of each worker's task. `echo` is what a member raises when it has only lost touch with another."""
    # Two gangs that each got some of the workers would wait for each other.
    with client.as_current(), Lock(_LOCK), ExitStack() as stack:
        futures: dict[str, Future[Any]] = {}
        stack.callback(_cancel, client, futures)
        for worker, (function, inputs) in members.items():
            key = f"coltile-{name}-{uuid.uuid4().hex}"
            # As a partial, so that Dask does not search the plans and parameters for keys.
            task = partial(function, partial(_meet, key))
            futures[worker] = client.submit(task, inputs, key=key, workers=[worker], priority=100)
        _watch(client, futures, echo)
        return gather(client, list(futures.values()))


def _cancel(client: Client, futures: Mapping[str, "Future[Any]"]) -> None:
    if client.status == "running":
        with suppress(OSError):
            client.cancel(list(futures.values()))


def _meet(key: str, offer: Any) -> Sequence[Any]:
    _gates[key] = gate = _Gate(offer)
    try:
        while not gate.opened.wait(_WATCH_SECONDS):
            stop_if_cancelled()
    finally:
        del _gates[key]
    return gate.offers


def _offered(keys: Mapping[str, str], dask_worker: Any) -> dict[str, Any]:
    gate = _gates.get(keys[dask_worker.address])
    return {} if gate is None else {"offer": gate.offer}


def _open_gate(keys: Mapping[str, str], offers: Sequence[Any], dask_worker: Any) -> None:
    gate = _gates[keys[dask_worker.address]]
    gate.offers = offers
    gate.opened.set()


def _let_go(client: Client, keys: Mapping[str, Any]) -> bool:
    """Open the gates if every worker's task has reached its own. A worker that is lost gives no answer."""
    try:
        answers = client.run(_offered, keys, workers=list(keys), on_error="return")
    except (KeyError, OSError):
        return False
    if ready := all(isinstance(answers.get(worker), dict) and answers[worker] for worker in keys):
        offers = [answers[worker]["offer"] for worker in keys]
        client.run(_open_gate, keys, offers, workers=list(keys), on_error="ignore")
    return ready


def _watch(client: Client, futures: Mapping[str, "Future[Any]"], echo: type[Exception]) -> None:
    """Start the tasks together and wait for them. Raises as soon as one has failed or cannot finish."""
    watchdog = Watchdog(client)
    last_able, going = time.monotonic(), False
    while True:
        going = going or _let_go(client, {worker: future.key for worker, future in futures.items()})
        _wait(list(futures.values()), _WATCH_SECONDS if going else _WATCH_SECONDS / 5)
        if failed := any(future.status in ("error", "cancelled") for future in futures.values()):
            # The first to report may only have noticed another's failure.
            _wait(list(futures.values()), _GRACE_SECONDS if going else 0)
        workers = watchdog.workers()
        pending = [worker for worker, future in futures.items() if future.status != "finished"]
        if lost := [worker for worker in pending if worker not in workers]:
            raise ClusterError(f"worker {lost[0]} left during training: look in its log, and train again")
        if failed:
            _raise_cause(list(futures.values()), echo)
        if not pending:
            return
        stuck = [
            worker
            for worker in pending
            if workers[worker]["status"] == "paused"
            and not workers[worker]["metrics"]["task_counts"].get("executing")
        ]
        if not stuck:
            last_able = time.monotonic()
        elif time.monotonic() - last_able > watchdog.timeout:
            raise ClusterError(f"worker {stuck[0]} is paused for lack of memory, so training cannot start")


def _wait(futures: "list[Future[Any]]", seconds: float) -> None:
    with suppress(TimeoutError, CancelledError):
        wait(futures, seconds)


def _raise_cause(futures: "list[Future[Any]]", echo: type[Exception]) -> None:
    """Raise the error that is least likely to be an echo of another."""
    errors = [future.exception() for future in futures if future.status == "error"]
    if not errors:
        raise ClusterError("the training was cancelled, or data that it needs has left the cluster")
    raise min(errors, key=lambda e: (isinstance(e, echo), not isinstance(e, ColtileError)))
