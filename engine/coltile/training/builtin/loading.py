"""Read a set's partitions into the shard of whichever process runs each task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.boosting.blocks import row_digests
from coltile.boosting.objectives import Objective
from coltile.boosting.shard import LABEL, MARGIN, OFFSET, POSITION, STARTS_QUERY, TRAINING, WEIGHT
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.columns.concat import check_same_rows
from coltile.columns.hashing import mix
from coltile.columns.streams import clip
from coltile.dataset import query_of
from coltile.devices import backend_for
from coltile.jobs.hold import Hold
from coltile.jobs.runner import Runner
from coltile.models.scorer import Predictor
from coltile.plan import scoring
from coltile.plan.cost import WORD_BYTES, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import Schedule
from coltile.plan.sink import Sink
from coltile.plan.sizing import size_streaming
from coltile.training.inputs import Inputs
from coltile.training.rows import Rows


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
