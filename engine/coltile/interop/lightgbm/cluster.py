"""Train LightGBM across a cluster: one task on each worker, with a Dataset of that worker's partitions."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distributed import Client, get_worker

from coltile.cluster.gangs import Meet, run_gang, running_workers
from coltile.cluster.mesh import LostPeerError, Mesh, joined_mesh
from coltile.cluster.tasks import stop_if_cancelled
from coltile.interop.lightgbm.network import Network, joined_network
from coltile.interop.lightgbm.parameters import setting
from coltile.interop.lightgbm.training import Training
from coltile.interop.training.shares import Share, deal
from coltile.interop.training.task import Outcome, Task


def train_on_cluster(client: Client, training: Training, task: Task) -> Outcome:
    # LightGBM cannot build a Dataset without rows, so a worker that has none stays out.
    dealt = {
        worker: own for worker, own in deal(client, task.train, running_workers(client)).items() if own[0].rows
    }
    # LightGBM evaluates each worker's rows alone, so only whole sets give the true metrics.
    whole = [deal(client, rows, [min(dealt)])[min(dealt)] for rows in task.evals.values()]
    members, token = {}, secrets.token_bytes(16)
    for rank, (worker, own) in enumerate(dealt.items()):
        shares, inputs = zip(own, *whole, strict=True)
        members[worker] = (
            partial(_train, training, shares, list(task.evals), (rank, len(dealt), token)),
            list(inputs),
        )
    outcome: Outcome = next(filter(None, run_gang(client, "lightgbm", members, LostPeerError)))
    for callback in training.options.get("callbacks") or ():
        # `record_evaluation` has filled a copy of the caller's dict.
        if isinstance(record := getattr(callback, "eval_result", None), dict):
            record.clear()
            record.update(outcome.history)
    return outcome


class _Outvoted(Exception):
    """Another worker's callbacks have ended the training, and that worker has the model."""


@dataclass(eq=False)
class _Pulse:
    """A callback that keeps the workers in step before each round, and after it lets no other see a broken one."""

    mesh: Mesh
    network: Network
    before_iteration: bool

    def __post_init__(self) -> None:
        self.order = -math.inf

    def __call__(self, env: Any) -> None:
        self.network.check()
        stop_if_cancelled()
        if self.before_iteration and not self.mesh.all_agree(True):
            raise _Outvoted


def _train(
    training: Training,
    shares: Sequence[Share],
    names: Sequence[str],
    place: tuple[int, int, bytes],
    meet: Meet,
    inputs: Sequence[Sequence[Any]],
) -> Outcome | None:
    """`place` is this worker's rank, the number of workers and their token."""
    train, *evals = (share.reading(own) for share, own in zip(shares, inputs, strict=True))
    # Before joining, since LightGBM would share out the rows of a file once more.
    containers = training.build(train, dict(zip(names, evals, strict=True)))
    with joined_mesh(*place, meet) as mesh, joined_network(mesh) as network:
        pulses = [_Pulse(mesh, network, before) for before in (True, False)]
        options = {**training.options, "callbacks": [*(training.options.get("callbacks") or ()), *pulses]}
        try:
            outcome = replace(training, params=_own_params(training.params, mesh), options=options).boost(
                *containers
            )
        except _Outvoted:
            return None
        network.check()
        mesh.all_agree(False)
        return outcome


def _own_params(params: Mapping[str, Any], mesh: Mesh) -> dict[str, Any]:
    threads = {} if setting(params, "num_threads") else {"num_threads": get_worker().state.nthreads}
    return {**params, **threads, "num_machines": mesh.size}
