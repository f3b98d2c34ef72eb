"""The commands that take only a store: `info`, `verify` and `compact`."""

import json
import sys
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import typer
from dask.utils import format_bytes
from rich.console import Console
from rich.table import Column, Table

from coltile.binning.histograms.histogram import FeatureHistogram
from coltile.cli.sites import Site
from coltile.dataset import opened_store, query_of
from coltile.io.filesystem.files import Location
from coltile.io.store.manifest import Manifest, read_manifest
from coltile.jobs.stores.copies import visible
from coltile.jobs.stores.verify import verify
from coltile.readers import compact_store, open_store
from coltile.types.display import sparkline
from coltile.types.dtypes import LABELS, kind_of, value_type
from coltile.types.text import escaped, plural, printable
from tileplan import ceil_div

_OFFSET_BYTES = 4
_UNLIMITED_WIDTH = 1000


def stored_bytes(manifest: Manifest) -> int:
    return sum(file.size for file in manifest.files)


def verify_store(path: str, site: Site) -> str:
    ds = open_store(path, **site.options)
    with site.connected():
        rows = verify(query_of(ds).runner())
    return f"{escaped(path)} is intact: {plural(rows, 'row')} of {plural(len(ds.schema), 'column')}"


def compact(path: str, site: Site) -> str:
    location = Location.of(path)
    before = read_manifest(location)[1]
    with site.connected():
        compact_store(path, **site.options)
    after = read_manifest(location)[1]
    old, new = (
        f"{plural(len(each.parts), 'part')} of {format_bytes(stored_bytes(each))}" for each in (before, after)
    )
    return f"{escaped(path)}: {new}, " + (
        "with nothing to merge or clear" if after.parts == before.parts else f"from {old}"
    )


def show_store(path: str, site: Site, as_json: bool) -> None:
    location = Location.of(path)
    generation, manifest = read_manifest(location)
    ds = opened_store(location, generation, manifest, site.settings)
    with site.connected():
        histograms = dict(ds.histogram()) if ds.bins else {}
    rows, size = sum(part.rows for part in manifest.parts), stored_bytes(manifest)
    raw_bytes = sum(
        _binned_bytes(histograms[name], rows)
        if name in histograms
        else _value_bytes(type, rows) + rows * manifest.label_bytes.get(name, 0)
        for name, type in visible(manifest.schema).types.items()
    )
    report = {
        "path": str(location),
        "rows": rows,
        "parts": len(manifest.parts),
        "stored_bytes": size,
        "raw_bytes": raw_bytes,
        "compression": raw_bytes / size if size else None,
        "columns": [
            _column(name, type, histograms.get(name)) for name, type in visible(manifest.schema).types.items()
        ],
    }
    if as_json:
        typer.echo(json.dumps(report))
    else:
        _print(report, histograms)


def _value_bytes(type: pa.DataType, rows: int) -> int:
    return 0 if kind_of(type) in ("null", *LABELS) else ceil_div(rows * value_type(type).bit_width, 8)


def _binned_bytes(histogram: FeatureHistogram, rows: int) -> int:
    """The size of a binned column's values as a plain Arrow array, without a null bitmap."""
    bins = histogram.bins
    if kind_of(bins.type) not in LABELS:
        return _value_bytes(bins.type, rows)
    lengths = pc.binary_length(bins.points).to_numpy()
    return rows * _OFFSET_BYTES + int(lengths @ histogram.counts[1 : 1 + len(lengths)])


def _column(name: str, type: pa.DataType, histogram: FeatureHistogram | None) -> dict[str, Any]:
    if histogram is None:
        return {"name": name, "type": str(type), "kind": "kept"}
    bins = histogram.bins
    return {
        "name": name,
        "type": str(bins.type),
        "kind": "categorical" if bins.categorical else "numeric",
        "bins": bins.num_codes - 1,
        "bits": bins.bits,
        "missing_share": histogram.missing_share,
        "counts": histogram.counts.tolist(),
    }


def _print(report: dict[str, Any], histograms: dict[str, FeatureHistogram]) -> None:
    # A pipe has no width to fit, and a name that was folded could not be searched for.
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    words = [Column(title, overflow="fold") for title in ("column", "type", "kind")]
    numbers = [Column(title, justify="right", no_wrap=True) for title in ("bins", "bits", "missing")]
    table = Table(*words, *numbers, Column("rows by bin", no_wrap=True), box=None, pad_edge=False)
    for column in report["columns"]:
        cells = [escaped(column["name"]), printable(column["type"]), column["kind"]]
        if histogram := histograms.get(column["name"]):
            cells += [f"{column['bins']:,}", str(column["bits"]), f"{column['missing_share']:.1%}"]
            cells.append(sparkline(histogram.counts[1:], 16))
        table.add_row(*cells)
    counts = (
        plural(report["rows"], "row"),
        plural(len(report["columns"]), "column"),
        plural(report["parts"], "part"),
    )
    sizes = f"{format_bytes(report['stored_bytes'])} stored, about {format_bytes(report['raw_bytes'])} raw"
    ratio = f": {report['compression']:.1f}x compression" if report["compression"] else ""
    console.print(f"{escaped(report['path'])}\n{', '.join(counts)}\n{sizes}{ratio}\n", soft_wrap=True)
    console.print(table)
