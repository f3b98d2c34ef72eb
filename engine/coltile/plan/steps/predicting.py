"""The steps of scoring: take plain integers for codes, and add a model's scores."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.models.scorer import Scorer
from coltile.models.tables import taken_for_codes
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, live_columns, scratch
from coltile.plan.sources.source import Context
from coltile.plan.steps.columns import Assign, Bin, Coding
from coltile.plan.steps.step import Step


@dataclass(frozen=True)
class Predict(Step):
    scorer: Scorer
    coding: tuple[Step, ...]
    """They give the features the model's bins, a batch for a batch. Only the scorer sees what they make."""
    names: tuple[str, ...]
    """A column for each output."""

    @property
    def reads(self) -> Collection[str]:
        return (*self.scorer.bins, *self.scorer.offsets, *(n for step in self._unbinning for n in step.reads))

    @property
    def _unbinning(self) -> list[Assign]:
        return [step for step in self.coding if isinstance(step, Assign)]

    @property
    def writes(self) -> Collection[str]:
        return self.names

    def apart(self, live: Collection[str]) -> tuple[Bin, Self]:
        """The same as two steps, if only the `live` columns are used after it. The first bins all the others."""
        live = {*live, *(name for step in self._unbinning for name in step.writes)}
        pending = {name: f for step in self.coding if isinstance(step, Bin) for name, f in step.bins.items()}
        own = Bin({name: feature for name, feature in pending.items() if name in live})
        coding = tuple(own if isinstance(step, Bin) else step for step in self.coding)
        return Bin({name: f for name, f in pending.items() if name not in live}), replace(self, coding=coding)

    def cost(self) -> Cost:
        scorer = self.scorer
        own = Cost.of(
            live_columns("predictions", scorer.outputs * scorer.dtype.itemsize),
            scratch("bundled features as columns, and margins on their way to predictions", scorer.scratch_bytes),
            Buffer("scratch", "the model", "device", scorer.model_bytes),
        )
        return sum((step.cost() for step in self.coding), own)

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        waiting: list[Batch] = []

        def set_aside(batch: Batch) -> Batch:
            waiting.append(batch)
            return batch

        coded: Iterable[Batch] = map(set_aside, batches)
        for step in self.coding:
            coded = step.run(coded, context)
        return map(lambda batch: waiting.pop().adding(self._scores(batch)), coded)

    def _scores(self, coded: Batch) -> dict[str, Column]:
        scores = self.scorer(coded)
        return {name: Column.of(coded.backend, scores[output]) for output, name in enumerate(self.names)}


@dataclass(frozen=True)
class MarkCodes(Coding):
    """Takes columns of plain integers for codes."""

    def cost(self) -> Cost:
        return Cost.of(
            live_columns("codes", sum(feature.dtype.itemsize for feature in self.bins.values())),
            scratch("a dictionary's positions and values, as words", 3 * WORD_BYTES),
        )

    def run(self, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
        return map(lambda batch: taken_for_codes(batch, self.bins), batches)
