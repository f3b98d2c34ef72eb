"""What a job does with the batches of one partition and block, and how those results are merged."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from coltile.io.store.part import PartFile
from coltile.io.store.publishing import Destination
from coltile.ops.fitting import Rule, Sketch
from coltile.ops.hashing import chosen, keys_of, mix
from coltile.ops.histogram import Cells, Tally
from coltile.plan.cost import Cost, row_width, width
from coltile.plan.plan import Plan
from coltile.plan.sources.source import ROW, Context, Count
from coltile.table.batch import Batch
from coltile.table.concat import concat
from coltile.table.making import empty_batch
from coltile.table.streams import rebatch
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import LABELS, kind_of, label_type, value_type
from coltile.types.limits import MAX_CLASSES, check_limit

FAN_IN = 8
"""How many results one task merges."""
_PART_ROWS = 1 << 18
_PART_BYTES = 1 << 25


class Sink(ABC):
    name: ClassVar[str]
    """Names the tasks on the dashboard."""

    @property
    def reads(self) -> Collection[str]:
        """The columns that it needs beside those of each block."""
        return ()

    def least_blocks(self, columns: int) -> int:
        """How many blocks to make even when all columns would fit in one."""
        return 1

    def cost(self, block: Plan) -> Cost:
        return Cost()

    @abstractmethod
    def consume(self, block: Plan, span: range, context: Context) -> Any: ...


class Reduction(Sink):
    """A sink whose results are merged in a tree, on the workers."""

    @abstractmethod
    def merge(self, results: Sequence[Any]) -> Any:
        """Leaves the results as they are, as Dask may retry."""

    def finish(self, result: Any) -> Any:
        return result


@dataclass(frozen=True)
class Hold(Sink):
    """Keeps the rows."""

    name = "load"

    def consume(self, block: Plan, span: range, context: Context) -> Batch:
        batches = list(map(Batch.compacted, block.scan(span, context)))
        return concat(batches) if batches else empty_batch(block.schema, context.backend)


@dataclass(frozen=True)
class CountRows(Sink):
    name = "count"
    by: str | None

    @property
    def reads(self) -> Collection[str]:
        return () if self.by is None else (self.by,)

    def cost(self, block: Plan) -> Cost:
        return Cost(scratch_row_bytes=48 * len(self.reads))

    def consume(self, block: Plan, span: range, context: Context) -> Count:
        rows, keys, class_rows = 0, np.empty(0, np.uint64), np.empty(0, np.int64)
        for batch in block.scan(span, context):
            rows += batch.rows
            if self.by is not None:
                found = np.unique(context.backend.download(keys_of(batch.column(self.by))), return_counts=True)
                keys, places = np.unique(np.concatenate([keys, found[0]]), return_inverse=True)
                class_rows = np.bincount(places, np.concatenate([class_rows, found[1]])).astype(np.int64)
                check_limit(f"classes of column {self.by!r}", len(keys), MAX_CLASSES)
        return Count(span, rows, keys, class_rows)


@dataclass(frozen=True)
class Fit(Reduction):
    name = "fit-bins"
    max_bins: int
    categorical: frozenset[str]
    max_categories: int
    zero_as_missing: bool
    salt: int
    sample_rows: int
    rows: int

    @property
    def reads(self) -> Collection[str]:
        return (ROW,) if self.rows > self.sample_rows else ()

    def least_blocks(self, columns: int) -> int:
        # One task turns a block's sample into edges. With a few blocks, it runs while the next is being read.
        return max(min(columns // 16, 4), 1) if self.reads else 1

    def _rules(self, block: Plan) -> dict[str, Rule]:
        rules = {}
        for name, type in block.schema.types.items():
            categorical = name in self.categorical or label_type(type) is not None
            limit = self.max_categories if categorical else self.max_bins
            rules[name] = Rule(
                value_type(type), categorical, limit, self.zero_as_missing and kind_of(type) not in LABELS
            )
        return rules

    def cost(self, block: Plan) -> Cost:
        sampled, rules = min(self.rows, self.sample_rows), self._rules(block).values()
        held = sampled + min(self.rows, max(rule.limit for rule in rules))
        label_bytes = block.cost().label_row_bytes
        values = sum((sampled + min(self.rows, rule.limit)) * width(rule.type) for rule in rules)
        hashing = 64 * held * any(rule.labelled for rule in rules)
        # The whole sample of the block, and the sorting or hashing of one column of it.
        return Cost(scratch_row_bytes=32, output_bytes=values + held * (2 * label_bytes + 48) + hashing)

    def consume(self, block: Plan, span: range, context: Context) -> dict[str, Sketch]:
        sketches = {name: Sketch(rule) for name, rule in self._rules(block).items()}
        for batch in block.scan(span, context):
            sampled = None
            if self.reads:
                hashes = mix(batch.column(ROW).values, self.salt)
                (sampled,) = chosen(hashes, self.sample_rows / self.rows).nonzero()
            for name, column in batch.columns(sketches).items():
                sketches[name].add(column, sampled)
            del batch
        return sketches

    def merge(self, results: Sequence[dict[str, Sketch]]) -> dict[str, Sketch]:
        return {name: Sketch.merged([result[name] for result in results]) for name in results[0]}

    def finish(self, result: dict[str, Sketch]) -> dict[str, tuple[FeatureBins, bool]]:
        return {name: sketch.to_bins() for name, sketch in result.items()}


@dataclass(frozen=True)
class Tabulate(Reduction):
    name = "histogram"
    weights: tuple[str, ...]

    @property
    def reads(self) -> Collection[str]:
        return self.weights

    def cost(self, block: Plan) -> Cost:
        cells = sum(feature.num_codes for feature in block.schema.bins.values()) * (1 + len(self.weights))
        # A merge holds all its inputs and their sum.
        return Cost(scratch_row_bytes=24 * len(self.weights), table_bytes=8 * cells * (FAN_IN + 1))

    def consume(self, block: Plan, span: range, context: Context) -> Cells:
        tally = Tally(block.schema.bins, self.weights, context.backend)
        for batch in block.scan(span, context):
            tally.add(batch.entries)
            del batch
        return tally.cells()

    def merge(self, results: Sequence[Cells]) -> Cells:
        total = results[0].copy()
        for cells in results[1:]:
            total += cells
        return total


@dataclass(frozen=True)
class Written:
    rows: int
    file: PartFile
    label_bytes: dict[str, int]


@dataclass(frozen=True)
class Write(Sink):
    """Cuts the rows into parts, at the same places for every block, and writes a file for each."""

    name = "save"
    budget: int
    destination: Destination | None = None
    part_rows: int = _PART_ROWS

    def longest_part(self, block: Plan) -> int:
        """The most rows of a block that a part may have."""
        part_bytes = min(_PART_BYTES, self.budget // 16)
        rows = min(self.part_rows, part_bytes // max(row_width(block.schema, block.cost()), 4))
        return max(min(rows, int(block.length * block.growth)), 1)

    def cost(self, block: Plan) -> Cost:
        # The pieces, the joined part, its encoded columns and the file; and the bundler's view of each row.
        return Cost(output_bytes=self.longest_part(block) * (4 * row_width(block.schema, block.cost()) + 16))

    def consume(self, block: Plan, span: range, context: Context) -> list[Written]:
        assert self.destination is not None
        self.destination.check_shared()
        batches: Iterable[Batch] = map(Batch.compacted, block.scan(span, context))
        written = []
        for part in rebatch(batches, self.part_rows):
            part = part.only(block.schema.names).compacted()
            written.append(Written(part.rows, self.destination.write(part, span.start), part.label_bytes))
            del part
        return written
