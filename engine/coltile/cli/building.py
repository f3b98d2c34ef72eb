"""`coltile build`, and `coltile plan`, which makes the same checks and stops short of the jobs."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from dask.utils import format_bytes

from coltile.cli.describing import stored_bytes
from coltile.cli.sites import Site
from coltile.cli.sources import are_csv, check_store_name, implied_types, imported
from coltile.cluster.query import open_executor
from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError
from coltile.io.files import Location, storage_errors
from coltile.io.finding import find_files
from coltile.io.store.appending import appended_schema
from coltile.io.store.manifest import read_manifest
from coltile.io.store.publishing import check_destination
from coltile.plan.schedule import Resources
from coltile.present.text import escaped, plural, printable
from coltile.readers import read_delta, read_parquet
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import label_type, storage_dtype, value_type
from coltile.types.limits import MAX_BINS, MAX_MANIFEST_BYTES, check_limit, whole_number
from coltile.types.schema import Schema, require


@dataclass(frozen=True)
class Request:
    sources: Sequence[str]
    dest: str
    mode: str
    keep: Sequence[str]
    drop: Sequence[str]
    categorical: Sequence[str]
    max_bins: int
    bins: str | None
    csv: Mapping[str, Any]
    """The options of `import_csv` that were given."""
    missing_columns: str = "error"
    delta: bool = False


@dataclass(frozen=True)
class _Columns:
    saved: list[str]
    binned: list[str]
    categorical: list[str]


class _Checked:
    """A request that has passed every check that needs neither a job nor the sources' columns."""

    def __init__(self, request: Request) -> None:
        self.request, self.dest = request, Location.of(request.dest)
        whole_number("max_bins", request.max_bins, 2, MAX_BINS)
        if not check_destination(self.dest, request.mode):
            check_store_name(self.dest)
        if request.delta and (len(request.sources) > 1 or request.csv):
            raise ArgumentError("--delta takes one source, the table's folder, and no CSV flags")
        self.files = [] if request.delta else find_files(request.sources)
        self.csv = are_csv(self.files, bool(request.csv))
        if self.csv and request.missing_columns != "error":
            raise ArgumentError("--missing-columns is for Parquet files")
        self.expected: Schema | None = None
        """What the sources must fit: the destination's columns, or those of the bins that were given."""
        if request.mode == "append":
            self.expected = read_manifest(self.dest)[1].schema
        elif request.bins is not None:
            self.expected = Schema({}).binned(_read_bins(Location.of(request.bins)))

    def parquet(self, site: Site) -> Dataset:
        if self.request.delta:
            return read_delta(self.request.sources[0], **site.options)
        return read_parquet(self.request.sources, missing_columns=self.request.missing_columns, **site.options)

    def csv_options(self) -> dict[str, Any]:
        implied = implied_types(self.expected or Schema({}))
        for name in _names(self.request.drop, implied):
            implied.pop(name, None)
        return {**self.request.csv, "types": implied | self.request.csv.get("types", {})}

    def columns(self, ds: Dataset) -> _Columns:
        request, found = self.request, dict.fromkeys(ds.schema.names)
        keep, drop, categorical = (
            _names(flag, found) for flag in (request.keep, request.drop, request.categorical)
        )
        for name in (*keep, *drop, *categorical):
            require(name, {**found, **(self.expected.types if self.expected else {})})
        if both := [name for name in keep if name in drop]:
            raise ArgumentError(f"{both[0]!r} is named in both --keep and --drop")
        if request.mode == "append" and self.expected and (coded := self.expected.bins.keys() & keep):
            raise ArgumentError(f"column {min(coded)!r} is binned in the store: leave it out of --keep")
        wanted = self.expected.types if self.expected and request.mode == "append" else found
        saved = [name for name in wanted if name not in drop]
        binnable = self.expected.bins if self.expected else found
        binned = [name for name in binnable if name not in keep and name not in drop]
        if strays := [name for name in categorical if name not in binned]:
            raise ArgumentError(f"{strays[0]!r} is named in --categorical, and also in --keep or --drop")
        if not saved:
            raise ArgumentError("no column is left to save")
        return _Columns(saved, binned, categorical)

    def reused_bins(self, columns: _Columns) -> Bins | None:
        return None if self.expected is None else Bins({name: self.expected.bins[name] for name in columns.binned})


def _names(given: Sequence[str], known: Collection[str]) -> list[str]:
    """A comma separates names, unless it is part of a column's name."""
    return list(dict.fromkeys(name for text in given for name in ([text] if text in known else text.split(","))))


def _read_bins(location: Location) -> Mapping[str, FeatureBins]:
    with storage_errors("read", location):
        if location.fs.isfile(location.path):
            check_limit(f"bytes of {location}", location.fs.size(location.path), MAX_MANIFEST_BYTES)
            return Bins.from_json(location.fs.cat_file(location.path))
    if bins := read_manifest(location)[1].schema.bins:
        return bins
    raise ArgumentError(f"the store at {location} has no binned column to take bins from")


def _resources(site: Site) -> Resources:
    """Check the device and the workers before there is a Dataset to do it."""
    return open_executor(site.settings).resources


def build(request: Request, site: Site) -> str:
    checked = _Checked(request)
    with site.connected(), ExitStack() as stack:
        _resources(site)
        if checked.csv:
            ds = stack.enter_context(imported(request.sources, checked.dest, checked.csv_options() | site.options))
        else:
            ds = checked.parquet(site)
        columns = checked.columns(ds)
        ds = ds.select(*columns.saved)
        # A column that cannot be read should stop the command before the fit, even if it is only kept.
        query_of(ds).check()
        bins = checked.reused_bins(columns)
        if bins is None and columns.binned:
            bins = ds.fit_bins(columns.binned, max_bins=request.max_bins, categorical=columns.categorical)
        rows = ds.count()
        total = (ds.bin(bins) if bins else ds).save(request.dest, mode=request.mode).count()
    added = f"appended {plural(rows, 'row')}, for {total:,}" if request.mode == "append" else plural(rows, "row")
    kept, size = len(columns.saved) - len(columns.binned), stored_bytes(read_manifest(checked.dest)[1])
    binned = plural(len(columns.binned), "binned column")
    return f"{escaped(request.dest)}: {added}, {binned}, {kept:,} kept, {format_bytes(size)}"


def plan(request: Request, site: Site) -> str:
    checked = _Checked(request)
    origin = request.dest if request.mode == "append" else request.bins
    lines = {
        "destination": f"{checked.dest} ({request.mode})",
        "bins": f"those of {origin}" if origin else f"fitted in a first pass, at most {request.max_bins:,} each",
    }
    with site.connected():
        if checked.csv:
            resources, size = _resources(site), format_bytes(sum(file.size for file in checked.files))
            lines["source"] = f"{plural(len(checked.files), 'CSV file')} of {size}, converted to a store first"
            lines["device"] = f"{resources.device}, {plural(resources.threads, 'task')} at a time"
            lines["memory"] = f"{format_bytes(resources.budget)} for each task"
            lines["partitions"] = "sized once the conversion has found the columns and rows"
            return _aligned(lines)
        ds = checked.parquet(site)
        columns = checked.columns(ds)
        ds = ds.select(*columns.saved)
        ds = ds.bin(checked.reused_bins(columns) or _stand_in_bins(ds, columns))
        if checked.expected and request.mode == "append":
            appended_schema(checked.expected, query_of(ds).schema, checked.dest)
        kept = [name for name in columns.saved if name not in query_of(ds).schema.bins]
        lines["columns"] = f"{len(columns.binned):,} binned; kept: {printable(', '.join(kept) or 'none', 200)}"
        return f"{_aligned(lines)}\n{ds.explain()}"


def _aligned(lines: Mapping[str, str]) -> str:
    return "\n".join(f"{name + ':':<17}{escaped(text)}" for name, text in lines.items())


def _stand_in_bins(ds: Dataset, columns: _Columns) -> Bins:
    """Bins without edges or categories, which size a save of 8-bit codes before any bins are fitted."""
    bins = {}
    for name in columns.binned:
        type = value_type(query_of(ds).schema.type_of(name))
        labels = label_type(type)
        points = np.empty(0, storage_dtype(type)) if labels is None else pa.nulls(0, labels)
        bins[name] = FeatureBins(type, labels is not None, points)
    return Bins(bins)
