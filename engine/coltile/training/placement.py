"""Where an outside trainer runs: the workers that it may use, the rows of each, and whether those fit there."""

import ipaddress
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import TaskRef
from dask.utils import format_bytes
from numpy.typing import NDArray

from coltile.cluster.graphs import stop_if_cancelled
from coltile.cluster.surroundings import enclosing_worker, spare_bytes
from coltile.columns.batch import Batch
from coltile.columns.concat import check_same_rows
from coltile.columns.streams import clip
from coltile.dataset import query_of
from coltile.devices import backend_for
from coltile.errors import BudgetError, Message, Remedy, warn
from coltile.jobs.hold import Hold
from coltile.models.file import Trained
from coltile.plan.partition import Partition, Piece, Work
from coltile.plan.sources.memory import ArrowSource, FrameSource, MatrixSource
from coltile.training.rows import Reading, Rows
from coltile.training.task import Task

_KILLED_AT = 0.95
"""The share of its limit at which Dask ends a worker."""
_ENCRYPTED = ("tls://", "wss://")
_OPEN_PORTS = Message(" (", Remedy("open_ports", True), " allows that)")


class Footprint(NamedTuple):
    """What a trainer takes of the host's memory at its peak. The figures are fitted to measured peaks."""

    trainer: str
    train_row_bytes: float
    eval_row_bytes: float
    index_bytes: int = 0
    """If any value of a set is missing, what each present one takes in place of a byte."""
    remedy: str = "take fewer rows or features, or give it more memory"


class _Holding(NamedTuple):
    """What one process is to hold."""

    process: str
    spare_bytes: int
    rows: Sequence[int]
    """Of the training set, and of each evaluation set."""


def check_fits_here(footprint: Footprint, sets: Sequence[Rows]) -> None:
    here = _Holding("this process", spare_bytes(enclosing_worker(), _KILLED_AT), [rows.count for rows in sets])
    _check_fits(footprint, sets, [here])


def _check_fits(footprint: Footprint, sets: Sequence[Rows], holdings: Sequence[_Holding]) -> None:
    """The first of `sets` is trained on. Their features are read only if the missing values decide the matter."""
    row_bytes = np.array([footprint.train_row_bytes] + [footprint.eval_row_bytes] * (len(sets) - 1))
    features = len(sets[0].ds.bins or ())

    @cache
    def index_row_bytes() -> list[float]:
        present = [_present_values(rows) for rows in sets]
        return [max(footprint.index_bytes * each - features, 0) if each < features else 0 for each in present]

    for process, spare, rows in holdings:
        needed = row_bytes @ rows
        if needed <= spare < needed + sum(rows) * features * (footprint.index_bytes - 1):
            needed += np.dot(index_row_bytes(), rows)
        if needed > spare:
            raise BudgetError(
                f"{footprint.trainer} needs about {format_bytes(int(needed))} for the {sum(rows):,} rows of "
                f"{process}, which has {format_bytes(spare)} to spare: {footprint.remedy}"
            )


def _present_values(rows: Rows) -> float:
    """How many features of an average row are not missing."""
    histogram = rows.ds.histogram()
    return sum(1 - int(histogram[name].counts[0]) / rows.count for name in rows.ds.bins or ())


@dataclass
class Share:
    """The partitions of one Dataset that one worker reads, without their inputs, which Dask has to see."""

    work: Work
    pieces: list[tuple[Piece, range]] = field(default_factory=list)
    """Each with the rows, of those that come out of it, that are this worker's."""
    queries: NDArray[np.int64] | None = None

    @property
    def rows(self) -> int:
        return sum(len(own) for _, own in self.pieces)

    def reading(self, inputs: Sequence[Sequence[Any]]) -> Reading:
        return Reading(partial(self._batches, inputs), self.rows, self.queries)

    def _batches(self, inputs: Sequence[Sequence[Any]]) -> Iterator[Batch]:
        for (piece, own), values in zip(self.pieces, inputs, strict=True):
            yield from clip(Partition(self.work, piece, values, stop_if_cancelled).batches(), 0, own)


_Assigned = dict[str, tuple[Share, list[Sequence[Any]]]]
"""For each worker, its share, and for each of those partitions the futures of the batches that it reads."""
Shares = dict[str, tuple[list[Share], list[Any]]]
"""For each worker that takes part, its shares of a task's sets, and the futures that each of those reads."""


def share_out(client: Any, task: Task, workers: Sequence[str], footprint: Footprint, whole_evals: bool) -> Shares:
    """With `whole_evals`, every worker has all rows of the evaluation sets."""
    # A worker without training rows stays out, since the others would wait for it at every step.
    by_set = [{worker: own for worker, own in _assign(client, task.train, workers).items() if own[0].rows}]
    workers = list(by_set[0])
    for rows in task.evals.values():
        own = _assign(client, rows, workers[:1] if whole_evals else workers)
        by_set.append(dict.fromkeys(workers, own[workers[0]]) if whole_evals else own)
    shares = {worker: [each[worker][0] for each in by_set] for worker in workers}
    # A worker that gives no answer fails later, with a better error.
    spare = client.run(_spare_bytes, footprint.trainer, workers=workers, on_error="ignore")
    holdings = [_Holding(f"worker {each}", spare[each], [share.rows for share in shares[each]]) for each in spare]
    _check_fits(footprint, task.sets, holdings)
    return {worker: (shares[worker], [each[worker][1] for each in by_set]) for worker in workers}


def train_together(
    client: Any, name: str, task: Task, shares: Shares, train: Callable[..., Trained | None], echo: type[Exception]
) -> Trained:
    """Each worker calls `train` with its rank, its `Meet`, its training rows and its evaluation sets by name.

    One of them returns the model. `echo` is as in `run_gang`.
    """
    from coltile.cluster.gangs import run_gang

    members = {
        worker: (partial(_take_part, train, rank, own, list(task.evals)), futures)
        for rank, (worker, (own, futures)) in enumerate(shares.items())
    }
    trained: Trained = next(filter(None, run_gang(client, name, members, echo)))
    return trained


def _take_part(
    train: Callable[..., Any], rank: int, shares: Sequence[Share], names: Sequence[str], meet: Any, held: Any
) -> Any:
    # A worker that cannot use its device fails now, before any other waits for it.
    backend_for(shares[0].work.device)
    rows, *evals = (share.reading(inputs) for share, inputs in zip(shares, held, strict=True))
    return train(rank, meet, rows, dict(zip(names, evals, strict=True)))


def _spare_bytes(trainer: str, dask_worker: Any) -> int:
    """Once the trainer's library has taken its part."""
    import_module(f"coltile.interop.{trainer.lower()}")
    return spare_bytes(dask_worker, _KILLED_AT)


def _assign(client: Any, rows: Rows, workers: Sequence[str]) -> _Assigned:
    """Give every row to one worker, and all rows of a query to the same one."""
    ds = rows.ds
    if any(
        isinstance(origin, ArrowSource | FrameSource | MatrixSource) for origin in query_of(ds).plan.source.origins
    ):
        # Their raw rows would stay on the workers for as long as the training lasts. Codes are smaller.
        ds = ds.persist()
    runner = query_of(ds).runner()
    schedule = Hold().schedule(runner)
    partitions, counts = schedule.partitions(), runner.count_each(schedule)
    check_same_rows([sum(counts), rows.count])
    assigned: _Assigned = {worker: (Share(partitions[0].work), []) for worker in workers}
    if rows.queries is None:
        parts = _whole_partitions(client, partitions, counts, workers)
    else:
        queries = dict(zip(workers, _even_runs(rows.queries.sizes, len(workers)), strict=True))
        parts = _consecutive_rows(partitions, counts, {worker: int(own.sum()) for worker, own in queries.items()})
        for worker, own in queries.items():
            assigned[worker][0].queries = own
    for worker, partition, span in parts:
        share, inputs = assigned[worker]
        share.pieces.append((partition.piece, span))
        inputs.append(partition.inputs)
    return assigned


_Part = tuple[str, Partition, range]


def _whole_partitions(
    client: Any, partitions: Sequence[Partition], counts: Sequence[int], workers: Sequence[str]
) -> Iterator[_Part]:
    """Each partition that has rows goes to the worker that holds it, or else to the one with the fewest rows."""
    load = Counter[str]()
    for partition, count in zip(partitions, counts, strict=True):
        if not count:
            continue
        futures = [handle for handle in partition.inputs if isinstance(handle, TaskRef)]
        holders = {holder for held in client.who_has(futures).values() for holder in held} if futures else set()
        worker = min([each for each in workers if each in holders] or workers, key=load.__getitem__)
        load[worker] += count
        yield worker, partition, range(count)


def _even_runs(queries: NDArray[np.int64], count: int) -> list[NDArray[np.int64]]:
    """`count` runs of whole queries, with near-equal rows."""
    ends = np.cumsum(queries)
    return np.split(queries, np.searchsorted(ends - queries // 2, ends[-1] * np.arange(1, count) // count, "right"))


def _consecutive_rows(
    partitions: Sequence[Partition], counts: Sequence[int], rows: dict[str, int]
) -> Iterator[_Part]:
    """Each worker in turn takes its number of rows. A partition on the border of two is read by both."""
    wanted = dict(rows)
    for partition, count in zip(partitions, counts, strict=True):
        start = 0
        while start < count:
            worker = next(worker for worker, left in wanted.items() if left)
            taken = min(wanted[worker], count - start)
            yield worker, partition, range(start, start + taken)
            start, wanted[worker] = start + taken, wanted[worker] - taken


def training_workers(
    client: Any, trainer: str, hindrance: str | None, open_ports: bool, listens_everywhere: bool = False
) -> list[str]:
    """The workers to train on. None at all if this process has to train, which is then said.

    `hindrance` names something of the training that the trainer gets wrong across workers.
    """
    if client is None:
        return []
    from coltile.cluster.client import running_workers

    if len(workers := running_workers(client)) == 1:
        return workers
    if hindrance is not None:
        reason: str | None = f"it would get {hindrance} wrong"
    else:
        reason = None if open_ports else _shut_door(workers, listens_everywhere)
    if reason is None:
        return workers
    warn(Message(f"{trainer} trains in this process, since across the workers ", reason))
    return []


def _shut_door(workers: Sequence[str], listens_everywhere: bool) -> str | None:
    """What the trainer would do that the cluster was set up not to do, if anything."""
    if any(address.startswith(_ENCRYPTED) for address in workers):
        return Message("its traffic would go round the cluster's TLS", _OPEN_PORTS)
    if listens_everywhere and any(map(_is_loopback, workers)):
        return Message("it would listen on every interface, where the cluster keeps to loopback", _OPEN_PORTS)
    return None


def _is_loopback(address: str) -> bool:
    from coltile.cluster.gangs import host_of

    with suppress(ValueError):
        return ipaddress.ip_address(host_of(address)).is_loopback
    return host_of(address) == "localhost"
