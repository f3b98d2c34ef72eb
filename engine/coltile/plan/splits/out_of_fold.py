"""Score each row with the model of the fold that tests it, in one pass that leaves the rows where they are."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices import Array
from coltile.errors import ArgumentError
from coltile.expr import Term, bind, col
from coltile.expr.elementwise import nan_as_null
from coltile.models.scorer import Scorer
from coltile.plan import scoring
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, live_columns, scratch
from coltile.plan.plan import Plan
from coltile.plan.sources import ROW, Context, Supply
from coltile.plan.sources.counted import Counted
from coltile.plan.sources.taken import Taken
from coltile.plan.steps import Assign, Step, Subset
from coltile.types.bins import Bins

_FOLD = "\0fold"
"""A hidden column: the number of the fold that tests the row, or -1."""


def out_of_fold(plan: Plan, tests: Sequence[Plan], scorers: Sequence[Scorer], names: Sequence[str]) -> Plan | None:
    """The plan with the scores, which are null in a row of no test. None unless conditions on it make each test."""
    tests = [_by_row_numbers(plan, test) for test in tests]
    source = tests[0].source
    before = _steps_after(plan, source.plan) if isinstance(source, Counted) and source is not plan.source else None
    if before is not None:
        # Stratified folds go by ranks, which that source adds.
        if any(step.changes_rows for step in before):
            return None
        plan = replace(plan, source=source, steps=(), nesting=tests[0].nesting)
    added = [steps for test in tests if (steps := _steps_after(plan, test)) is not None]
    if len(added) < len(tests):
        return None
    for step in {id(step): step for steps in added for step in steps if not isinstance(step, Subset)}.values():
        plan = plan.then(step)
    conditions = tuple(tuple(step for step in steps if isinstance(step, Subset)) for steps in added)
    plan = scoring.scored(plan.then(_NumberFolds(conditions)), _ByFold.of(scorers), names)
    columns = {name: bind(col(name), plan.schema) for name in names}
    return plan.then(Assign({name: Term(term.type, nan_as_null, (term,)) for name, term in columns.items()}))


def _by_row_numbers(plan: Plan, test: Plan) -> Plan:
    """With a condition in place of a `take` or `slice` of the plan, if a row's number tells its position."""
    source, count = test.source, len(plan.steps)
    if (
        plan.renumbered
        or not isinstance(source, Taken)
        or source.source is not plan.source
        or source.rising is None
    ):
        return test
    if isinstance(index := source.index, range):
        among = _Among(index if index.step > 0 else index[::-1], None)
    else:
        is_taken = np.zeros(plan.source.length, np.bool_)
        is_taken[index] = True
        among = _Among(range(len(is_taken)), np.packbits(is_taken, bitorder="little"))
    return replace(test, source=plan.source, steps=(*test.steps[:count], among, *test.steps[count:]))


def _steps_after(plan: Plan, subset: Plan) -> Sequence[Step] | None:
    """Those that make the subset of the plan, if they only test each row and change none of its columns."""
    shared, added = subset.steps[: len(plan.steps)], subset.steps[len(plan.steps) :]
    if subset.source is not plan.source or list(map(id, shared)) != list(map(id, plan.steps)):
        return None
    others = [step for step in added if not isinstance(step, Subset)]
    are_hidden = all(isinstance(step, Assign) and all("\0" in name for name in step.writes) for step in others)
    return added if are_hidden else None


@dataclass(frozen=True, eq=False)
class _Among(Subset):
    """The rows whose number is in a rising range, and has its bit set if there are bits."""

    numbers: range
    bits: NDArray[np.uint8] | None

    @property
    def reads(self) -> Collection[str]:
        return (ROW,)

    def mask_buffers(self) -> Iterable[Buffer]:
        return [Buffer("scratch", "row numbers and their bits", "host", row_bytes=4 * WORD_BYTES)]

    def mask(self, batch: Batch) -> Array:
        rows, wanted = batch.backend.download(batch.column(ROW).values), self.numbers
        if self.bits is not None:
            return batch.backend.upload((self.bits[rows >> 3] >> (rows & 7)) & 1 > 0)
        # The step of a slice that picks one row can be too large for int64.
        is_in_step = (rows - wanted.start) % (wanted.step if len(wanted) > 1 else 1) == 0
        return batch.backend.upload(is_in_step & (rows >= wanted.start) & (rows <= (wanted or [-1])[-1]))


@dataclass(frozen=True)
class _NumberFolds(Step):
    conditions: tuple[tuple[Subset, ...], ...]
    """For each fold, all that its test rows pass."""

    @property
    def _steps(self) -> list[Subset]:
        return [step for steps in self.conditions for step in steps]

    @property
    def reads(self) -> Collection[str]:
        return {name: None for step in self._steps for name in step.reads}

    @property
    def writes(self) -> Collection[str]:
        return (_FOLD,)

    @property
    def pending(self) -> bool:
        return any(step.pending for step in self._steps)

    def resolve(self, supply: Supply) -> Self:
        resolved = tuple(tuple(step.resolve(supply) for step in steps) for steps in self.conditions)
        return replace(self, conditions=resolved)

    def cost(self) -> Cost:
        masks = (Cost.of(*step.mask_buffers()) for step in self._steps)
        dearest = max(masks, key=lambda cost: (cost.fixed_bytes, cost.row_bytes), default=Cost())
        return dearest + Cost.of(live_columns("each row's fold", 4), scratch("masks of folds", 2 * WORD_BYTES))

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(self._numbered, batches)

    def _numbered(self, batch: Batch) -> Batch:
        xp = batch.backend.xp
        folds = xp.full(batch.rows, -1, np.int32)
        for number, steps in enumerate(self.conditions):
            inside = xp.full(batch.rows, True, np.bool_)
            for step in steps:
                inside = inside & step.mask(batch)
            if (inside & (folds >= 0)).any():
                raise ArgumentError(
                    "a row is among the test rows of two folds, and so has no one out-of-fold prediction: "
                    "pass folds whose tests do not overlap"
                )
            folds = xp.where(inside, np.int32(number), folds)
        return batch.adding({_FOLD: Column.of(batch.backend, folds)})


@dataclass(frozen=True, eq=False, repr=False)
class _ByFold(Scorer):
    """It gives NaN for a row of no fold."""

    scorers: Sequence[Scorer]

    @classmethod
    def of(cls, scorers: Sequence[Scorer]) -> "_ByFold":
        first, bins = scorers[0], Bins({name: feature for each in scorers for name, feature in each.bins.items()})
        dtype = np.result_type(np.float32, *(each.dtype for each in scorers))
        code_bytes = sum(feature.dtype.itemsize for feature in bins.values())
        fold_bytes = code_bytes + (len(first.offsets) + first.outputs + 2) * WORD_BYTES
        model_bytes = sum(each.model_bytes for each in scorers)
        scratch_bytes = fold_bytes + max(each.scratch_bytes for each in scorers)
        return cls(bins, (*first.offsets, _FOLD), first.outputs, dtype, model_bytes, scratch_bytes, scorers)

    def __call__(self, batch: Batch) -> Array:
        backend, folds = batch.backend, batch.column(_FOLD).values
        scores = backend.xp.full((self.outputs, batch.rows), np.nan, self.dtype)
        for number, scorer in enumerate(self.scorers):
            if len(rows := backend.select(folds == number)):
                own = scorer(batch.only([*scorer.bins, *scorer.offsets]).gather(rows)).astype(self.dtype)
                for output in range(self.outputs):
                    scores[output][rows] = own[output]
        return scores
