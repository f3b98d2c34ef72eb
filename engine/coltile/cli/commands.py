"""The commands and their flags."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from coltile.version import __version__

if TYPE_CHECKING:
    from coltile.cli.sites import Site

app = typer.Typer(
    help="Bin tables larger than memory once, into a store that you can slice any way and train from.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DRIFTED = 3
"""The exit status of `drift` when it ran well and found some."""

_COLUMNS, _CSV, _JOB = "Columns (repeat a flag, or separate names with commas)", "CSV", "Where it runs"


def _flag(name: str, value: str | None, help: str, panel: str | None = None) -> Any:
    return typer.Option(name, metavar=value, help=help, rich_help_panel=panel, show_default=False)


Names = list[str] | None
Store = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URL.")]
MissingColumns = Annotated[
    str, _flag("--missing-columns", "error|null", "What a Parquet file that lacks a column gives (error).")
]
Delta = Annotated[bool, _flag("--delta", None, "SOURCE is a Delta table: read its current rows.")]
Separator = Annotated[str | None, _flag("--separator", "TEXT", r"Between fields; \t is a tab.", _CSV)]
Decimal = Annotated[str | None, _flag("--decimal", "CHAR", "The decimal mark, if not a point.", _CSV)]
Header = Annotated[bool | None, _flag("--header/--no-header", None, "Whether the first line has names.", _CSV)]
SkipRows = Annotated[int | None, _flag("--skip-rows", "N", "Lines to skip at the top of a file.", _CSV)]
Encoding = Annotated[str | None, _flag("--encoding", "NAME", "The encoding, if not UTF-8.", _CSV)]
Nulls = Annotated[Names, _flag("--null", "TEXT", "Means missing (NA, N/A). Repeatable.", _CSV)]
Types = Annotated[Names, _flag("--type", "NAME=TYPE", "A column's type: zip=string. Repeatable.", _CSV)]
Scheduler = Annotated[str | None, _flag("--scheduler", "ADDRESS", "Run on this Dask scheduler's cluster.", _JOB)]
Workers = Annotated[int | None, _flag("--workers", "N", "Start N local worker processes for this job.", _JOB)]
Device = Annotated[str, _flag("--device", "DEVICE", "auto (the default), cpu, cuda or cuda:N.", _JOB)]
Memory = Annotated[str | None, _flag("--memory", "SIZE", "The working memory of one task, such as 256MiB.", _JOB)]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"coltile {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command("plan", help="Show what build would do with the same arguments. Runs no job and writes nothing.")
@app.command("build", help="Fit bins to Parquet or CSV files, and save the binned rows as a store.")
def _build(
    context: typer.Context,
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help="Files, folders, globs or URLs.")],
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The store's folder or URL.")],
    append: Annotated[bool, _flag("--append", None, "Add the rows to DEST, with its columns and bins.")] = False,
    extend: Annotated[bool, _flag("--extend", None, "Append, and give new labels codes of their own.")] = False,
    update: Annotated[
        bool, _flag("--update", None, "Add or replace columns of DEST, which has the same rows.")
    ] = False,
    match: Annotated[
        str | None, _flag("--match", "NAME", "With --update: a column of both, which must agree row by row.")
    ] = None,
    overwrite: Annotated[bool, _flag("--overwrite", None, "Replace the store at DEST.")] = False,
    keep: Annotated[Names, _flag("--keep", "NAME", "Save this column unbinned, as for a label.", _COLUMNS)] = None,
    drop: Annotated[Names, _flag("--drop", "NAME", "Leave this column out.", _COLUMNS)] = None,
    categorical: Annotated[
        Names, _flag("--categorical", "NAME", "Give each value its own code, as text gets.", _COLUMNS)
    ] = None,
    max_bins: Annotated[int | None, _flag("--max-bins", "N", "The most bins of a numeric column (255).")] = None,
    bins: Annotated[
        str | None, _flag("--bins", "PATH", "Use the bins of this store or JSON file, and fit none.")
    ] = None,
    missing_columns: MissingColumns = "error",
    delta: Delta = False,
    separator: Separator = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_rows: SkipRows = None,
    encoding: Encoding = None,
    nulls: Nulls = None,
    types: Types = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    memory: Memory = None,
) -> None:
    appending = {"--extend" if extend else "--append": append or extend}
    _at_most_one({**appending, "--update": update, "--overwrite": overwrite})
    _at_most_one({**appending, "--bins": bins is not None, "--max-bins": max_bins is not None})
    _at_most_one({**appending, "--bins": bins is not None, "--categorical": bool(categorical)})
    if match is not None and not update:
        raise typer.BadParameter("--match has no meaning without --update")
    csv = _csv_options(separator, decimal, header, skip_rows, encoding, nulls, types)
    site = _site(scheduler, workers, device, memory)

    from coltile.cli import building
    from coltile.cli.sources import Sources

    request = building.Request(
        sources=Sources(sources, csv, missing_columns, delta),
        dest=dest,
        mode="append" if append or extend else "update" if update else "overwrite" if overwrite else "create",
        keep=keep or [],
        drop=drop or [],
        categorical=categorical or [],
        max_bins=255 if max_bins is None else max_bins,
        bins=bins,
        extend=extend,
        match=match,
    )
    typer.echo((building.plan if context.info_name == "plan" else building.build)(request, site))


@app.command("info", help="Show a store's rows and sizes, and the bins and histogram of each column.")
def _info(
    store: Store,
    as_json: Annotated[bool, _flag("--json", None, "Print JSON, with the count of every code.")] = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    memory: Memory = None,
) -> None:
    site = _site(scheduler, workers, device, memory)

    from coltile.cli.describing import show_store

    show_store(store, site, as_json)


@app.command("verify", help="Read every column of a store under its checksums.")
def _verify(
    store: Store,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    memory: Memory = None,
) -> None:
    site = _site(scheduler, workers, device, memory)

    from coltile.cli.describing import verify_store

    typer.echo(verify_store(store, site))


@app.command("compact", help="Merge a store's small parts, and clear the columns that updates have left dead.")
def _compact(
    store: Store,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    memory: Memory = None,
) -> None:
    site = _site(scheduler, workers, device, memory)

    from coltile.cli.describing import compact

    typer.echo(compact(store, site))


@app.command(
    "drift", help=f"Compare new rows with a store's. The exit status is {DRIFTED} if a column has drifted."
)
def _drift(
    store: Store,
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE", help="Files, folders, globs or URLs, or a store.")
    ],
    threshold: Annotated[
        float, _flag("--threshold", "PSI", "The stability index, above its noise, that counts as drift (0.25).")
    ] = 0.25,
    drop: Annotated[Names, _flag("--drop", "NAME", "Do not compare this column.", _COLUMNS)] = None,
    as_json: Annotated[bool, _flag("--json", None, "Print JSON.")] = False,
    missing_columns: MissingColumns = "error",
    delta: Delta = False,
    separator: Separator = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_rows: SkipRows = None,
    encoding: Encoding = None,
    nulls: Nulls = None,
    types: Types = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    memory: Memory = None,
) -> None:
    if not 0 <= threshold < math.inf:
        raise typer.BadParameter(f"--threshold must be a number from 0 up, not {threshold}")
    csv = _csv_options(separator, decimal, header, skip_rows, encoding, nulls, types)
    site = _site(scheduler, workers, device, memory)

    from coltile.cli.drifting import show_drift
    from coltile.cli.sources import Sources

    if show_drift(store, Sources(sources, csv, missing_columns, delta), drop or [], threshold, site, as_json):
        raise typer.Exit(DRIFTED)


def _csv_options(
    separator: str | None,
    decimal: str | None,
    header: bool | None,
    skip_rows: int | None,
    encoding: str | None,
    nulls: Names,
    types: Names,
) -> dict[str, Any]:
    """Those that were given, as `import_csv` takes them."""
    if malformed := [pair for pair in types or () if "=" not in pair]:
        raise typer.BadParameter(f"--type takes NAME=TYPE, not {malformed[0]!r}")
    options = {
        "separator": separator and separator.replace(r"\t", "\t"),
        "decimal": decimal,
        "header": header,
        "skip_rows": skip_rows,
        "encoding": encoding,
        "null_values": nulls or None,
        "types": dict(pair.rsplit("=", 1) for pair in types) if types else None,
    }
    return {option: value for option, value in options.items() if value is not None}


def _at_most_one(flags: dict[str, bool]) -> None:
    if len(given := [flag for flag, is_given in flags.items() if is_given]) > 1:
        raise typer.BadParameter(f"{given[0]} and {given[1]} cannot be used together")


def _site(scheduler: str | None, workers: int | None, device: str, memory: str | None) -> "Site":
    _at_most_one({"--scheduler": scheduler is not None, "--workers": workers is not None})
    if workers is not None and workers < 1:
        raise typer.BadParameter(f"--workers must be at least 1, not {workers}")
    if workers is not None and device.startswith("cuda:"):
        raise typer.BadParameter("--workers gives each worker its own GPU: choose them with CUDA_VISIBLE_DEVICES")

    from coltile.cli.sites import Site
    from coltile.cluster.settings import Settings

    return Site(scheduler, workers, Settings.of(device, memory, None))
