"""Fit bins."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from coltile.errors import ArgumentError, ColumnTypeError, warn
from coltile.errors.remedies import Message, Remedy
from coltile.jobs.count import count
from coltile.jobs.runner import Runner
from coltile.ops.fitting import Rule, Sketch
from coltile.ops.hashing import chosen, mix
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch, width
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sink import MergingSink
from coltile.plan.sources.source import ROW
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import LABELS, kind_of, label_type, value_type
from coltile.types.lineage import Fitted
from coltile.types.schema import Schema, as_names

_HASHED_LABEL_BYTES = 64
"""What Arrow's hash table takes for each label while it grows."""


def columns_to_fit(
    schema: Schema, columns: str | Iterable[str] | None, categorical: Collection[str]
) -> Sequence[str]:
    """Those that are named, or else all that are not binned yet."""
    names = [name for name in schema.types if name not in schema.bins] if columns is None else as_names(columns)
    for name in (*names, *categorical):
        schema.type_of(name)
        if name in schema.bins:
            raise ColumnTypeError(f"column {name!r} holds codes already: fit bins on the raw data")
    if strays := set(categorical).difference(names):
        raise ArgumentError(f"{min(strays)!r} is in `categorical` but not among the columns to fit")
    if not names:
        raise ArgumentError("there is no column to fit bins for")
    return names


def fit_bins(runner: Runner, sink: "Fit") -> Bins:
    blocks = runner.merged(replace(sink, rows=count(runner)))
    fitted = {name: result for block in blocks for name, result in block.items()}
    for name in (name for name, (_, crowded) in fitted.items() if crowded):
        limit = Remedy("max_categories", wording="max_categories")
        warn(
            Message(
                f"column {name!r} has more than {sink.max_categories:,} labels, which is ",
                limit,
                ": all but the commonest in the sample count as missing",
            )
        )
    plan = runner.plan
    return Bins(
        {
            name: feature
            if crowded
            else replace(feature, fitted=Fitted(plan.ancestry, plan.schema.version_of(name)))
            for name, (feature, crowded) in fitted.items()
        }
    )


@dataclass(frozen=True)
class Fit(MergingSink):
    name = "fit-bins"
    max_bins: int
    categorical: frozenset[str]
    max_categories: int
    zero_as_missing: bool
    salt: int
    sample_rows: int
    rows: int = 0

    @property
    def reads(self) -> Collection[str]:
        return (ROW,) if self.rows > self.sample_rows else ()

    def least_blocks(self, columns: int) -> int:
        # One task turns a block's sample into edges. With a few blocks, it runs while the next is being read.
        return max(min(columns // 16, 4), 1) if self.reads else 1

    def _rules(self, schema: Schema) -> dict[str, Rule]:
        rules = {}
        for name, type in schema.types.items():
            categorical = name in self.categorical or label_type(type) is not None
            limit = self.max_categories if categorical else self.max_bins
            rules[name] = Rule(
                value_type(type), categorical, limit, self.zero_as_missing and kind_of(type) not in LABELS
            )
        return rules

    def cost(self, block: Plan) -> Cost:
        sampled, rules = min(self.rows, self.sample_rows), self._rules(block.schema).values()
        sample_bytes = sum((sampled + min(self.rows, rule.limit)) * width(rule.type) for rule in rules)
        held = sampled + min(self.rows, max(rule.limit for rule in rules))
        text_bytes = held * block.cost().label_row_bytes
        table_bytes = held * _HASHED_LABEL_BYTES if any(rule.labelled for rule in rules) else 0
        return Cost.of(
            scratch("hashes, and the numbers of the sampled rows", 2 * WORD_BYTES),
            scratch("one column without its nulls, and without NaN", 2 * WORD_BYTES),
            Buffer("output", "the sample and the distinct values", "host", sample_bytes),
            Buffer("output", "their text, in pieces and joined", "host", 2 * text_bytes),
            Buffer("output", "one column of the sample, sorted", "host", held * WORD_BYTES),
            Buffer("output", "its distinct values, and where each begins", "host", 2 * held * WORD_BYTES),
            Buffer("output", "their counts, running totals and order", "host", 3 * held * WORD_BYTES),
            Buffer("output", "a hash table of labels", "host", table_bytes),
        )

    def consume(self, partition: Partition) -> dict[str, Sketch]:
        sketches = {name: Sketch(rule) for name, rule in self._rules(partition.schema).items()}
        for batch in partition.scan():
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
