"""The commands, and the flags of those that make and inspect stores."""

import math
from typing import Annotated

import typer

from coltile.cli.flags import (
    COLUMNS,
    Decimal,
    Delta,
    Device,
    Encoding,
    Header,
    Memory,
    MissingColumns,
    Names,
    Nulls,
    Quote,
    Scheduler,
    Separator,
    SkipFooter,
    SkipRows,
    Store,
    Types,
    Workers,
    at_most_one,
    csv_options,
    flag,
    site_of,
)
from coltile.cli.model_commands import score, train
from coltile.version import __version__

app = typer.Typer(
    help="Bin tables larger than memory once, into a store that you can slice any way and train from.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DRIFTED = 3
"""The exit status of `drift` when it ran well and found some."""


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
    append: Annotated[bool, flag("--append", None, "Add the rows to DEST, with its columns and bins.")] = False,
    extend: Annotated[
        bool, flag("--extend", None, "Append, and give new categories codes, as is the default.")
    ] = False,
    new_categories: Annotated[
        str, flag("--new-categories", "HOW", "With --append: extend the bins by them, or leave them missing.")
    ] = "extend",
    update: Annotated[
        bool, flag("--update", None, "Add or replace columns of DEST, which has the same rows.")
    ] = False,
    match: Annotated[
        str | None, flag("--match", "NAME", "With --update: a column of both, which must agree row by row.")
    ] = None,
    by_position: Annotated[
        bool, flag("--by-position", None, "With --update: trust the rows to be in the store's order.")
    ] = False,
    overwrite: Annotated[bool, flag("--overwrite", None, "Replace the store at DEST.")] = False,
    keep: Annotated[Names, flag("--keep", "NAME", "Save this column unbinned, as for a label.", COLUMNS)] = None,
    drop: Annotated[Names, flag("--drop", "NAME", "Leave this column out.", COLUMNS)] = None,
    feature: Annotated[
        Names, flag("--feature", "NAME", "Bin this column even if it looks like a key.", COLUMNS)
    ] = None,
    categorical: Annotated[
        Names, flag("--categorical", "NAME", "Give each value its own code, as text gets.", COLUMNS)
    ] = None,
    max_bins: Annotated[int | None, flag("--max-bins", "N", "The most bins of a numeric column (255).")] = None,
    bins: Annotated[
        str | None, flag("--bins", "PATH", "Use the bins of this store or JSON file, and fit none.")
    ] = None,
    missing_columns: MissingColumns = "error",
    delta: Delta = False,
    separator: Separator = None,
    quote: Quote = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_rows: SkipRows = None,
    skip_footer: SkipFooter = None,
    encoding: Encoding = None,
    nulls: Nulls = None,
    types: Types = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    memory: Memory = None,
) -> None:
    appending = {"--extend" if extend else "--append": append or extend}
    at_most_one({**appending, "--update": update, "--overwrite": overwrite})
    at_most_one({**appending, "--bins": bins is not None, "--max-bins": max_bins is not None})
    at_most_one({**appending, "--bins": bins is not None, "--categorical": bool(categorical)})
    at_most_one({**appending, "--bins": bins is not None, "--feature": bool(feature)})
    if (match is not None or by_position) and not update:
        raise typer.BadParameter(f"{'--by-position' if by_position else '--match'} has no meaning without --update")
    if new_categories != "extend" and (new_categories != "missing" or not append or extend):
        raise typer.BadParameter("--new-categories goes with --append, and is extend or missing")
    csv = csv_options(separator, quote, decimal, header, skip_rows, skip_footer, encoding, nulls, types)
    site = site_of(scheduler, workers, device, memory)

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
        features=feature or [],
        new_categories=new_categories,
        match=match,
        by_position=by_position,
    )
    typer.echo((building.plan if context.info_name == "plan" else building.build)(request, site))


app.command("train", help="Train on a store and save the model. Prints its metric and leading features.")(train)
app.command("score", help="Write a model's scores for files or a store, as a folder of Parquet files.")(score)


@app.command("info", help="Show a store's rows and sizes, and the bins and histogram of each column.")
def _info(
    store: Store,
    as_json: Annotated[bool, flag("--json", None, "Print JSON, with the count of every code.")] = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    memory: Memory = None,
) -> None:
    site = site_of(scheduler, workers, device, memory)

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
    site = site_of(scheduler, workers, device, memory)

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
    site = site_of(scheduler, workers, device, memory)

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
        float, flag("--threshold", "PSI", "The stability index, above its noise, that counts as drift (0.25).")
    ] = 0.25,
    drop: Annotated[Names, flag("--drop", "NAME", "Do not compare this column.", COLUMNS)] = None,
    as_json: Annotated[bool, flag("--json", None, "Print JSON.")] = False,
    missing_columns: MissingColumns = "error",
    delta: Delta = False,
    separator: Separator = None,
    quote: Quote = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_rows: SkipRows = None,
    skip_footer: SkipFooter = None,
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
    csv = csv_options(separator, quote, decimal, header, skip_rows, skip_footer, encoding, nulls, types)
    site = site_of(scheduler, workers, device, memory)

    from coltile.cli.drifting import show_drift
    from coltile.cli.sources import Sources

    if show_drift(store, Sources(sources, csv, missing_columns, delta), drop or [], threshold, site, as_json):
        raise typer.Exit(DRIFTED)
