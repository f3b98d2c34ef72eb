"""Load the rows and run the rounds, in this process or on a cluster's workers, and again when a worker is lost."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import methodcaller
from typing import Any, NamedTuple

import dask
import numpy as np
from numpy.typing import NDArray

from coltile.boosting.blocks import row_digests
from coltile.boosting.objectives import Objective
from coltile.boosting.rounds import Booster, Round
from coltile.boosting.shard import (
    LABEL,
    MARGIN,
    OFFSET,
    POSITION,
    STARTS_QUERY,
    TRAINING,
    WEIGHT,
    Setup,
    Shard,
    merged,
)
from coltile.boosting.sizing import Shape, Sizes, size_training
from coltile.cluster.graphs import bar
from coltile.cluster.settings import memory_bytes
from coltile.cluster.surroundings import enclosing_worker, memory_limit, scheduler, scratch_folder, spare_bytes
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.columns.concat import check_same_rows
from coltile.columns.hashing import mix
from coltile.columns.streams import clip
from coltile.dataset import Dataset, query_of
from coltile.devices import backend_for, gpu_bytes
from coltile.errors import ClusterError, LostWorkerError, Message, argument
from coltile.jobs.hold import Hold
from coltile.jobs.runner import Runner
from coltile.limits import MAX_QUERY_ROWS, check_limit
from coltile.models.model import Model
from coltile.models.scorer import Predictor
from coltile.plan import scoring
from coltile.plan.allocator import reusing, trim_all
from coltile.plan.cost import WORD_BYTES, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import Schedule, Sink
from coltile.plan.sizing import size_streaming
from coltile.training.builtin.history import Callback, Checkpoint, History
from coltile.training.inputs import Inputs, require_dataset
from coltile.training.rows import Rows
from coltile.training.task import Task
from tileplan import ceil_div

_READER_SHARE = 3
"""A task that reads the Dataset has at most one part in so many of the memory."""
_MOST_ATTEMPTS = 4
"""In a row, with no round between them."""
_CARD_SHARE = 0.75
_SPILLS_AT = 0.7
"""The share of its limit at which a worker of Dask's takes itself to be short of memory."""


class _Share(NamedTuple):
    """A task's rows."""

    first_position: int
    own: range
    """Among those that come out of its span."""


class Planned(NamedTuple):
    rows: Rows
    runner: Runner
    schedule: Schedule


class Loaded(NamedTuple):
    holds: Sequence[Any]
    """They keep the rows where they are."""
    workers: set[str]
    digest: int
    """Of all that the trainer sees of the rows, if it was asked for."""


@dataclass(frozen=True)
class Load(Sink):
    name = "load"
    returns_rows = False
    inputs: Inputs
    objective: Objective
    wants_digest: bool
    join: Callable[[], Any] | None = None
    """It gives the `address` of the process, and its `state`, which has the shard."""
    number: int = TRAINING
    shares: Mapping[int, _Share] | None = None
    """By the start of the span."""
    query_starts: NDArray[np.int64] | None = None

    def planned(self, rows: Rows, model: Predictor | None) -> Planned:
        """`model` gives the margins to begin from."""
        query = query_of(rows.ds)
        if model is not None:
            # Like the trees that the client collects, it lies outside the budget.
            scorer = replace(model._scorer_for(query.schema, True), model_bytes=0)
            names = [f"{MARGIN} {output}" for output in range(scorer.outputs)]
            query = replace(query, plan=scoring.scored(query.plan, scorer, names))
        runner = query.runner()
        return Planned(rows, runner, self._schedule(runner, rows.queries is not None))

    def run(self, number: int, planned: Planned, join: Callable[[], Any]) -> Loaded:
        rows, runner, schedule = planned
        bounds = list(accumulate(runner.count_each(schedule), initial=0))
        check_same_rows([bounds[-1], rows.count])
        starts = None if rows.queries is None else np.append(0, np.cumsum(rows.queries.sizes))
        shares = _shares(schedule.spans, bounds, starts)
        by_start = {span.start: share for span, share in shares.items()}
        sink = replace(self, join=join, number=number, shares=by_start, query_starts=starts)
        holds, results = runner.executor.keep(sink, schedule.partitions(list(shares)), _summary)
        return Loaded(holds, {worker for worker, _ in results}, sum(digest for _, digest in results) % 2**64)

    def _schedule(self, runner: Runner, has_queries: bool) -> Schedule:
        schedule = size_streaming(runner.plan, runner.names, self, runner.resources)
        if len(schedule.blocks) == 1:
            return schedule
        # Columns that are read apart are joined, so a span is held whole, with the next if a query reaches into it.
        whole = Hold(converted_row_bytes=self._row_bytes).schedule(runner)
        if not has_queries:
            return whole
        halves = (each for span in whole.spans for each in (span[: len(span) // 2], span[len(span) // 2 :]))
        return replace(whole, spans=tuple(filter(None, halves)))

    @property
    def _row_bytes(self) -> int:
        return WORD_BYTES * (3 * len(self.inputs.roles) + 4)

    def cost(self, block: Plan) -> Cost:
        return Cost.of(scratch("labels, weights, offsets and row numbers", self._row_bytes))

    def consume(self, partition: Partition) -> tuple[Any, int]:
        assert self.shares is not None
        assert self.join is not None
        hold, share, digests = self.join(), self.shares[partition.span.start], list[int]()

        def batches() -> Iterator[Batch]:
            position = share.first_position
            for batch in clip(partition.batches(), 0, share.own):
                batch, position = self._for_shard(batch, position), position + batch.rows
                if self.wants_digest:
                    digests.append(self._digest(batch))
                yield batch

        hold.state.shard.add(self.number, batches())
        return hold, sum(digests)

    def _for_shard(self, batch: Batch, position: int) -> Batch:
        """On the host, with the codes and the hidden columns."""
        cpu, targets = backend_for("cpu"), self.inputs.targets(batch, np.float64)
        with batch.backend.activate():
            targets = {role: batch.backend.download(values) for role, values in targets.items()}
        self.objective.check_labels(targets["label"])
        hidden = {LABEL: targets["label"]}
        margins = [name for name in batch.entries if name.startswith(MARGIN)]
        if "weight" in targets:
            hidden[WEIGHT] = targets["weight"]
        if "offset" in targets:
            offsets = np.ascontiguousarray(targets["offset"].reshape(batch.rows, -1).T)
            hidden[OFFSET] = offsets[0]
            if not margins:
                hidden |= {f"{MARGIN} {output}": values for output, values in enumerate(offsets)}
        if self.number == TRAINING and self.objective.params.samples_rows:
            hidden[POSITION] = np.arange(position, position + batch.rows)
        if self.query_starts is not None:
            first, stop = np.searchsorted(self.query_starts, [position, position + batch.rows])
            hidden[STARTS_QUERY] = np.zeros(batch.rows, np.bool_)
            hidden[STARTS_QUERY][self.query_starts[first:stop] - position] = True
        columns = {name: Column.of(cpu, values) for name, values in hidden.items()}
        return batch.only([*self.inputs.bins, *margins]).to_backend(cpu).adding(columns)

    def _digest(self, batch: Batch) -> int:
        """It does not depend on the order of the rows, unless the model does."""
        digests = row_digests([batch], list(self.inputs.bins))
        for name in (LABEL, WEIGHT, OFFSET, POSITION, STARTS_QUERY):
            if name in batch.entries:
                digests = mix(digests, 0) ^ batch.column(name).values.astype(np.float64).view(np.uint64)
        return int(mix(digests, self.number).sum(dtype=np.uint64))


def _summary(result: tuple[Any, int]) -> tuple[str, int]:
    return result[0].address, result[1]


def _shares(spans: Sequence[range], bounds: Sequence[int], query_starts: Any) -> dict[range, _Share]:
    """A task has the queries that begin in its span, and reads on into the next spans for the end of the last.

    `bounds` has the position of the first row that comes out of each span, and then the number of rows.
    """
    cuts = bounds if query_starts is None else query_starts[np.searchsorted(query_starts, bounds)].tolist()
    last_spans = (np.searchsorted(bounds, cuts[1:]) - 1).tolist()
    return {
        range(span.start, spans[last].stop): _Share(start, range(start - first, stop - first))
        for span, last, first, start, stop in zip(spans, last_spans, bounds, cuts, cuts[1:], strict=False)
        if start < stop
    }


def _capacity(dask_worker: Any = None) -> tuple[int, int]:
    """The bytes that this process can spare, and a worker's threads."""
    spare = max(spare_bytes(dask_worker, _SPILLS_AT), memory_limit(dask_worker) // 20)
    return spare, dask_worker.state.nthreads if dask_worker else 1


@dataclass(frozen=True)
class Place:
    """Where a training runs, and what each of its processes has."""

    client: Any
    """None for this process."""
    device: str
    memory: int
    threads: int
    reader_bytes: int
    reading_threads: int
    limits_readers: bool
    """Whether `reader_bytes` is less than the Dataset's own budget."""

    @classmethod
    def of(cls, ds: Dataset, memory: int | str | None, num_threads: int) -> "Place":
        """A cluster is sized by its smallest worker."""
        given, resources = None if memory is None else memory_bytes(memory), query_of(ds).runner(()).resources
        client = scheduler().__self__ if resources.on_workers else None
        if client is None:
            spare, sharers = _capacity(enclosing_worker())
            spare, threads, readers = spare // sharers, resources.threads, 1
        else:
            capacities = client.run(_capacity, on_error="ignore").values()
            spare, threads = (min(each) for each in zip(*capacities or [(resources.budget, 1)], strict=True))
            readers = max([threads for _, threads in capacities], default=1)
        memory, threads = given or spare, num_threads if num_threads > 0 else threads
        # A worker runs a task on each of its threads, whereas this process can run fewer.
        reader_bytes = max(min(resources.budget, memory // max(_READER_SHARE, 2 * readers)), 1)
        reading_threads = max(min(memory * 3 // 4 // reader_bytes, threads, resources.threads), 1)
        limits_readers = reader_bytes < resources.budget
        return cls(client, resources.device, memory, threads, reader_bytes, reading_threads, limits_readers)

    def reading(self, ds: Dataset) -> Dataset:
        """The Dataset, with jobs that run here and keep to the memory."""
        require_dataset(ds, "an evaluation set")
        query, is_local = query_of(ds), self.client is None and not enclosing_worker()
        settings = replace(query.settings, device=self.device, memory=self.reader_bytes, in_process=is_local)
        whole = self.memory if self.limits_readers else None
        settings = replace(settings, most_threads=self.reading_threads, training_bytes=whole)
        return Dataset(replace(query, settings=settings))


class _Site:
    """One process's part. The booster is with the first."""

    def __init__(self, setup: Setup, sizes: Sizes, device: str) -> None:
        folder = scratch_folder() or dask.config.get("temporary-directory", None)
        self.shard = Shard(setup, sizes, backend_for(device), int((gpu_bytes(device) or 0) * _CARD_SHARE), folder)
        self.booster: Booster | None = None
        self._ending = ExitStack()
        self._ending.enter_context(reusing(sizes.working_bytes // sizes.threads))
        self._ending.callback(self.shard.close)

    def seal(self, number: int) -> int:
        """What reading has freed makes way for histograms."""
        rows = self.shard.seal(number)
        trim_all()
        return rows

    def close(self) -> None:
        self.booster = None
        self._ending.close()


class _Alone:
    """A team of this process, which is also its one member."""

    address = ""

    def __init__(self, state: _Site) -> None:
        self.state, self.close = state, state.close

    def join(self) -> "_Alone":
        return self

    def link(self, workers: Iterable[str]) -> None:
        pass

    def call(self, function: Callable[[Any], Any]) -> Any:
        return function(self)

    def ask(self, function: Callable[[Any], Any], merge: Callable[[Any, Any], Any]) -> Any:
        return function(self.state)


def _pass(name: str, arguments: Sequence[Any], site: _Site) -> Any:
    return site.shard.ask(name, *arguments)


def _ask(member: Any, name: str, *arguments: Any) -> Any:
    """A pass over the rows of all members."""
    return member.ask(partial(_pass, name, arguments), merged)


def _seal(number: int, member: Any) -> Any:
    return member.ask(methodcaller("seal", number), merged)


def _begin(watched: Sequence[int], from_average: bool, member: Any) -> None:
    member.state.booster = Booster(member.state.shard, partial(_ask, member), watched, from_average)


def _boost(number: int, member: Any) -> Any:
    return member.state.booster.boost(number)


@dataclass(frozen=True)
class Run:
    place: Place
    task: Task
    setup: Setup
    watched: Sequence[int]
    """The numbers of the sets to measure."""
    history: History

    def boost(self, callbacks: Sequence[Callback], path: str | os.PathLike[str] | None) -> None:
        """Add rounds to the history until the training is over."""
        history, params = self.history, self.setup.objective.params
        with ExitStack() as stack:
            if checkpoint := None if path is None else Checkpoint(path, history):
                stack.callback(checkpoint.save)
            rounds = stack.enter_context(closing(self._rounds(checkpoint)))
            progress = bar("train", history.last_round, " rounds", params.verbosity >= 0, initial=history.rounds)
            stack.enter_context(progress)
            for done in rounds:
                # With the same rows and features, no later round would find a split either.
                if history.metrics and not done.has_splits and not params.samples:
                    return
                history.add(done)
                if checkpoint:
                    checkpoint.save_if_due()
                metrics = history.latest()
                progress.set_postfix(next(reversed(metrics.values()), None), refresh=False)
                progress.update()
                if any([callback(history.rounds, metrics) for callback in callbacks]):  # noqa: C419
                    return

    def _rounds(self, checkpoint: Checkpoint | None) -> Generator[Round, None, None]:
        """The caller adds each to the history before it asks for the next."""
        attempts = 0
        while True:
            try:
                with self._loaded(checkpoint) as team:
                    while not self.history.is_over:
                        yield team.call(partial(_boost, self.history.rounds))
                        attempts = 0
                return
            except LostWorkerError as error:
                if (attempts := attempts + 1) == _MOST_ATTEMPTS:
                    problem = (
                        f"workers kept failing in round {self.history.rounds + 1} ({error}): look in their logs"
                    )
                    raise ClusterError(
                        Message(problem, "; if they ran out of memory, lower ", argument("memory"))
                    ) from error

    @contextmanager
    def _loaded(self, checkpoint: Checkpoint | None) -> Iterator[Any]:
        """A team that has all rows, with the margins of the rounds so far."""
        model = Model(self.history.so_far()) if self.history.rounds else None
        load, sets = Load(self.task.inputs, self.setup.objective, checkpoint is not None), []
        plans = [load.planned(rows, model) for rows in self.task.sets]
        with self._team(max(each.schedule.peak_bytes for each in plans)) as team:
            for number, planned in enumerate(plans):
                sets.append(load.run(number, planned, team.join))
                team.link(sets[-1].workers)
                if team.call(partial(_seal, number)) != planned.rows.count:
                    raise LostWorkerError("Dask has repeated a task that read rows, or has lost its worker")
            if checkpoint:
                checkpoint.check_rows(" ".join(f"{each.digest:x}" for each in sets))
            team.call(partial(_begin, self.watched, model is None and not self.task.inputs.offsets))
            yield team

    @contextmanager
    def _team(self, reader_bytes: int) -> Iterator[Any]:
        def site_for(processes: int) -> Callable[[], _Site]:
            return partial(_Site, self.setup, self._sizes(processes, reader_bytes), self.place.device)

        if self.place.client is None:
            with closing(_Alone(site_for(1)())) as alone:
                yield alone
            return
        from coltile.cluster.team import team_of

        with team_of(self.place.client, site_for) as team:
            yield team

    def _sizes(self, processes: int, reader_bytes: int) -> Sizes:
        setup, sets, place = self.setup, self.task.sets, self.place
        longest = max((int(each.queries.sizes.max()) for each in sets if each.queries is not None), default=0)
        check_limit("the rows of one query", longest, MAX_QUERY_ROWS)
        shape = Shape(
            rows=ceil_div(sum(each.count for each in sets), processes),
            features=len(setup.names),
            code_bytes=sum(feature.dtype.itemsize for feature in self.task.inputs.bins.values()),
            cells=setup.features.cells,
            outputs=setup.objective.outputs,
            leaves=setup.objective.params.num_leaves,
            longest_query=longest,
            finds_quantiles=setup.objective.quantile is not None,
            measures=bool(self.watched and setup.metrics),
            peers=min(processes - 1, 2),
        )
        return size_training(shape, place.memory, place.threads, place.device != "cpu", reader_bytes)
