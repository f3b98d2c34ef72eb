"""Give new rows the bins of a store: extend its categories, and say what its edges lose."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.binning.applying import Binner
from coltile.binning.folding import as_spelled, without_rounding
from coltile.binning.search.strings import StringSet, taken
from coltile.columns.arrow import decoded, host_array, host_values, used_labels
from coltile.columns.column import Column, both_valid
from coltile.devices import Array
from coltile.errors import ColumnTypeError, DataError, LimitError, Message, Remedy
from coltile.expr import col
from coltile.expr.elementwise import nan_as_null
from coltile.jobs.fit import CategoryBudget
from coltile.jobs.histogram import audited
from coltile.jobs.runner import Runner
from coltile.plan import building
from coltile.plan.cost import HASHED_CATEGORY_BYTES, WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import MergingSink
from coltile.plan.steps import Bin
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import STRINGS, common_type, kind_of
from coltile.types.scalars import equal_value, exact, texts
from coltile.types.schema import Schema

_LISTED_COLUMNS = 8
_STRAY_SHARE = 0.001
"""Any new rows have a few values beyond those of a sample. Up to this share, that is no news."""
REFIT = "fit new bins to all rows, and replace the column with an update"

_NEW_CATEGORIES = 65_535
"""How many one append may add to a column, or as many as it has if those are more."""
LEAVE_MISSING = Remedy("new_categories", "missing", "leave them missing with new_categories='missing'")


def refuse_codes(given: Schema, bins: Mapping[str, FeatureBins]) -> None:
    """Codes that have lost their bins are plain integers, and must not be binned again."""
    for name, feature in bins.items():
        if given.lineage_of(name).from_codes or feature.has_type_of_codes(given.types[name]):
            raise ColumnTypeError(
                f"column {name!r} seems to hold codes that have lost their bins. Save the raw values; "
                "if these are they, say so with bin(open_store(path).bins)"
            )


def with_empty_as_null(runner: Runner, stored: Schema, names: Iterable[str]) -> Runner:
    """Columns without a value fit any type. pandas makes them floats, whatever they were meant to hold."""
    plan, given = runner.unresolved, runner.unresolved.schema
    for name in (name for name in names if name in given.types and name not in given.bins):
        wanted = stored.bins[name].type if name in stored.bins else stored.types[name]
        if common_type(wanted, given.types[name]) is None:
            present = building.filter(plan, ~col(name).is_null())
            if not Runner(present, (), runner.executor).count():
                plan = building.with_columns(plan, {name: None})
                plan = replace(plan, schema=plan.schema.with_recipes({name: given.lineage_of(name).recipe}))
    return Runner(plan, runner.names, runner.executor)


def in_stored_bins(runner: Runner, bins: Mapping[str, FeatureBins], extend: bool) -> Runner:
    """The same job with these raw columns binned, and with the counts of what the bins fold away of them."""
    raw, executor = runner.unresolved, runner.executor
    binned = audited(Runner(building.bin(raw, Bins(bins)), list(bins), executor), ranges=True).unresolved
    lacking = [name for name in bins if bins[name].unlisted_are_missing and binned.schema.lineage_of(name).folded]
    if extend and lacking:
        for name in lacking:
            _check_extensible(name, bins[name])
        longer = extended_bins(Runner(raw, lacking, executor), bins)
        known = {name: binned.schema.lineage_of(name) for name in bins}
        known |= {name: replace(known[name], folded={}) for name in longer}
        binned = building.bin(raw, Bins({**bins, **longer}))
        binned = replace(binned, schema=binned.schema.noting(known))
    return Runner(binned, runner.names, executor)


def _check_extensible(name: str, feature: FeatureBins) -> None:
    if kind_of(feature.type) == "null":
        raise without_bins(name)
    if feature.ordered:
        problem = f"column {name!r} has new categories, whose place in the order {feature.preview()} is not known"
        raise DataError(Message(f"{problem}: {REFIT}, or ", LEAVE_MISSING))


def without_bins(name: str) -> DataError:
    problem = f"column {name!r} had no value when its bins were fitted, so they cannot tell the new ones apart"
    return DataError(Message(f"{problem}: build the store anew, or ", LEAVE_MISSING))


def losses(schema: Schema, names: list[str], rows: int) -> str:
    """In words, the rows of some audited columns that share a code with other values. Empty if they are few."""
    lost = {}
    for name in names:
        folded_rows = sum((schema.lineage_of(name).folded or {}).values())
        if folded_rows > (0 if schema.bins[name].lists_values else _STRAY_SHARE * rows):
            lost[name] = folded_rows
    worst = sorted(lost, key=lambda name: -lost[name])
    shown = ", ".join(f"{lost[name]:,} in {name!r}" for name in worst[:_LISTED_COLUMNS])
    return shown + (f" and {len(worst) - _LISTED_COLUMNS:,} more" if len(worst) > _LISTED_COLUMNS else "")


def extended_bins(runner: Runner, bins: Mapping[str, FeatureBins]) -> dict[str, FeatureBins]:
    """For the runner's columns, which are raw. New ones are sorted, so they get the same codes on any cluster."""
    types = runner.unresolved.schema.types
    exact_bins = {name: without_rounding(bins[name], types[name]) for name in runner.names}
    sink = _NewCategories(exact_bins, CategoryBudget.of(runner, LEAVE_MISSING))
    found = {name: categories for block in runner.merged(sink) for name, categories in block.items()}
    return {name: bins[name].extending(_as_points(name, new, bins[name])) for name, new in found.items()}


def _as_points(name: str, categories: pa.Array, feature: FeatureBins) -> Any:
    """The categories in the type of the bins."""
    if kind_of(feature.type) in STRINGS:
        try:
            return categories.cast(feature.points.type)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"column {name!r} has text for categories, and its new categories are not text"
            ) from error
    values, dtype = host_values(categories), feature.points.dtype
    if dtype.kind == "f" and values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            narrow = values.astype(dtype)
        fits = (narrow == values) | (as_spelled(narrow) == values)
        stored = [value if is_kept else None for value, is_kept in zip(narrow.tolist(), fits, strict=True)]
    else:
        stored = [equal_value(exact(value, categories.type), feature.type) for value in values.tolist()]
    if None in stored:
        (value,) = texts(categories.slice(stored.index(None), 1))
        problem = f"column {name!r} has the new category {value}, and its categories are {feature.type}"
        raise DataError(Message(f"{problem}: round it, {REFIT}, or ", LEAVE_MISSING))
    return np.setdiff1d(np.array(stored, dtype), feature.points)


def _unseen(column: Column, codes: Array, feature: FeatureBins) -> pa.Array | None:
    """The categories that the bins lack, some perhaps more than once."""
    column = nan_as_null(decoded(column))
    is_unseen: Array = both_valid([codes == 0, column.valid])
    (rows,) = (is_unseen & (column.values != 0) if feature.zero_as_missing else is_unseen).nonzero()
    if not len(rows):
        return None
    lost = column.with_arrays([column.values[rows]])
    if lost.labels is not None:
        return used_labels(lost)[1]
    values = np.unique(lost.backend.download(lost.values))
    # Arrow has few kernels for float16, and tells the two zeros apart.
    return (
        host_array(values.astype(np.float64) + 0.0)
        if values.dtype.kind == "f"
        else host_array(values, type=lost.type)
    )


def _united(first: pa.Array, second: pa.Array) -> pa.Array:
    """Their distinct items, sorted."""
    if kind_of(first.type) not in STRINGS:
        return pc.unique(pa.concat_arrays([first, second])).sort()
    known = StringSet(first.type, len(first))
    for categories in (first, second):
        known.add(categories)
    return taken(known.strings, host_values(pc.sort_indices(known.strings)).astype(np.int64))


@dataclass(frozen=True)
class _NewCategories(MergingSink):
    name = "new-categories"
    bins: Mapping[str, FeatureBins]
    budget: CategoryBudget

    def _limit(self, name: str) -> int:
        return max(_NEW_CATEGORIES, len(self.bins[name].points))

    def cost(self, block: Plan) -> Cost:
        names, row_bytes = block.schema.names, block.cost().text_row_bytes + WORD_BYTES
        held = min(max(map(self._limit, names)), block.source.length)
        cost = Bin({name: self.bins[name] for name in names}).cost() + Cost.of(
            scratch("the rows with new categories, and those categories", 3 * WORD_BYTES),
            Buffer("output", "their hash table", "host", held * HASHED_CATEGORY_BYTES, HASHED_CATEGORY_BYTES),
        )
        return self.budget.beside(cost, block, "new categories, in pieces and joined", 2 * held * row_bytes)

    def consume(self, partition: Partition) -> dict[str, pa.Array]:
        bins = {name: self.bins[name] for name in partition.schema.names}
        binner = Binner(bins, partition.backend)
        found: dict[str, pa.Array] = {}
        for batch in partition.scan():
            columns = batch.columns(bins)
            codes = binner(columns)
            new = {name: _unseen(columns[name], codes[name].values, bins[name]) for name in bins}
            found = self.merge([found, {name: each for name, each in new.items() if each is not None}])
            del batch, columns, codes
        return found

    def merge(self, results: Sequence[dict[str, pa.Array]]) -> dict[str, pa.Array]:
        merged = dict(results[0])
        for name, categories in (pair for result in results[1:] for pair in result.items()):
            merged[name] = _united(merged.get(name, categories[:0]), categories)
            self.budget.check(name, 2 * merged[name].nbytes)
            if len(merged[name]) > self._limit(name):
                what = f"column {name!r} has more than {self._limit(name):,} new categories, "
                raise LimitError(
                    Message(what, "the limit for one append: append fewer rows at a time, or ", LEAVE_MISSING)
                )
        return merged
