"""The flags of `train` and `score`."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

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

_MODEL, _VALIDATION = "The model", "Validation"

ModelFile = Annotated[str, typer.Argument(metavar="MODEL", help="The model's file.")]
Name = str | None
Trainer = Literal["xgboost", "lightgbm", "catboost"] | None
Task = Literal["binary", "multiclass", "regression", "ranking"] | None


def train(
    store: Store,
    model: ModelFile,
    label: Annotated[str, flag("--label", "NAME", "The column to predict, which build was told to --keep.")],
    features: Annotated[Names, flag("--features", "NAME", "Use only these binned columns.")] = None,
    weight: Annotated[Name, flag("--weight", "NAME", "The column of row weights.")] = None,
    group: Annotated[Name, flag("--group", "NAME", "The column of queries, for ranking.")] = None,
    offset: Annotated[Name, flag("--offset", "NAME", "A column to add to the margin.")] = None,
    skip_unlabelled: Annotated[bool, flag("--skip-unlabelled", None, "Leave out rows without a label.")] = False,
    overwrite: Annotated[bool, flag("--overwrite", None, "Replace the file at MODEL.")] = False,
    trainer: Annotated[Trainer, flag("--trainer", None, "By default the first that is installed.", _MODEL)] = None,
    task: Annotated[Task, flag("--task", None, "By default what the label looks like.", _MODEL)] = None,
    params: Annotated[Names, flag("--param", "NAME=VALUE", "For the trainer. Repeatable.", _MODEL)] = None,
    rounds: Annotated[int, flag("--rounds", "N", "The rounds of boosting (100).", _MODEL)] = 100,
    seed: Annotated[int, flag("--seed", "N", "For the folds and the trainer (0).", _MODEL)] = 0,
    folds: Annotated[int | None, flag("--folds", "K", "Cross-validate on K folds (5), or 0.", _VALIDATION)] = None,
    fold_key: Annotated[Name, flag("--fold-key", "NAME", "Keep its equal values in a fold.", _VALIDATION)] = None,
    fold_time: Annotated[Name, flag("--fold-time", "NAME", "Test on later rows by this.", _VALIDATION)] = None,
    valid: Annotated[Name, flag("--valid", "STORE", "Validate on this store, not on folds.", _VALIDATION)] = None,
    patience: Annotated[
        int | None, flag("--early-stop", "N", "Stop after N rounds without a gain.", _VALIDATION)
    ] = None,
    open_ports: Annotated[
        bool, flag("--open-ports", None, "Train across workers even on a loopback or TLS cluster.", _MODEL)
    ] = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    memory: Memory = None,
) -> None:
    at_most_one({"--valid": valid is not None, "--folds": folds is not None})
    without_folds = {"--valid": valid is not None, "--folds 0": folds == 0}
    at_most_one({**without_folds, "--fold-key": fold_key is not None, "--fold-time": fold_time is not None})
    at_most_one({"--folds 0": folds == 0, "--early-stop": patience is not None})
    for name, value in {"--rounds": rounds, "--early-stop": patience}.items():
        if value is not None and value < 1:
            raise typer.BadParameter(f"{name} must be at least 1, not {value}")
    if folds and folds < (least := 1 if fold_time else 2):
        raise typer.BadParameter(f"--folds must be 0 or at least {least}, not {folds}")
    if open_ports and scheduler is None and workers is None:
        raise typer.BadParameter("--open-ports is for a cluster: add --scheduler or --workers")
    given: dict[str, Any] = {}
    for name, value in map(_parameter, params or ()):
        if given.setdefault(name, value) != value:
            raise typer.BadParameter(f"--param {name} is given twice: several values go in one JSON list")
    site = site_of(scheduler, workers, device, memory)

    from coltile.cli import training

    request = training.Request(
        store=store,
        model=model,
        overwrite=overwrite,
        label=label,
        features=features or [],
        roles={"weight": weight, "group": group, "offset": offset},
        skip_unlabelled=skip_unlabelled,
        trainer=trainer or training.installed_trainer(),
        task=task,
        params=given,
        rounds=rounds,
        patience=patience,
        valid=valid,
        folds=5 if folds is None else folds,
        fold_key=fold_key,
        fold_time=fold_time,
        seed=seed,
        open_ports=open_ports,
    )
    training.train(request, site)


def _parameter(pair: str) -> tuple[str, Any]:
    """The value is JSON where it reads as that, and else text."""
    name, equals, text = pair.partition("=")
    if not equals:
        raise typer.BadParameter(f"--param takes NAME=VALUE, not {pair!r}")
    with suppress(ValueError):
        return name, json.loads(text)
    return name, text


def score(
    model: ModelFile,
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help="Files, folders, globs, URLs or a store.")],
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The folder or URL to write.")],
    keep: Annotated[Names, flag("--keep", "NAME", "Write only these beside the scores.", COLUMNS)] = None,
    name: Annotated[str, flag("--name", "NAME", "The column of scores (prediction).")] = "prediction",
    margin: Annotated[bool, flag("--margin", None, "Give the scores from before the link function.")] = False,
    overwrite: Annotated[bool, flag("--overwrite", None, "Replace the scores at DEST.")] = False,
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
    csv = csv_options(separator, quote, decimal, header, skip_rows, skip_footer, encoding, nulls, types)
    site = site_of(scheduler, workers, device, memory)

    from coltile.cli import scoring
    from coltile.cli.sources import Sources

    files, mode = Sources(sources, csv, missing_columns, delta), "overwrite" if overwrite else "create"
    typer.echo(scoring.score(scoring.Request(model, files, dest, mode, keep or [], name, margin), site))
