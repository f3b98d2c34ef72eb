"""Fit bins: check the arguments, sketch the columns, and give the bins of an ordered category that order."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.fitting.edges import stored_edges, whole_range
from coltile.binning.fitting.sketches import (
    HASH_BYTES,
    HELD_SAMPLES,
    LONG_STRING_BYTES,
    SPARE_TEXT_BYTES,
    Rule,
    Sketch,
    table_slots,
)
from coltile.binning.fitting.sketching import Sketcher
from coltile.columns.arrow import common_order, host_values
from coltile.errors import ArgumentError, BudgetError, Message, Remedy, must_be
from coltile.expr import Term
from coltile.io.parquet.scanner import PageBatch
from coltile.jobs import hold
from coltile.jobs.runner import Runner
from coltile.limits import MAX_BINS, MAX_ROWS, whole_number
from coltile.plan.cost import HASHED_CATEGORY_BYTES, WORD_BYTES, Buffer, Cost, in_transfer, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import MergingSink
from coltile.plan.sources import ROW
from coltile.plan.splits import choosing
from coltile.plan.steps import Assign
from coltile.types.bins import Bins, FeatureBins, are_rising
from coltile.types.dtypes import STRINGS, dictionary_type, is_ordered, kind_of, storage_dtype, value_type
from coltile.types.lineage import Fitted
from coltile.types.schema import Schema, as_names

DEFAULT_BINS = 255

_FORESEEN_SAMPLES = 2
"""A table with fewer rows than this many samples gains nothing from a forecast."""
_INDEXED_STRING_BYTES = 4 * WORD_BYTES
"""A span, and two slots."""
_SLOT_BYTES = 4 * WORD_BYTES
"""What a GPU's hash table takes for each number, at most."""
_SAMPLE_LESS = Remedy("sample_rows", wording="lower sample_rows, and for strings max_categories")

Dictionaries = dict[str, list[pa.Array]]


def chosen_edges(schema: Schema, edges: Any, categorical: Collection[str]) -> dict[str, NDArray[Any]]:
    if edges is None:
        return {}
    if not isinstance(edges, Mapping):
        raise ArgumentError(must_be("edges", "a dict from columns to their edges", edges))
    for name in as_names(edges):
        schema.type_of(name)
        if name in categorical:
            raise ArgumentError(f"{name!r} is in both `categorical` and `edges`")
    return {name: stored_edges(name, given, value_type(schema.types[name])) for name, given in edges.items()}


def columns_to_fit(
    schema: Schema, columns: str | Iterable[str] | None, categorical: Collection[str], with_edges: Collection[str]
) -> Sequence[str]:
    """Those that are named or have edges, or else all that are not binned yet."""
    names = [name for name in schema.types if name not in schema.bins] if columns is None else as_names(columns)
    names = list(dict.fromkeys([*names, *with_edges]))
    for name in (*names, *categorical):
        schema.type_of(name)
    if strays := set(categorical).difference(names):
        raise ArgumentError(f"{min(strays)!r} is in `categorical` but not among the columns to fit")
    if not names:
        raise ArgumentError("there is no column to fit bins for")
    return names


def numeric_limits(
    schema: Schema, names: Sequence[str], max_bins: Any, categorical: Collection[str], with_edges: Collection[str]
) -> dict[str, int]:
    """The most bins for each numeric feature. Those with edges are fitted only to learn their range."""
    numeric = [name for name in names if name not in categorical and dictionary_type(schema.types[name]) is None]
    if not isinstance(max_bins, Mapping):
        limits = dict.fromkeys(numeric, whole_number("max_bins", max_bins, 2, MAX_BINS))
        return limits | dict.fromkeys(with_edges, DEFAULT_BINS)
    limits = dict.fromkeys([*numeric, *with_edges], DEFAULT_BINS)
    for name in as_names(max_bins):
        schema.type_of(name)
        if name in with_edges or name not in limits:
            reason = "has edges" if name in with_edges else "is categorical" if name in names else "is not fitted"
            raise ArgumentError(f"{name!r} is in `max_bins`, but {reason}")
        limits[name] = whole_number("max_bins", max_bins[name], 2, MAX_BINS)
    return limits


def check_options_apply(
    schema: Schema, names: Sequence[str], numeric: Collection[str], other: bool, zeros: bool
) -> None:
    """Refuse an option that none of the columns has a use for."""
    if other and len(numeric) == len(names):
        raise ArgumentError("other=True is for categorical features, and there is none: name some in `categorical`")
    if zeros and all(kind_of(schema.types[name]) in STRINGS for name in names):
        raise ArgumentError("zero_as_missing=True is for numbers and times, and all these columns are text")


@dataclass(frozen=True)
class CategoryBudget:
    size_bytes: int
    """For one column. The rest of the budget is for the allocator and the batches."""
    advice: Remedy
    memory_scale: float = 1
    """As in `Resources`."""

    @classmethod
    def of(cls, runner: Runner, advice: Remedy) -> Self:
        resources = runner.resources
        fetches = any(origin.fetched for origin in runner.plan.source.origins)
        return cls(
            resources.budget * 3 // 4 - (resources.ahead_bytes if fetches else 0), advice, resources.memory_scale
        )

    def beside(self, cost: Cost, block: Plan, name: str, most_bytes: int) -> Cost:
        """A column whose strings may not fit gets a block of its own, and what that has left."""
        if len(block.schema.names) == 1:
            most_bytes = min(most_bytes, max(self.size_bytes - cost.fixed_bytes - block.cost().fixed_bytes, 0))
        return cost + Cost.of(Buffer("output", name, "host", most_bytes))

    def check(self, name: str, size_bytes: int) -> None:
        if size_bytes > self.size_bytes:
            problem = f"the distinct strings of column {name!r} take {size_bytes:,} bytes or more"
            more = Remedy("memory", f"{math.ceil(4 * size_bytes * self.memory_scale / 2**20)}MiB")
            raise BudgetError(
                Message(f"{problem}, and a task has {self.size_bytes:,} for them: try ", more, ", or ", self.advice)
            )


_NO_BUDGET = CategoryBudget(0, _SAMPLE_LESS)


class _Result(NamedTuple):
    feature: FeatureBins
    crowded: bool
    """Whether some categories were left without a code."""


def fit_bins(runner: Runner, sink: "Fit", edges: Mapping[str, NDArray[Any]], other: bool) -> Bins:
    plan = runner.plan
    stamps = plan.source.stamps() if plan.source.may_change else None
    features, results = {}, _results(runner, sink)
    for name in runner.names:
        feature, crowded = results[name]
        if name in edges:
            feature = replace(feature, points=edges[name], values=None, extent=whole_range(edges[name].dtype))
        if feature.categorical and (other or crowded):
            feature = replace(feature, other=len(feature.points) + 1)
        fitted = None if crowded else Fitted(plan.ancestry, plan.schema.version_of(name), stamps)
        features[name] = replace(feature, fitted=fitted)
    # Neither the code for others nor a zero that is missing has a place in an order.
    plain = {
        n: each for n, each in features.items() if each.categorical and not (each.other or each.zero_as_missing)
    }
    ordered = in_order(runner, {n: each for n, each in plain.items() if is_ordered(plan.schema.types[n])})
    return Bins(features | ordered, plan.schema.recipes)


def _results(runner: Runner, sink: "Fit") -> dict[str, _Result]:
    """Where a second read is cheap, a forecast spares most of the sampling."""
    source, sink = runner.plan.source, replace(sink, budget=CategoryBudget.of(runner, _SAMPLE_LESS))
    is_near = not any(origin.fetched for origin in source.origins)
    total_rows = source.length if is_near and source.length > _FORESEEN_SAMPLES * sink.sample_rows else 0
    results = _joined(runner.merged(replace(sink, total_rows=total_rows)))
    if missed := [name for name in runner.names if name not in results]:
        results |= _joined(Runner(runner.plan, missed, runner.executor).merged(sink))
    return results


def _joined(blocks: Iterable[dict[str, _Result]]) -> dict[str, _Result]:
    return {name: result for block in blocks for name, result in block.items()}


@dataclass(frozen=True)
class Fit(MergingSink):
    name = "fit-bins"
    advice = _SAMPLE_LESS
    max_bins: Mapping[str, int]
    """For the numeric features. The others are categorical."""
    max_categories: int
    zero_as_missing: bool
    salt: int
    sample_rows: int
    total_rows: int = 0
    """The source's, to sample its pages by a `Forecast`. Columns for which that fails have no result."""
    budget: CategoryBudget = _NO_BUDGET

    @property
    def reads(self) -> Collection[str]:
        return (ROW,)

    def least_blocks(self, columns: int) -> int:
        # One task turns a block's sample into edges. With a few blocks, it runs while the next is being read.
        return max(min(columns // 16, 4), 1)

    def task_length(self, block: Plan) -> int:
        texts = sum(kind_of(type) in STRINGS for type in block.schema.types.values())
        # Each task's result can have the text of a whole sample. Where that is much, a thread has just one.
        is_long = texts and block.cost().text_row_bytes > LONG_STRING_BYTES * texts
        return MAX_ROWS if is_long else 4

    def _rules(self, schema: Schema) -> dict[str, Rule]:
        rules = {}
        for name, type in schema.types.items():
            categorical, limit = name not in self.max_bins, self.max_bins.get(name, self.max_categories)
            zero_as_missing = self.zero_as_missing and kind_of(type) not in STRINGS
            rules[name] = Rule(value_type(type), categorical, limit, zero_as_missing, self.sample_rows)
        return rules

    def cost(self, block: Plan) -> Cost:
        rows, rules = int(block.source.length * block.growth), self._rules(block.schema).values()
        gathered = int(min(rows, HELD_SAMPLES * self.sample_rows))
        sizes = [storage_dtype(rule.type).itemsize for rule in rules]
        sample_row_bytes = sum(HASH_BYTES + size for size in sizes)
        waiting = min(rows - gathered, gathered)
        table_bytes = sum(
            min(rows, rule.limit) * _INDEXED_STRING_BYTES
            if rule.is_text
            else table_slots(min(rows, rule.limit)) * size
            for rule, size in zip(rules, sizes, strict=True)
        )
        held = min(rows, self.sample_rows + max(rule.limit for rule in rules))
        texts = sum(rule.is_text for rule in rules)
        text_bytes = _text_bytes(block, held) + SPARE_TEXT_BYTES * texts if texts else 0
        cost = Cost.of(
            scratch("hashes, as made and halved", WORD_BYTES + HASH_BYTES),
            scratch("the places and hashes of rows that may be sampled", 2 * (WORD_BYTES + HASH_BYTES)),
            scratch("one column without its nulls, and without zeros", 2 * WORD_BYTES),
            Buffer("output", "the sample and its hashes", "host", gathered * sample_row_bytes),
            Buffer("output", "samples that wait to be merged", "host", waiting * sample_row_bytes),
            Buffer("output", "hash tables of distinct values", "host", table_bytes),
            Buffer("output", "one column of the sample, sorted", "host", held * WORD_BYTES),
            Buffer("output", "its distinct values, and where each begins", "host", 2 * held * WORD_BYTES),
            Buffer("output", "their counts, running totals and order", "host", 3 * held * WORD_BYTES),
            Buffer("output", "a hash table of strings", "host", held * HASHED_CATEGORY_BYTES if texts else 0),
            copies=1,
            gpu_only=(
                *in_transfer(
                    "a batch's distinct numbers",
                    _SLOT_BYTES * sum(min(rows, each.limit) for each in rules if not each.is_text),
                ),
                *in_transfer("a batch's share of the sample", row_bytes=sample_row_bytes),
            ),
        )
        return self.budget.beside(cost, block, "the text of the sample and of the bins", 2 * text_bytes)

    def consume(self, partition: Partition) -> dict[str, Sketch]:
        if (sketches := partition.fold_pages(partial(self._consume_pages, partition))) is not None:
            return sketches
        sketcher = Sketcher(self._rules(partition.schema), self.salt, len(partition.span), 0)
        if (entries := partition.entries()) is not None:
            for name, rows, column in entries:
                sketcher.add({name: column}, rows, column.backend)
            sketcher.fill_with_zeros(len(partition.span))
            return sketcher.finish()
        for batch in partition.scan():
            sketcher.add(batch.columns(partition.schema.names), batch.column(ROW).values, batch.backend)
            del batch
            self._check_categories(sketcher)
        return sketcher.finish()

    def _consume_pages(self, partition: Partition, batches: Iterable[PageBatch]) -> dict[str, Sketch]:
        from coltile.io.parquet.pages.sketching import PageSketcher

        sketcher, row = (
            PageSketcher(self._rules(partition.schema), self.salt, len(partition.span), self.total_rows),
            partition.span.start,
        )
        for rows, paged, others in batches:
            sketcher.add_pages(paged, rows, others.columns(others.entries), row)
            row += len(rows)
            del others
            self._check_categories(sketcher)
        return sketcher.finish()

    def _check_categories(self, sketcher: Sketcher) -> None:
        for name, strings in sketcher.strings.items():
            self.budget.check(name, strings.nbytes)

    def merge(self, results: Sequence[dict[str, Sketch]]) -> dict[str, Sketch]:
        return {name: Sketch.merged([result[name] for result in results]) for name in results[0]}

    def finish(self, result: dict[str, Sketch]) -> dict[str, _Result]:
        usable = {name: sketch for name, sketch in result.items() if not self.total_rows or sketch.suffices}
        for name, sketch in usable.items():
            self.budget.check(name, sketch.text_bytes)
        return {name: _Result(*sketch.to_bins()) for name, sketch in usable.items()}


def _text_bytes(block: Plan, rows: int) -> int:
    """The strings of some rows, each held once, are no more than all the text that their origins have."""
    text_bytes = rows * block.cost().text_row_bytes
    for origin in block.source.origins:
        if origin.text_bytes is not None and len(block.source.origins) == 1:
            text_bytes -= max(rows * origin.cost().text_row_bytes - origin.text_bytes, 0)
    return text_bytes


def in_order(runner: Runner, bins: Mapping[str, FeatureBins]) -> dict[str, FeatureBins]:
    """With all categories of the columns' dictionaries. Numbers that rise by their values are in order already."""
    ordered = {}
    for name, order in orders(Runner(runner.plan, list(bins), runner.executor)).items():
        ordered[name] = replace(bins[name], ordered=True)
        if kind_of(bins[name].type) in STRINGS:
            ordered[name] = replace(ordered[name], points=order, extended=True)
        elif not are_rising(points := host_values(order)):
            ordered[name] = replace(ordered[name], points=points.copy(), extended=True)
    return ordered


def orders(runner: Runner) -> dict[str, pa.Array]:
    """The categories of each of a job's columns. Dictionaries that make no one order are refused."""
    blocks = runner.merged(_Dictionaries()) if runner.names else ()
    return {name: common_order(found) for block in blocks for name, found in block.items()}


def first_categories(runner: Runner, term: Term) -> pa.Array:
    """Those of an ordered term in the first rows of the job's plan."""
    plan = runner.unresolved.then(Assign({"categories": term}), Schema({"categories": term.type}))
    plan = choosing.take_slice(plan, 0, 1, 1) if plan.exact else plan
    batches = hold.stream(Runner(plan, plan.schema.names, runner.executor))
    first = next((batch for batch in batches if batch.rows), None)
    return pa.nulls(0, dictionary_type(term.type)) if first is None else first.column("categories").labels


@dataclass(frozen=True)
class _Dictionaries(MergingSink):
    name = "orders"

    def consume(self, partition: Partition) -> Dictionaries:
        found: Dictionaries = {}
        for batch in partition.scan():
            found = self.merge([found, {name: [batch.column(name).labels] for name in partition.schema.names}])
        return found

    def merge(self, results: Sequence[Dictionaries]) -> Dictionaries:
        merged: Dictionaries = {}
        for name, dictionaries in (pair for result in results for pair in result.items()):
            known = merged.setdefault(name, [])
            known += [each for each in dictionaries if not any(map(each.equals, known))]
        return merged
