"""`coltile build`, and `coltile plan`, which makes the same checks and stops short of the jobs."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import typer
from dask.utils import format_bytes

from coltile.cli import say
from coltile.cli.commands import Build
from coltile.cli.opening import (
    Files,
    check_store_name,
    connected,
    flag_names,
    implied_types,
    input_types,
    settings_of,
)
from coltile.cluster.query import explained, open_executor
from coltile.dataset import Dataset, appendable, query_of
from coltile.errors import ArgumentError
from coltile.io.csv import IfPresent, KnownText, type_for
from coltile.io.filesystem import Location, storage_errors
from coltile.io.store.manifest import appended_schema, read_manifest
from coltile.io.store.publishing import check_destination
from coltile.jobs.keys import find_keys
from coltile.jobs.stores.copies import visible
from coltile.jobs.stores.update import check_same_length
from coltile.limits import MAX_BINS, MAX_MANIFEST_BYTES, check_limit, whole_number
from coltile.models.preparation import Preparation
from coltile.plan.building import as_in_store
from coltile.plan.schedule import Resources
from coltile.plan.scoring import made_alike, with_features
from coltile.plan.sources.store import StoreSource
from coltile.types.bins import Bins, FeatureBins, recipes_of
from coltile.types.dtypes import dictionary_type, storage_dtype, value_type
from coltile.types.schema import Schema, require
from coltile.types.text import escaped, listed, plural, printable


@dataclass(frozen=True)
class _Columns:
    saved: list[str]
    binned: list[str]
    categorical: list[str]
    unasked: list[str]
    """Those that are binned only because no flag says otherwise."""


class _Checked:
    """Flags that have passed every check that needs neither a job nor the sources' columns."""

    def __init__(self, flags: Build) -> None:
        self.flags, self.dest = flags, Location.of(flags.dest)
        whole_number("max_bins", flags.most_bins, 2, MAX_BINS)
        if not check_destination(self.dest, flags.mode):
            check_store_name(self.dest)
        self.files = Files(flags)
        changes_a_store = flags.mode in ("append", "update")
        self.stored = visible(read_manifest(self.dest)[1].schema) if changes_a_store else Schema({})
        self.expected: Schema | None = None
        """What the sources must fit: the destination's columns, or those of the bins that were given."""
        self.preparation = Preparation({})
        """Of those columns."""
        if flags.mode == "append":
            self.expected = self.stored
            self.preparation = Preparation({} if flags.prepared is None else self.stored.recipes)
        elif flags.bins is not None:
            self.expected = _read_bins(Location.of(flags.bins))
            unbinned = flag_names([*(flags.drop or ()), *(flags.keep or ())], self.expected.types)
            self.preparation = Preparation(
                {n: each for n, each in self.expected.recipes.items() if n not in unbinned}
            )
        if flags.match is not None:
            require(flags.match, self.stored.types)
        elif flags.mode == "update" and not flags.by_position:
            raise ArgumentError(
                f"cannot update {self.dest}: nothing shows that the source's rows are in its order. "
                "Name a key of both with --match, or vouch for the order with --by-position"
            )

    def csv_types(self) -> dict[str, Any]:
        key = self.stored.select([] if self.flags.match is None else [self.flags.match])
        implied = input_types(self.expected or Schema({}), self.preparation, self.flags.prepared)
        if self.flags.mode == "update" and self.expected is None:
            # An update may change a type, but codes such as 007 must not become numbers for want of their zeros.
            found = {name: type_for(feature) for name, feature in self.stored.bins.items()}
            implied |= {n: IfPresent(t) for n, t in found.items() if isinstance(t, KnownText) and t.are_digits}
        implied |= implied_types(key)
        for name in flag_names(self.flags.drop, implied):
            implied.pop(name, None)
        return implied

    def matched(self, ds: Dataset) -> Dataset:
        query, prepared = query_of(ds), self.flags.prepared
        if self.flags.mode == "append":
            plan = appendable(query, self.stored, prepared)
        elif prepared:
            plan = made_alike(as_in_store(query.plan, self.stored, False), self.preparation.recipes, True, "")
        else:
            plan = as_in_store(with_features(query.plan, self.preparation, prepared), self.stored, False)
        return Dataset(replace(query, plan=plan))

    def columns(self, ds: Dataset) -> _Columns:
        flags, found = self.flags, dict.fromkeys(ds.schema.names)
        keep, drop, categorical, features = (
            flag_names(flag, found) for flag in (flags.keep, flags.drop, flags.categorical, flags.features)
        )
        for name in (*keep, *drop, *categorical, *features):
            require(name, {**found, **(self.expected.types if self.expected else {})})
        if both := [name for name in keep if name in drop]:
            raise ArgumentError(f"{both[0]!r} is named in both --keep and --drop")
        if coded := self.stored.bins.keys() & keep:
            raise ArgumentError(f"column {min(coded)!r} is binned in the store: leave it out of --keep")
        wanted = self.stored.types if flags.mode == "append" else found
        saved = [name for name in wanted if name not in drop]
        # An update bins no column that the store has unbinned, such as a label, unless a flag names it.
        unbinned = set(self.stored.types).difference(self.stored.bins, categorical, features)
        binnable = self.expected.bins if self.expected else [name for name in found if name not in unbinned]
        binned = [name for name in binnable if name not in (*keep, *drop, flags.match)]
        if flags.match is not None and (flags.match not in saved or flags.match in categorical):
            raise ArgumentError(f"--match needs column {flags.match!r} as it is in the source")
        for flag, names in (("--categorical", categorical), ("--feature", features)):
            if strays := [name for name in names if name not in binned]:
                raise ArgumentError(f"{strays[0]!r} is named in {flag}, and also in --keep or --drop")
        if saved in ([], [flags.match]):
            raise ArgumentError("no column is left to save")
        # An update fits new bins, of the kind that the store's were.
        were_categorical = (name for name, each in self.stored.bins.items() if each.categorical and name in binned)
        categorical += [name for name in were_categorical if name not in (*categorical, *features)]
        asked = {*categorical, *features, *self.stored.bins}
        return _Columns(saved, binned, categorical, [] if self.expected else [n for n in binned if n not in asked])

    def reused_bins(self, columns: _Columns) -> Bins | None:
        return None if self.expected is None else Bins({name: self.expected.bins[name] for name in columns.binned})


def _read_bins(location: Location) -> Schema:
    """As binned columns, with their recipes."""
    with storage_errors("read", location):
        if location.fs.isfile(location.path):
            check_limit(f"bytes of {location}", location.fs.size(location.path), MAX_MANIFEST_BYTES)
            bins = Bins.from_json(location.fs.cat_file(location.path))
            return Schema({}).binned(bins).with_recipes(recipes_of(bins))
    if (schema := read_manifest(location)[1].schema).bins:
        return schema.select(schema.bins)
    raise ArgumentError(f"the store at {location} has no binned column to take bins from")


def _resources(flags: Build) -> Resources:
    """Check the device and the workers before there is a Dataset to do it."""
    return open_executor(settings_of(flags)).resources


def build(flags: Build) -> None:
    checked = _Checked(flags)
    with connected(flags), ExitStack() as stack:
        _resources(flags)
        ds = stack.enter_context(checked.files.opened(checked.dest, checked.csv_types()))
        columns = checked.columns(ds := checked.matched(ds))
        ds = ds.select(*columns.saved)
        # A column that cannot be read should stop the command before the fit, even if it is only kept.
        query_of(ds).check()
        rows, bins = ds.count(), checked.reused_bins(columns)
        if flags.mode == "update":
            check_same_length(checked.dest, read_manifest(checked.dest)[1].rows, rows)
        if keys := find_keys(query_of(ds).runner(columns.unasked)):
            say("note", f"kept unbinned as keys: {listed(keys, 20)}; --feature bins such a column all the same")
        if bins is None and (features := [name for name in columns.binned if name not in keys]):
            bins = ds.fit_bins(features, max_bins=flags.most_bins, categorical=columns.categorical)
        saved = (ds.bin(bins) if bins else ds).save(
            flags.dest,
            mode=flags.mode,
            new_categories=flags.new_categories,
            match=flags.match,
            by_position=flags.by_position,
        )
    store, schema = query_of(saved).plan.source, query_of(saved).schema
    assert isinstance(store, StoreSource)
    binned, kept = len(schema.bins), len(schema.types) - len(schema.bins)
    done = plural(rows, "row")
    if flags.mode == "append":
        done = f"appended {done}, for {store.length:,}"
    elif flags.mode == "update":
        done = f"{_changes(checked, columns)}; {done}"
    size = format_bytes(store.stored.total_bytes)
    typer.echo(f"{escaped(flags.dest)}: {done}, {plural(binned, 'binned column')}, {kept:,} kept, {size}")


def _changes(checked: _Checked, columns: _Columns) -> str:
    """The columns that an update adds, and those that it replaces."""
    names = [name for name in columns.saved if name != checked.flags.match]
    added, replaced = ([name for name in names if (name in checked.stored.types) == has] for has in (False, True))
    return "; ".join(
        f"{kind}: {printable(', '.join(each), 200)}"
        for kind, each in (("new", added), ("replaced", replaced))
        if each
    )


def plan(flags: Build) -> None:
    checked = _Checked(flags)
    origin = flags.dest if flags.mode == "append" else flags.bins
    lines = {
        "destination": f"{checked.dest} ({flags.mode})",
        "bins": f"those of {origin}" if origin else f"fitted in a first pass, at most {flags.most_bins:,} each",
    }
    with connected(flags):
        if checked.files.csv:
            resources, size = _resources(flags), format_bytes(sum(file.size for file in checked.files.found))
            lines["source"] = (
                f"{plural(len(checked.files.found), 'CSV file')} of {size}, converted to a store first"
            )
            lines["device"] = f"{resources.device}, {plural(resources.threads, 'task')} at a time"
            lines["memory"] = f"{format_bytes(resources.budget)} for each task"
            lines["partitions"] = "sized once the conversion has found the columns and rows"
            typer.echo(_aligned(lines))
            return
        ds = checked.matched(checked.files.parquet())
        columns = checked.columns(ds)
        ds = ds.select(*columns.saved)
        ds = ds.bin(checked.reused_bins(columns) or _stand_in_bins(ds, columns))
        if flags.mode == "append":
            appended_schema(checked.stored, query_of(ds).schema, checked.dest)
        elif flags.mode == "update":
            check_same_length(checked.dest, read_manifest(checked.dest)[1].rows, ds.count())
            lines["update"] = _changes(checked, columns)
        kept = [name for name in columns.saved if name not in query_of(ds).schema.bins]
        lines["columns"] = f"{len(columns.binned):,} binned; kept: {printable(', '.join(kept) or 'none', 200)}"
        typer.echo(f"{_aligned(lines)}\n{ds.explain()}")


def _aligned(lines: Mapping[str, str]) -> str:
    return "\n".join(explained(name, escaped(text)) for name, text in lines.items())


def _stand_in_bins(ds: Dataset, columns: _Columns) -> Bins:
    """Bins without edges or categories, which size a save of 8-bit codes before any bins are fitted."""
    bins = {}
    for name in columns.binned:
        type = value_type(query_of(ds).schema.type_of(name))
        text_type = dictionary_type(type)
        points = np.empty(0, storage_dtype(type)) if text_type is None else pa.nulls(0, text_type)
        bins[name] = FeatureBins(type, text_type is not None, points)
    return Bins(bins)
