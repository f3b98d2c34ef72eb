"""Train LightGBM across a cluster: one task on each worker, with a Dataset of that worker's partitions.

LightGBM's own sockets listen on every interface, and spin for ever on a connection that a peer has closed. Its
C API takes two functions in their place, which carry its collective operations over a Mesh.
"""

import ctypes
import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_int32, c_void_p
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client, get_worker

from coltile.cluster.gangs import LostPeerError, Meet, Mesh, joined_mesh
from coltile.cluster.graphs import stop_if_cancelled
from coltile.interop.lightgbm import LightGBM
from coltile.interop.lightgbm.container import LIBRARY, footprint
from coltile.interop.lightgbm.parameters import is_on, objective_of, setting
from coltile.models.file import Trained
from coltile.models.formats.lightgbm import Text, fields_of, with_fields
from coltile.training.inputs import Inputs
from coltile.training.placement import share_out, train_together
from coltile.training.rows import Reading
from coltile.training.task import Task

_Sizes = POINTER(c_int32)
_Reduce = CFUNCTYPE(None, c_void_p, c_void_p, c_int32, c_int32)
_ReduceScatter = CFUNCTYPE(
    None, c_void_p, c_int32, c_int32, _Sizes, _Sizes, c_int32, c_void_p, c_int32, POINTER(_Reduce)
)
_Allgather = CFUNCTYPE(None, c_void_p, c_int32, _Sizes, _Sizes, c_int32, c_void_p, c_int32)
_LINKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("regression", "huber", "fair"), lambda mean: mean),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), np.log),
    "cross_entropy": lambda mean: np.log(mean / (1 - mean)),
    "cross_entropy_lambda": lambda mean: np.log(np.expm1(mean)),
}
"""The objectives that begin at a function of the mean label. Classifiers count all workers' rows by themselves."""
_VALUES = ("leaf_value", "internal_value")


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B") if size else memoryview(bytearray())


def _blocks(address: int, starts: Any, sizes: Any, count: int) -> list[memoryview]:
    whole = _view(address, starts[count - 1] + sizes[count - 1])
    return [whole[start : start + size] for start, size in zip(starts[:count], sizes[:count], strict=True)]


class _Network:
    """An error cannot pass through LightGBM. It is kept, and LightGBM is given empty sums, which end its round."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._failure: BaseException | None = None

    def check(self) -> None:
        """Raise what has gone wrong, after which nothing that LightGBM has computed is of use."""
        if self._failure is not None:
            raise self._failure

    def _trade(self, outgoing: Sequence[memoryview], incoming: Sequence[memoryview]) -> bool:
        if self._failure is None:
            try:
                self._mesh.trade(outgoing, incoming)
            except BaseException as error:
                self._failure = error
        return self._failure is None

    def allgather(self, source: int, size: int, starts: Any, sizes: Any, count: int, target: int, _: int) -> None:
        """Each member's bytes become its block of `target`, which may be `source`."""
        own, blocks = memoryview(bytes(_view(source, size))), _blocks(target, starts, sizes, count)
        if not self._trade([own] * count, blocks):
            for block in blocks:
                block[:] = own if len(block) == size else bytes(len(block))

    def reduce_scatter(
        self,
        source: int,
        _: int,
        item_bytes: int,
        starts: Any,
        sizes: Any,
        count: int,
        target: int,
        __: int,
        add: Any,
    ) -> None:
        """`target` becomes the sum of this member's block of every member's `source`, in the order of ranks."""
        size = sizes[self._mesh.rank]
        parts = [ctypes.create_string_buffer(size) for _ in range(count)]
        if not self._trade(
            _blocks(source, starts, sizes, count), [_view(ctypes.addressof(p), size) for p in parts]
        ):
            ctypes.memset(target, 0, size)
            return
        ctypes.memmove(target, parts[0], size)
        for part in parts[1:]:
            add[0](part, target, item_bytes, size)


@contextmanager
def _joined_network(mesh: Mesh) -> Iterator[_Network]:
    """Within it, the boosters of this thread train together with those of the other members."""
    network = _Network(mesh)
    functions = _ReduceScatter(network.reduce_scatter), _Allgather(network.allgather)
    LIBRARY.LGBM_NetworkInitWithFunctions(mesh.size, mesh.rank, *functions)
    try:
        yield network
    finally:
        LIBRARY.LGBM_NetworkFree()
        network.check()


def train_on_cluster(client: Client, workers: Sequence[str], training: LightGBM, task: Task) -> Trained:
    # LightGBM evaluates each worker's rows alone, so only whole sets give the true metrics.
    shares = share_out(client, task, workers, footprint(task.inputs.bins, task.outputs), whole_evals=True)
    train = partial(_train, training, task.inputs, len(shares), secrets.token_bytes(16))
    trained = train_together(client, "lightgbm", task, shares, train, LostPeerError)
    for callback in training.options.get("callbacks") or ():
        # `record_evaluation` has filled a copy of the caller's dict.
        if isinstance(record := getattr(callback, "eval_result", None), dict):
            record.clear()
            record.update(trained.history)
    return trained


class _Outvoted(Exception):
    """Another worker's callbacks have ended the training, and that worker has the model."""


@dataclass(eq=False)
class _Pulse:
    """A callback that keeps the workers in step before each round, and after it lets no other see a broken one."""

    mesh: Mesh
    network: _Network
    before_iteration: bool
    order: float = -math.inf

    def __call__(self, env: Any) -> None:
        self.network.check()
        stop_if_cancelled()
        if self.before_iteration and not self.mesh.all_agree(True):
            raise _Outvoted


def _train(
    training: LightGBM,
    inputs: Inputs,
    workers: int,
    token: bytes,
    rank: int,
    meet: Meet,
    train: Reading,
    evals: Mapping[str, Reading],
) -> Trained | None:
    # Before joining, since LightGBM would share out the rows of a file once more.
    train_set, valid_sets = training.build(inputs, train, evals)
    with joined_mesh(rank, workers, token, meet) as mesh, _joined_network(mesh) as network:
        pulses = [_Pulse(mesh, network, before) for before in (True, False)]
        options = {**training.options, "callbacks": [*(training.options.get("callbacks") or ()), *pulses]}
        training = replace(training, params=_own_params(training.params, mesh), options=options)
        if (start := _common_start(training.params, train_set, mesh)) is not None:
            for built in (train_set, *valid_sets.values()):
                built.set_init_score(np.full(built.num_data(), start))
        try:
            trained = training.boost(inputs, train_set, valid_sets)
        except _Outvoted:
            return None
        network.check()
        mesh.all_agree(False)
    return trained if start is None else replace(trained, text=_with_bias(trained.text, start))


def _own_params(params: Mapping[str, Any], mesh: Mesh) -> dict[str, Any]:
    own = {**params, "num_machines": mesh.size}
    if int(setting(params, "num_threads", 0)) <= 0:
        own["num_threads"] = get_worker().state.nthreads
    if int(setting(params, "min_data_in_leaf", 1)) < 1:
        # Across workers LightGBM only estimates a leaf's rows, and fails on an estimate of none.
        own["min_data_in_leaf"] = 1
    return own


def _common_start(params: Mapping[str, Any], train_set: Any, mesh: Mesh) -> float | None:
    """Where one process would begin on all the rows, or None to leave it to LightGBM. Every member calls it.

    LightGBM would take the mean of the workers' own starts, however their shares differ.
    """
    link = _LINKS.get(objective_of(params).name)
    if link is None or mesh.size == 1 or train_set.get_init_score() is not None:
        return None
    if not is_on(params, "boost_from_average", True):
        return None
    labels = train_set.get_label().astype(np.float64)
    if is_on(params, "reg_sqrt", False):
        labels = np.sign(labels) * np.sqrt(np.abs(labels))
    weights = np.ones(len(labels)) if train_set.get_weight() is None else train_set.get_weight().astype(np.float64)
    sums = np.frombuffer(mesh.gathered(np.array([labels @ weights, weights.sum()]).tobytes()))
    with np.errstate(all="ignore"):
        start = float(link(sums[0::2].sum() / sums[1::2].sum()))
    return start if np.isfinite(start) else None


def _with_bias(text: str, bias: float) -> str:
    """The model of one output with a constant added, where LightGBM keeps it: in all values of the first tree."""
    head, (first, *others), tail = Text.of(text)
    fields = fields_of(first)
    raised = {name: [float(value) + bias for value in fields[name].split()] for name in _VALUES}
    return str(Text(head, [with_fields(first, **raised), *others], tail))
