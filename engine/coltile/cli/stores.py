"""`coltile verify`, `compact` and `drift`: look after a store, and tell whether new rows are still like its own."""

import json
from typing import Any

import typer
from dask.utils import format_bytes

from coltile.binning.histograms import Histogram
from coltile.cli.commands import DRIFTED, Drift, OnStore
from coltile.cli.opening import connected, flag_names, input_types, store_or_files
from coltile.dataset import query_of
from coltile.errors import ArgumentError, ColumnNotFoundError
from coltile.io.filesystem import Location
from coltile.io.store.manifest import Manifest, read_manifest
from coltile.jobs.stores.maintenance import verify as verified_rows
from coltile.models.preparation import Preparation
from coltile.readers import compact_store, open_store
from coltile.training.scoring import with_features
from coltile.types.bins import Bins
from coltile.types.display import aligned
from coltile.types.schema import require
from coltile.types.text import escaped, plural


def verify(flags: OnStore) -> None:
    ds = open_store(flags.store, **flags.options)
    with connected(flags):
        rows = verified_rows(query_of(ds).runner())
    typer.echo(f"{escaped(flags.store)} is intact: {plural(rows, 'row')} of {plural(len(ds.schema), 'column')}")


def compact(flags: OnStore) -> None:
    location = Location.of(flags.store)
    before = read_manifest(location)[1]
    with connected(flags):
        compact_store(flags.store, **flags.options)
    after = read_manifest(location)[1]
    change = "with nothing to merge or clear" if after.parts == before.parts else f"from {_size(before)}"
    typer.echo(f"{escaped(flags.store)}: {_size(after)}, {change}")


def _size(manifest: Manifest) -> str:
    return f"{plural(len(manifest.parts), 'part')} of {format_bytes(sum(file.size for file in manifest.files))}"


def drift(flags: Drift) -> None:
    path, threshold = flags.store, flags.threshold
    store = open_store(path, **flags.options)
    schema = query_of(store).schema
    for name in (dropped := flag_names(flags.drop, schema.types)):
        require(name, schema.types)
    if not (names := [name for name in schema.bins if name not in dropped]):
        raise ArgumentError(f"the store at {path} has no binned column to compare")
    compared = schema.select(names)
    preparation = Preparation(compared.recipes)
    with (
        connected(flags),
        store_or_files(flags, Location.of(path), input_types(compared, preparation, flags.prepared)) as rows,
    ):
        rows = with_features(rows, preparation, flags.prepared)
        theirs = query_of(rows).schema
        if lacking := [name for name in names if name not in theirs.types]:
            raise ColumnNotFoundError(f"the source has no column {lacking[0]!r}: leave it out with --drop")
        raw = Bins({name: schema.bins[name] for name in names if name not in theirs.bins})
        new, old = rows.bin(raw).histogram(names), store.histogram(names)
    columns = [row | {"drifted": row["psi"] - row["noise"] > threshold} for row in old.drift(new).to_pylist()]
    report = {
        "path": str(Location.of(path)),
        "rows": _rows(old),
        "other_rows": _rows(new),
        "threshold": threshold,
        "drifted": [column["feature"] for column in columns if column["drifted"]],
        "columns": columns,
    }
    typer.echo(json.dumps(report) if flags.as_json else _text(report))
    if report["drifted"]:
        raise typer.Exit(DRIFTED)


def _rows(histogram: Histogram) -> int:
    return int(next(iter(histogram.values())).counts.sum())


def _text(report: dict[str, Any]) -> str:
    lines = [["column", "psi", "noise", "missing in the store", "in the source", ""]]
    for column in report["columns"]:
        indexes = [f"{column[key]:.3f}" for key in ("psi", "noise")]
        shares = [f"{column[key]:.1%}" for key in ("missing", "other_missing")]
        lines.append([escaped(column["feature"]), *indexes, *shares, "drifted" if column["drifted"] else ""])
    verdict = f"{len(report['drifted']):,} of {plural(len(report['columns']), 'column')} drifted"
    compared = f"{plural(report['other_rows'], 'row')} against the store's {report['rows']:,}"
    return "\n".join([*aligned(lines), f"{verdict} past {report['threshold']:g}, in {compared}"])
