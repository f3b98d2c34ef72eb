"""Train XGBoost across a cluster: one task on each worker, which streams that worker's partitions."""

import asyncio
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from dask.system import CPU_COUNT
from distributed import Client, get_worker

from coltile.cluster.gangs import Meet, host_of
from coltile.cluster.graphs import stop_if_cancelled
from coltile.errors import ClusterError
from coltile.interop.xgboost import XGBoost
from coltile.interop.xgboost.matrix import Builder, xgb
from coltile.interop.xgboost.parameters import needs_whole_evals
from coltile.models.file import Trained
from coltile.training.placement import share_out, train_together
from coltile.training.rows import Reading
from coltile.training.task import Task

_trackers: dict[str, Any] = {}
"""In the scheduler's process, the trackers of the trainings that are running."""


def train_on_cluster(
    client: Client, workers: Sequence[str], training: XGBoost, builder: Builder, task: Task
) -> Trained:
    whole_evals = needs_whole_evals(training.params, training.options, task.inputs)
    shares = share_out(client, task, workers, builder.footprint(task.outputs), whole_evals)
    with _tracker(client, training.tracker_host, len(shares)) as address:
        train = partial(_train, training, builder, address)
        return train_together(client, "xgboost", task, shares, train, xgb.core.XGBoostError)


class _Pulse(xgb.callback.TrainingCallback):  # type: ignore[misc]
    """Ends the training of a task that has been cancelled."""

    def before_iteration(self, *_: object) -> bool:
        stop_if_cancelled()
        return False


def _train(
    training: XGBoost,
    builder: Builder,
    address: Mapping[str, Any] | None,
    rank: int,
    meet: Meet,
    train: Reading,
    evals: Mapping[str, Reading],
) -> Trained | None:
    # Nothing can free a thread that waits in XGBoost for a peer that never comes, so the wait is here.
    meet(None)
    options = {**training.options, "callbacks": [*(training.options.get("callbacks") or ()), _Pulse()]}
    builder = replace(builder, threads=builder.threads or get_worker().state.nthreads)
    own_id = {"dmlc_task_id": f"{rank:06d}"}
    joined = nullcontext() if address is None else xgb.collective.CommunicatorContext(**address, **own_id)
    # Joining comes before reading: from then on, a failure closes this worker's connections and stops the others.
    with _allowed_threads(builder.threads), joined:
        trained = replace(training, options=options).build_and_boost(builder, train, evals)
    return trained if rank == 0 else None


@contextmanager
def _allowed_threads(threads: int | None) -> Iterator[None]:
    """Whatever its `nthread`, XGBoost uses no more threads than OpenMP allows, and Dask has that allow one."""
    xgb.set_config(nthread=int(threads) if threads and int(threads) > 0 else CPU_COUNT)
    try:
        yield
    finally:
        # `config_context` would not put OpenMP's own setting back.
        allowed = os.environ.get("OMP_NUM_THREADS", "")
        xgb.set_config(nthread=int(allowed) if allowed.isdigit() else CPU_COUNT)


@contextmanager
def _tracker(client: Client, host: str | None, workers: int) -> Iterator[dict[str, Any] | None]:
    """Where the workers find each other. It runs beside the scheduler, which all of them can reach."""
    if workers == 1:
        yield None
        return
    name, host = uuid.uuid4().hex, host or host_of(client.scheduler_info()["address"])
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
