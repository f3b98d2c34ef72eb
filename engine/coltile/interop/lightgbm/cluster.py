"""Train LightGBM across a cluster: one task on each worker, with a Dataset of that worker's partitions."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client, get_worker

from coltile.cluster.gangs import Meet, run_gang
from coltile.cluster.mesh import LostPeerError, Mesh, joined_mesh
from coltile.cluster.tasks import stop_if_cancelled
from coltile.interop.lightgbm.container import footprint
from coltile.interop.lightgbm.network import Network, joined_network
from coltile.interop.lightgbm.parameters import setting
from coltile.interop.lightgbm.start import common_start, with_bias
from coltile.interop.lightgbm.training import LightGBM
from coltile.training.inputs import Inputs
from coltile.training.shares import Share, share_out
from coltile.training.task import Outcome, Task


def train_on_cluster(client: Client, workers: Sequence[str], training: LightGBM, task: Task) -> Outcome:
    # LightGBM evaluates each worker's rows alone, so only whole sets give the true metrics.
    dealt = share_out(client, task, workers, footprint(task.inputs.bins, task.outputs), whole_evals=True)
    members, token = {}, secrets.token_bytes(16)
    for rank, (worker, (shares, held)) in enumerate(dealt.items()):
        members[worker] = (
            partial(_train, training, task.inputs, shares, list(task.evals), (rank, len(dealt), token)),
            held,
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
    training: LightGBM,
    inputs: Inputs,
    shares: Sequence[Share],
    names: Sequence[str],
    place: tuple[int, int, bytes],
    meet: Meet,
    held: Sequence[Sequence[Any]],
) -> Outcome | None:
    """`place` is this worker's rank, the number of workers and their token."""
    train, *evals = (share.reading(own) for share, own in zip(shares, held, strict=True))
    # Before joining, since LightGBM would share out the rows of a file once more.
    train_set, valid_sets = training.build(inputs, train, dict(zip(names, evals, strict=True)))
    with joined_mesh(*place, meet) as mesh, joined_network(mesh) as network:
        pulses = [_Pulse(mesh, network, before) for before in (True, False)]
        options = {**training.options, "callbacks": [*(training.options.get("callbacks") or ()), *pulses]}
        training = replace(training, params=_own_params(training.params, mesh), options=options)
        if (start := common_start(training.params, train_set, mesh)) is not None:
            for built in (train_set, *valid_sets.values()):
                built.set_init_score(np.full(built.num_data(), start))
        try:
            trained, history = training.boost(inputs, train_set, valid_sets)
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
