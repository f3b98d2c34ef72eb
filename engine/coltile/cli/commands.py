"""The commands and their flags."""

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

_COLUMNS, _CSV, _JOB = "Columns (repeat a flag, or separate names with commas)", "CSV", "Where it runs"


def _flag(name: str, value: str | None, help: str, panel: str | None = None) -> Any:
    return typer.Option(name, metavar=value, help=help, rich_help_panel=panel, show_default=False)


Names = list[str] | None
Store = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URL.")]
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
    missing_columns: Annotated[
        str, _flag("--missing-columns", "error|null", "What a Parquet file that lacks a column gives (error).")
    ] = "error",
    delta: Annotated[bool, _flag("--delta", None, "SOURCE is a Delta table: read its current rows.")] = False,
    separator: Annotated[str | None, _flag("--separator", "TEXT", r"Between fields; \t is a tab.", _CSV)] = None,
    decimal: Annotated[str | None, _flag("--decimal", "CHAR", "The decimal mark, if not a point.", _CSV)] = None,
    header: Annotated[
        bool | None, _flag("--header/--no-header", None, "Whether the first line has names.", _CSV)
    ] = None,
    skip_rows: Annotated[int | None, _flag("--skip-rows", "N", "Lines to skip at the top of a file.", _CSV)] = None,
    encoding: Annotated[str | None, _flag("--encoding", "NAME", "The encoding, if not UTF-8.", _CSV)] = None,
    nulls: Annotated[Names, _flag("--null", "TEXT", "Means missing (NA, N/A). Repeatable.", _CSV)] = None,
    types: Annotated[Names, _flag("--type", "NAME=TYPE", "A column's type: zip=string. Repeatable.", _CSV)] = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    memory: Memory = None,
) -> None:
    _at_most_one({"--append": append, "--overwrite": overwrite})
    _at_most_one({"--append": append, "--bins": bins is not None, "--max-bins": max_bins is not None})
    _at_most_one({"--append": append, "--bins": bins is not None, "--categorical": bool(categorical)})
    if malformed := [pair for pair in types or () if "=" not in pair]:
        raise typer.BadParameter(f"--type takes NAME=TYPE, not {malformed[0]!r}")
    csv = {
        "separator": separator and separator.replace(r"\t", "\t"),
        "decimal": decimal,
        "header": header,
        "skip_rows": skip_rows,
        "encoding": encoding,
        "null_values": nulls or None,
        "types": dict(pair.rsplit("=", 1) for pair in types) if types else None,
    }
    site = _site(scheduler, workers, device, memory)

    from coltile.cli import building

    request = building.Request(
        sources=sources,
        dest=dest,
        mode="append" if append else "overwrite" if overwrite else "create",
        keep=keep or [],
        drop=drop or [],
        categorical=categorical or [],
        max_bins=255 if max_bins is None else max_bins,
        bins=bins,
        csv={option: value for option, value in csv.items() if value is not None},
        missing_columns=missing_columns,
        delta=delta,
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
