"""`coltile info`: a store's sizes, and the bins and histogram of each column, or what a model is."""

import json
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import typer
from dask.utils import format_bytes
from rich.console import Console
from rich.table import Column, Table

from coltile.binning.histograms import FeatureHistogram
from coltile.cli.commands import Info
from coltile.cli.opening import connected, settings_of
from coltile.dataset import opened_store
from coltile.io.filesystem import Location
from coltile.io.store.manifest import read_manifest
from coltile.jobs.stores.copies import visible
from coltile.models.file import is_model_file
from coltile.models.formats import objective_name
from coltile.models.model import load_model, trained_of
from coltile.types.display import aligned, cell_text, sparkline
from coltile.types.dtypes import STRINGS, kind_of, value_type
from coltile.types.text import escaped, plural, printable
from tileplan import ceil_div

_OFFSET_BYTES = 4
_UNLIMITED_WIDTH = 1000


def info(flags: Info) -> None:
    location = Location.of(flags.store)
    if location.local and (path := Path(location.path)).is_file() and is_model_file(path):
        _of_model(path, flags.as_json)
        return
    generation, manifest = read_manifest(location)
    ds = opened_store(location, generation, manifest, settings_of(flags))
    with connected(flags):
        histograms = dict(ds.histogram()) if ds.bins else {}
    rows, size = sum(part.rows for part in manifest.parts), sum(file.size for file in manifest.files)
    raw_bytes = sum(
        _binned_bytes(histograms[name], rows)
        if name in histograms
        else _value_bytes(type, rows) + rows * manifest.text_widths.get(name, 0)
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
    if flags.as_json:
        typer.echo(json.dumps(report))
    else:
        _print(report, histograms)


def _of_model(path: Path, as_json: bool) -> None:
    model = load_model(path)
    trained, features = trained_of(model), []
    for name, share in zip(*model.importance().to_pydict().values(), strict=True):
        bins = model.bins[name]
        kind = "categorical" if bins.categorical else "numeric"
        features.append(
            {"name": name, "type": str(bins.type), "kind": kind, "bins": bins.num_codes - 1, "importance": share}
        )
    facts = {
        "path": str(path),
        "trainer": trained.trainer,
        "objective": objective_name(trained),
        "classes": None if model.classes is None else model.classes.tolist(),
        "offsets": list(trained.offsets),
        "best_iteration": model.best_iteration,
        "best_score": model.best_score,
    }
    if as_json:
        typer.echo(json.dumps(facts | {"features": features}, default=str))
        return
    known = [[name, printable(cell_text(value), 200)] for name, value in facts.items() if value not in (None, [])]
    shown = [each | {"importance": f"{each['importance']:.1%}"} for each in features]
    table = [["feature", *list(shown[0])[1:]], *([escaped(value) for value in each.values()] for each in shown)]
    typer.echo("\n".join([*aligned(known), "", *aligned(table)]))


def _value_bytes(type: pa.DataType, rows: int) -> int:
    return 0 if kind_of(type) in ("null", *STRINGS) else ceil_div(rows * value_type(type).bit_width, 8)


def _binned_bytes(histogram: FeatureHistogram, rows: int) -> int:
    """The size of a binned column's values as a plain Arrow array, without a null bitmap."""
    bins = histogram.bins
    if kind_of(bins.type) not in STRINGS:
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
