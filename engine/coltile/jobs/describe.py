"""A first look at a plan: its first rows, and a summary of each column."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.binning.histograms.counting import Tally, spans_of
from coltile.binning.names import bin_names, readable
from coltile.columns.arrow import (
    common_order,
    concat_tables,
    decoded,
    host_array,
    host_values,
    to_arrow,
    used_labels,
)
from coltile.columns.batch import Batch, empty_batch
from coltile.columns.column import Column
from coltile.columns.streams import clip
from coltile.devices import backend_for
from coltile.expr.elementwise import nan_as_null
from coltile.jobs import hold
from coltile.jobs.runner import Runner
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import FAN_IN, MergingSink
from coltile.plan.splits import choosing
from coltile.plan.values import for_export
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import STRINGS, is_ordered, kind_of
from coltile.types.lineage import Lineage
from coltile.types.scalars import texts
from coltile.types.schema import Schema

_DESCRIPTION = pa.schema(
    [
        *(("column", pa.string()), ("type", pa.string()), ("count", pa.int64()), ("missing", pa.int64())),
        *(("mean", pa.float64()), ("std", pa.float64()), ("min", pa.string()), ("max", pa.string())),
    ]
)


@dataclass(frozen=True)
class Statistics:
    """A column, summed up batch by batch."""

    count: int = 0
    """Of the values that are neither null nor NaN."""
    extremes: pa.Array | None = None
    """The least and the greatest of them."""
    mean: float | None = None
    """None unless they are numbers or booleans."""
    squares: float = 0.0
    """The sum of their squared distances from the mean, which loses no digits when that is large."""

    @classmethod
    def of(cls, column: Column) -> "Statistics":
        found = cls._by_value(decoded(column))
        if found.count and is_ordered(column.type):
            return replace(found, extremes=_ranked_extremes(used_labels(column)[1], column.labels))
        return found

    @classmethod
    def _by_value(cls, column: Column) -> "Statistics":
        values = column.values if column.valid is None else column.values[column.valid]
        if values.dtype.kind == "f":
            values = values[values == values]
        if not len(values):
            return cls()
        if column.labels is not None:
            return cls(len(values), _extremes(used_labels(column)[1]))
        ends = np.array([values.min().item(), values.max().item()], values.dtype)
        extremes = host_array(ends, type=column.type)
        if kind_of(column.type) not in ("bool", "int", "float"):
            return cls(len(values), extremes)
        with np.errstate(invalid="ignore", over="ignore"):
            distances = values.astype(np.float64)
            mean = float(distances.mean())
            distances -= mean
            distances *= distances
            return cls(len(values), extremes, mean, float(distances.sum()))

    def __add__(self, other: "Statistics") -> "Statistics":
        if not self.count or not other.count:
            return self if self.count else other
        count, extremes = self.count + other.count, _joined([self.extremes, other.extremes])
        if self.mean is None or other.mean is None:
            return Statistics(count, extremes)
        share, gap = other.count / count, other.mean - self.mean
        # With an infinite mean, the gap would turn the sum into NaN.
        mean = self.mean + share * gap if np.isfinite(gap) else (1 - share) * self.mean + share * other.mean
        return Statistics(count, extremes, mean, self.squares + other.squares + gap * gap * self.count * share)

    @property
    def std(self) -> float | None:
        """Of a sample, as in pandas."""
        return None if self.mean is None or self.count < 2 else float(np.sqrt(self.squares / (self.count - 1)))


def head(runner: Runner, rows: int) -> pa.Table:
    """Reading stops once the rows are there. A slice of filtered rows would first count them all."""
    plan, bins = for_export(runner.unresolved), runner.unresolved.schema.bins
    schema = plan.schema
    numeric = {name for name, feature in bins.items() if not feature.categorical and name not in schema.bins}
    runner = Runner(choosing.take_slice(plan, 0, rows, 1) if plan.exact else plan, runner.names, runner.executor)
    batches = clip(hold.stream(runner), 0, range(rows)) if rows else []
    tables = [_readable(batch, schema, numeric) for batch in batches]
    return concat_tables(tables or [_readable(empty_batch(schema, backend_for("cpu")), schema, numeric)])


def _readable(batch: Batch, schema: Schema, spelled: Collection[str]) -> pa.Table:
    """`spelled` are numeric features whose raw values stand in. They are text, as they would be from codes."""
    columns = batch.to_backend(backend_for("cpu")).compacted().columns(schema.names)
    arrays = {}
    for name, column in columns.items():
        if name in spelled:
            arrays[name] = pa.array(texts(to_arrow(nan_as_null(decoded(column)))), pa.string())
        else:
            arrays[name] = readable(column, schema.bins.get(name), schema.lineage_of(name))
    return pa.table(arrays)


def describe(runner: Runner) -> pa.Table:
    bins = runner.unresolved.schema.bins
    runner = Runner(for_export(runner.unresolved), runner.names, runner.executor)
    schema, records = runner.plan.schema, {}
    for block in runner.merged(_Describe()):
        for name, counts in block.counts.items():
            records[name] = _of_codes(schema.bins[name], counts, schema.lineage_of(name))
        for name, statistics in block.statistics.items():
            type = f"{bins[name].type}, binned" if name in bins else str(schema.types[name])
            records[name] = _of_values(type, statistics) | {"missing": block.rows - statistics.count}
    return pa.Table.from_pylist([{"column": name, **records[name]} for name in schema.types], _DESCRIPTION)


def _of_values(type: str, statistics: Statistics) -> dict[str, Any]:
    least, greatest = (None, None) if statistics.extremes is None else texts(statistics.extremes)
    moments = {"mean": statistics.mean, "std": statistics.std}
    return {"type": type, "count": statistics.count, "min": least, "max": greatest, **moments}


def _of_codes(feature: FeatureBins, counts: NDArray[np.int64], lineage: Lineage) -> dict[str, Any]:
    codes, count = np.flatnonzero(counts[1:]) + 1, int(counts[1:].sum())
    record: dict[str, Any] = {"type": f"{feature.type}, binned"}
    if counts[0] and (feature.zero_as_missing or 0 in (lineage.folded or ())):
        return record
    record |= {"count": count, "missing": int(counts[0])}
    if not count or (feature.merges_categories and not feature.tells_values(lineage)):
        return record
    if feature.extended and not feature.ordered:
        codes = codes[np.argsort(feature.categories[codes - 1])]
    record["min"], record["max"] = bin_names(feature, codes[[0, -1]], lineage)
    if (
        feature.values is not None
        and feature.tells_values(lineage)
        and kind_of(feature.type) in ("bool", "int", "float")
    ):
        values, weights = feature.values[codes - 1].astype(np.float64), counts[codes]
        with np.errstate(invalid="ignore", over="ignore"):
            mean = float(np.average(values, weights=weights))
            known = Statistics(count, None, mean, float(weights @ (values - mean) ** 2))
        record |= {"mean": known.mean, "std": known.std}
    return record


class _Block(NamedTuple):
    rows: int
    statistics: dict[str, Statistics]
    counts: dict[str, NDArray[np.int64]]
    """By code, for each binned column."""


@dataclass(frozen=True)
class _Describe(MergingSink):
    name = "describe"

    def cost(self, block: Plan) -> Cost:
        cell_bytes = WORD_BYTES * sum(feature.num_codes for feature in block.schema.bins.values())
        return Cost.of(
            scratch("one column: decoded, without nulls, without NaN, and as float64", 4 * WORD_BYTES),
            Buffer("output", "the rows of each code", "device", cell_bytes),
            Buffer("output", "the counts that a merge takes in", "host", FAN_IN * cell_bytes),
        )

    def consume(self, partition: Partition) -> _Block:
        bins, rows = partition.schema.bins, 0
        tally = Tally(bins, (), partition.backend)
        statistics = {name: Statistics() for name in partition.schema.names if name not in bins}
        for batch in partition.scan():
            rows += batch.rows
            tally.add(batch.entries)
            statistics = {name: each + Statistics.of(batch.column(name)) for name, each in statistics.items()}
            del batch
        cells, spans = tally.cells()[:, 0].astype(np.int64), spans_of([each.num_codes for each in bins.values()])
        counts = {name: cells[span.start : span.stop] for name, span in zip(bins, spans, strict=True)}
        return _Block(rows, statistics, counts)

    def merge(self, results: Sequence[_Block]) -> _Block:
        first = results[0]
        return _Block(
            sum(result.rows for result in results),
            {name: sum((result.statistics[name] for result in results), Statistics()) for name in first.statistics},
            {name: np.sum([result.counts[name] for result in results], axis=0) for name in first.counts},
        )


def _joined(extremes: list[pa.Array]) -> pa.Array:
    if not is_ordered(extremes[0].type):
        return _extremes(pa.concat_arrays(extremes))
    categories = pa.concat_arrays([each.dictionary_decode() for each in extremes])
    return _ranked_extremes(categories, common_order([each.dictionary for each in extremes]))


def _ranked_extremes(categories: pa.Array, order: pa.Array) -> pa.Array:
    return pa.DictionaryArray.from_arrays(_extremes(pc.index_in(categories, order)), order, ordered=True)


def _extremes(values: pa.Array) -> pa.Array:
    if kind_of(values.type) in STRINGS:
        ends = pc.min_max(values)
        return pa.concat_arrays([pa.repeat(ends[end], 1) for end in ("min", "max")])
    numbers = host_values(values)
    return host_array(np.array([numbers.min(), numbers.max()]), type=values.type)
