"""Train LightGBM across a cluster: one task on each worker, with a Dataset of that worker's partitions."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client, get_worker

from coltile.cluster.gangs import Meet, run_gang, running_workers
from coltile.cluster.mesh import LostPeerError, Mesh, joined_mesh
from coltile.cluster.tasks import stop_if_cancelled
from coltile.errors import warn
from coltile.interop.lightgbm.network import Network, joined_network
from coltile.interop.lightgbm.parameters import objective_of, setting
from coltile.interop.lightgbm.start import common_start
from coltile.interop.lightgbm.training import Training
from coltile.interop.lightgbm.trees import with_bias
from coltile.interop.training.shares import Share, deal
from coltile.interop.training.task import Outcome, Task

_QUANTILES = (
    "regression_l1",
    "l1",
    "mean_absolute_error",
    "mae",
    "quantile",
    "mape",
    "mean_absolute_percentage_error",
)


def train_on_cluster(client: Client, training: Training, task: Task) -> Outcome:
    # LightGBM cannot build a Dataset without rows, so a worker that has none stays out.
    dealt = {
        worker: own for worker, own in deal(client, task.train, running_workers(client)).items() if own[0].rows
    }
    if len(dealt) > 1 and (objective := objective_of(training.params).name) in _QUANTILES:
        warn(
            f"across workers, objective={objective!r} gives a leaf the mean of each worker's own quantile, "
            "which is off where their rows differ: leave out tree_learner to train in this process"
        )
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
    train_set, valid_sets = training.build(train, dict(zip(names, evals, strict=True)))
    with joined_mesh(*place, meet) as mesh, joined_network(mesh) as network:
        pulses = [_Pulse(mesh, network, before) for before in (True, False)]
        options = {**training.options, "callbacks": [*(training.options.get("callbacks") or ()), *pulses]}
        training = replace(training, params=_own_params(training.params, mesh), options=options)
        if (start := common_start(training.params, train_set, mesh)) is not None:
            for built in (train_set, *valid_sets.values()):
                built.set_init_score(np.full(built.num_data(), start))
        try:
            trained, history = training.boost(train_set, valid_sets)
        except _Outvoted:
            return None
        network.check()
        mesh.all_agree(False)
    return Outcome(trained if start is None else replace(trained, text=with_bias(trained.text, start)), history)


def _own_params(params: Mapping[str, Any], mesh: Mesh) -> dict[str, Any]:
    own = {**params, "num_machines": mesh.size}
    if int(setting(params, "num_threads", 0)) <= 0:
        own["num_threads"] = get_worker().state.nthreads
    if int(setting(params, "min_data_in_leaf", 1)) < 1:
        # Across workers LightGBM only estimates a leaf's rows, and fails on an estimate of none.
        own["min_data_in_leaf"] = 1
    return own
