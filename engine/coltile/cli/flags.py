"""The flags that several commands take."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from coltile.cli.sites import Site

COLUMNS, _CSV, _JOB = "Columns (repeat a flag, or separate names with commas)", "CSV", "Where it runs"


def flag(name: str, value: str | None, help: str, panel: str | None = None) -> Any:
    return typer.Option(name, metavar=value, help=help, rich_help_panel=panel, show_default=False)


Names = list[str] | None
Store = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URL.")]
MissingColumns = Annotated[
    str, flag("--missing-columns", "error|null", "What a Parquet file that lacks a column gives (error).")
]
Delta = Annotated[bool, flag("--delta", None, "SOURCE is a Delta table: read its current rows.")]
Separator = Annotated[str | None, flag("--separator", "TEXT", r"Between fields; \t is a tab.", _CSV)]
Quote = Annotated[str | None, flag("--quote", "CHAR", "What encloses a field; '' means nothing does.", _CSV)]
Decimal = Annotated[str | None, flag("--decimal", "CHAR", "The decimal mark, . or , (found).", _CSV)]
Header = Annotated[bool | None, flag("--header/--no-header", None, "Whether the first line has names.", _CSV)]
SkipRows = Annotated[int | None, flag("--skip-rows", "N", "Lines to skip at the top of a file.", _CSV)]
SkipFooter = Annotated[int | None, flag("--skip-footer", "N", "Lines of totals or notes at the end.", _CSV)]
Encoding = Annotated[str | None, flag("--encoding", "NAME", "The encoding, if not UTF-8.", _CSV)]
Nulls = Annotated[
    Names, flag("--null", "TEXT", "Means missing, in place of NA, NULL and the like. Repeatable.", _CSV)
]
Types = Annotated[Names, flag("--type", "NAME=TYPE", "A column's type: zip=string. Repeatable.", _CSV)]
Scheduler = Annotated[str | None, flag("--scheduler", "ADDRESS", "Run on this Dask scheduler's cluster.", _JOB)]
Workers = Annotated[int | None, flag("--workers", "N", "Start N local worker processes for this job.", _JOB)]
Device = Annotated[str, flag("--device", "DEVICE", "auto (the default), cpu, cuda or cuda:N.", _JOB)]
Memory = Annotated[str | None, flag("--memory", "SIZE", "The working memory of one task, such as 256MiB.", _JOB)]


def csv_options(
    separator: str | None,
    quote: str | None,
    decimal: str | None,
    header: bool | None,
    skip_rows: int | None,
    skip_footer: int | None,
    encoding: str | None,
    nulls: Names,
    types: Names,
) -> dict[str, Any]:
    """Those that were given, as `import_csv` takes them."""
    if malformed := [pair for pair in types or () if "=" not in pair]:
        raise typer.BadParameter(f"--type takes NAME=TYPE, not {malformed[0]!r}")
    options = {
        "separator": separator and separator.replace(r"\t", "\t"),
        "quote": quote,
        "decimal": decimal,
        "header": header,
        "skip_rows": skip_rows,
        "skip_footer": skip_footer,
        "encoding": encoding,
        "null_values": nulls or None,
        "types": dict(pair.rsplit("=", 1) for pair in types) if types else None,
    }
    return {option: value for option, value in options.items() if value is not None}


def at_most_one(flags: dict[str, bool]) -> None:
    if len(given := [flag for flag, is_given in flags.items() if is_given]) > 1:
        raise typer.BadParameter(f"{given[0]} and {given[1]} cannot be used together")


def site_of(scheduler: str | None, workers: int | None, device: str, memory: str | None) -> "Site":
    at_most_one({"--scheduler": scheduler is not None, "--workers": workers is not None})
    if workers is not None and workers < 1:
        raise typer.BadParameter(f"--workers must be at least 1, not {workers}")
    if workers is not None and device.startswith("cuda:"):
        raise typer.BadParameter("--workers gives each worker its own GPU: choose them with CUDA_VISIBLE_DEVICES")

    from coltile.cli.sites import Site
    from coltile.cluster.settings import Settings

    return Site(scheduler, workers, Settings.of(device, memory, None))
