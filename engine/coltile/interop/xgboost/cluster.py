"""Train XGBoost across a cluster: one task on each worker, which streams that worker's partitions."""

import asyncio
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from distributed import Client, Future, Lock, get_worker, wait
from distributed.comm.addressing import get_address_host

from coltile.cluster.client import gather
from coltile.cluster.tasks import stop_if_cancelled
from coltile.cluster.workers import Watchdog
from coltile.dataset import Dataset
from coltile.errors import ClusterError, ColtileError
from coltile.interop.xgboost.matrix import xgb
from coltile.interop.xgboost.shares import Dealt, Share, deal
from coltile.interop.xgboost.training import Outcome, Training
from coltile.kernels import backend_for

_WATCH_SECONDS = 0.25
_GRACE_SECONDS = 2
_LOCK = "coltile-xgboost"

_gates: dict[str, threading.Event] = {}
"""In a worker's process, by task key, what the tasks that have started are waiting on."""
_trackers: dict[str, Any] = {}
"""In the scheduler's process, the trackers of the trainings that are running."""


def train_on_cluster(
    client: Client, training: Training, ds: Dataset, evals: Mapping[str, Dataset], tracker_host: str | None
) -> Outcome:
    sets = {"the training set": ds} | {f"evaluation set {name!r}": each for name, each in evals.items()}
    workers, dealt = _running_workers(client), list[Dealt]()
    for what, each in sets.items():
        dealt.append(deal(client, each, workers, what))
        # A worker without training rows stays out, since the others would wait for it at every step.
        workers = [worker for worker in workers if dealt[0][worker][0].pieces]
    # Two trainings that each got some of the workers would wait for each other.
    with Lock(_LOCK), _tracker(client, tracker_host, len(workers)) as address, ExitStack() as stack:
        futures: dict[str, Future[Any]] = {}
        stack.callback(_cancel, client, futures)
        for rank, worker in enumerate(workers):
            shares, inputs = zip(*(each[worker] for each in dealt), strict=True)
            group = None if address is None else {**address, "dmlc_task_id": f"{rank:06d}"}
            key = f"coltile-xgboost-{uuid.uuid4().hex}"
            # As a partial, so that Dask does not search the plans and parameters for keys.
            task = partial(_train, key, training, shares, list(evals), group, rank == 0)
            futures[worker] = client.submit(task, list(inputs), key=key, workers=[worker], priority=100)
        _watch(client, futures)
        outcome: Outcome = gather(client, list(futures.values()))[0]
        return outcome


def _cancel(client: Client, futures: Mapping[str, "Future[Any]"]) -> None:
    if client.status == "running":
        with suppress(OSError):
            client.cancel(list(futures.values()))


def _running_workers(client: Client) -> list[str]:
    watchdog = Watchdog(client)
    while not (running := [name for name, w in watchdog.workers().items() if w["status"] == "running"]):
        time.sleep(_WATCH_SECONDS)
    return sorted(running)


class _Pulse(xgb.callback.TrainingCallback):  # type: ignore[misc]
    """Ends the training of a task that has been cancelled."""

    def before_iteration(self, *_: object) -> bool:
        stop_if_cancelled()
        return False


def _train(
    key: str,
    training: Training,
    shares: Sequence[Share],
    names: Sequence[str],
    group: Mapping[str, Any] | None,
    reports: bool,
    inputs: Sequence[Sequence[Any]],
) -> Outcome | None:
    # A worker that cannot use its device fails now, before any other waits for it.
    backend_for(shares[0].work.device)
    # Nothing can free a thread that waits in XGBoost for a peer that never comes, so the wait is here.
    _gates[key] = gate = threading.Event()
    try:
        while not gate.wait(_WATCH_SECONDS):
            stop_if_cancelled()
    finally:
        del _gates[key]
    options = {**training.options, "callbacks": [*(training.options.get("callbacks") or ()), _Pulse()]}
    # Joining comes before reading: from then on, a failure closes this worker's connections and stops the others.
    with nullcontext() if group is None else xgb.collective.CommunicatorContext(**group):
        recipe = replace(training.recipe, threads=training.recipe.threads or get_worker().state.nthreads)
        read, *evals = (partial(share.read, own) for share, own in zip(shares, inputs, strict=True))
        outcome = replace(training, recipe=recipe, options=options).run(read, dict(zip(names, evals, strict=True)))
    return outcome if reports else None


def _has_started(keys: Mapping[str, str], dask_worker: Any) -> bool:
    return keys[dask_worker.address] in _gates


def _open_gate(keys: Mapping[str, str], dask_worker: Any) -> None:
    _gates[keys[dask_worker.address]].set()


def _let_go(client: Client, keys: Mapping[str, Any]) -> bool:
    """Open the gates if every worker's task has reached its own. A worker that is lost gives no answer."""
    try:
        answers = client.run(_has_started, keys, workers=list(keys), on_error="return")
    except (KeyError, OSError):
        return False
    if ready := all(answers.get(worker) is True for worker in keys):
        client.run(_open_gate, keys, workers=list(keys), on_error="ignore")
    return ready


def _watch(client: Client, futures: Mapping[str, "Future[Any]"]) -> None:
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
            _raise_cause(list(futures.values()))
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


def _raise_cause(futures: "list[Future[Any]]") -> None:
    """Raise the error that is least likely to be an echo of another: XGBoost's own come last."""
    errors = [future.exception() for future in futures if future.status == "error"]
    if not errors:
        raise ClusterError("the training was cancelled, or data that it needs has left the cluster")
    raise min(errors, key=lambda e: (not isinstance(e, ColtileError), isinstance(e, xgb.core.XGBoostError)))


def _scheduler_host(client: Client) -> str:
    address = client.scheduler_info()["address"]
    return "127.0.0.1" if address.startswith("inproc") else get_address_host(address).strip("[]")


@contextmanager
def _tracker(client: Client, host: str | None, workers: int) -> Iterator[dict[str, Any] | None]:
    """Where the workers find each other. It runs beside the scheduler, which all of them can reach."""
    if workers == 1:
        yield None
        return
    name, host = uuid.uuid4().hex, host or _scheduler_host(client)
    try:
        address = client.run_on_scheduler(_start_tracker, name, host, workers)
    except (OSError, xgb.core.XGBoostError) as error:
        raise ClusterError(
            f"XGBoost's tracker cannot listen at {host!r}: pass an address of the scheduler's host as tracker_host"
        ) from error
    try:
        yield address
    finally:
        if client.status == "running":
            with suppress(OSError):
                client.run_on_scheduler(_stop_tracker, name)


def _start_tracker(name: str, host: str, workers: int) -> dict[str, Any]:
    tracker = xgb.tracker.RabitTracker(workers, host, sortby="task")
    tracker.start()
    _trackers[name] = tracker
    return dict(tracker.worker_args())


async def _stop_tracker(name: str) -> None:
    # Freeing reports a training that was cut short, which the client knows already.
    with suppress(xgb.core.XGBoostError):
        await asyncio.to_thread(_trackers.pop(name).free)
