"""Give new rows the bins of a store: extend its categories, and say what its edges lose."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from coltile.errors import ColumnTypeError, DataError, Message
from coltile.expr import col
from coltile.jobs.bins.histogram import audited
from coltile.jobs.bins.new_categories import LEAVE_MISSING, extended_bins
from coltile.jobs.runner import Runner
from coltile.plan import building
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import common_type, kind_of
from coltile.types.schema import Schema

_LISTED_COLUMNS = 8
_STRAY_SHARE = 0.001
"""Any new rows have a few values beyond those of a sample. Up to this share, that is no news."""
REFIT = "fit new bins to all rows, and replace the column with an update"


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
