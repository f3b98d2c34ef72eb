"""The commands and their flags, which are the fields of a class.

A command's own file, and the engine with it, is imported only when it runs.
"""

import inspect
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, Literal

import typer

from coltile.version import __version__

COLUMNS, _CSV, _JOB = "Columns (repeat a flag, or separate names with commas)", "CSV", "Where it runs"
Name = str | None
Names = list[str] | None
DRIFTED = 3
"""The exit status of `drift` when it ran well and found some."""
_MODEL, _VALIDATION = "The model", "Validation"


def flag(name: str, value: str | None, help: str, panel: str | None = None) -> Any:
    return typer.Option(name, metavar=value, help=help, rich_help_panel=panel, show_default=False)


def at_most_one(flags: dict[str, bool]) -> None:
    if len(given := [flag for flag, is_given in flags.items() if is_given]) > 1:
        raise typer.BadParameter(f"{given[0]} and {given[1]} cannot be used together")


@dataclass(frozen=True, kw_only=True)
class SiteFlags:
    scheduler: Annotated[Name, flag("--scheduler", "ADDRESS", "Run on this Dask scheduler's cluster.", _JOB)] = None
    workers: Annotated[int | None, flag("--workers", "N", "Start N local worker processes.", _JOB)] = None
    device: Annotated[str, flag("--device", "DEVICE", "auto (the default), cpu, cuda or cuda:N.", _JOB)] = "auto"
    memory: Annotated[Name, flag("--memory", "SIZE", "One task's working memory, such as 256MiB.", _JOB)] = None

    @property
    def options(self) -> dict[str, Any]:
        """As a reader takes them."""
        return {"device": self.device, "memory": self.memory}

    def check(self) -> None:
        """Refuse what is malformed or in conflict, which needs no engine."""
        at_most_one({"--scheduler": self.scheduler is not None, "--workers": self.workers is not None})
        if self.workers is not None and self.workers < 1:
            raise typer.BadParameter(f"--workers must be at least 1, not {self.workers}")
        if self.workers is not None and self.device.startswith("cuda:"):
            raise typer.BadParameter(
                "--workers gives each worker its own GPU: choose them with CUDA_VISIBLE_DEVICES"
            )


@dataclass(frozen=True, kw_only=True)
class SourceFlags(SiteFlags):
    sources: list[str]
    missing_columns: Annotated[
        str, flag("--missing-columns", "error|null", "What a Parquet file that lacks a column gives (error).")
    ] = "error"
    delta: Annotated[bool, flag("--delta", None, "SOURCE is a Delta table: read its current rows.")] = False
    separator: Annotated[Name, flag("--separator", "TEXT", r"Between fields; \t is a tab.", _CSV)] = None
    quote: Annotated[Name, flag("--quote", "CHAR", "What encloses a field; '' means nothing does.", _CSV)] = None
    decimal: Annotated[Name, flag("--decimal", "CHAR", "The decimal mark, . or , (found).", _CSV)] = None
    header: Annotated[bool | None, flag("--header/--no-header", None, "Whether line 1 has names.", _CSV)] = None
    skip_rows: Annotated[int | None, flag("--skip-rows", "N", "Lines to skip at the top of a file.", _CSV)] = None
    skip_footer: Annotated[int | None, flag("--skip-footer", "N", "Lines of totals at the end.", _CSV)] = None
    encoding: Annotated[Name, flag("--encoding", "NAME", "The encoding, if not UTF-8.", _CSV)] = None
    nulls: Annotated[
        Names, flag("--null", "TEXT", "Means missing, in place of NA, NULL and the like. Repeatable.", _CSV)
    ] = None
    types: Annotated[Names, flag("--type", "NAME=TYPE", "A column's type: zip=string. Repeatable.", _CSV)] = None

    def check(self) -> None:
        super().check()
        if malformed := [pair for pair in self.types or () if "=" not in pair]:
            raise typer.BadParameter(f"--type takes NAME=TYPE, not {malformed[0]!r}")

    @property
    def csv(self) -> dict[str, Any]:
        """Those that were given, as `import_csv` takes them."""
        options = {
            "separator": self.separator and self.separator.replace(r"\t", "\t"),
            "quote": self.quote,
            "decimal": self.decimal,
            "header": self.header,
            "skip_rows": self.skip_rows,
            "skip_footer": self.skip_footer,
            "encoding": self.encoding,
            "null_values": self.nulls or None,
            "types": dict(pair.rsplit("=", 1) for pair in self.types) if self.types else None,
        }
        return {option: value for option, value in options.items() if value is not None}


app = typer.Typer(
    help="Bin tables larger than memory once, into a store that you can slice any way and train from.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


Store = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URL.")]
Prepared = Annotated[
    bool | None, flag("--prepared/--no-prepared", None, "Whether features that replaced a column are made already.")
]
Binned = Annotated[
    bool | None, flag("--binned/--no-binned", None, "Whether files hold codes, where types leave it in doubt.")
]
Weight = Annotated[Name, flag("--weight", "NAME", "The column of row weights.")]
Group = Annotated[Name, flag("--group", "NAME", "The column of queries, for ranking.")]
ModelFile = Annotated[str, typer.Argument(metavar="MODEL", help="The model's file.")]
Rows = Annotated[list[str], typer.Argument(metavar="SOURCE", help="Files, folders, globs or URLs, or a store.")]
Trainer = Literal["coltile", "xgboost", "lightgbm", "catboost"]
Task = Literal["binary", "multiclass", "regression", "ranking"] | None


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


@dataclass(frozen=True, kw_only=True)
class Build(SourceFlags):
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help="Files, folders, globs or URLs.")]
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The store's folder or URL.")]
    append: Annotated[bool, flag("--append", None, "Add the rows to DEST, with its columns and bins.")] = False
    extend: Annotated[bool, flag("--extend", None, "Append, and give new categories codes, as is the default.")] = (
        False
    )
    new_categories: Annotated[
        str, flag("--new-categories", "HOW", "With --append: extend the bins by them, or leave them missing.")
    ] = "extend"
    update: Annotated[bool, flag("--update", None, "Add or replace columns of DEST, which has the same rows.")] = (
        False
    )
    match: Annotated[
        str | None, flag("--match", "NAME", "With --update: a column of both, which must agree row by row.")
    ] = None
    by_position: Annotated[
        bool, flag("--by-position", None, "With --update: trust the rows to be in the store's order.")
    ] = False
    overwrite: Annotated[bool, flag("--overwrite", None, "Replace the store at DEST.")] = False
    keep: Annotated[Names, flag("--keep", "NAME", "Save this column unbinned, as for a label.", COLUMNS)] = None
    drop: Annotated[Names, flag("--drop", "NAME", "Leave this column out.", COLUMNS)] = None
    features: Annotated[
        Names, flag("--feature", "NAME", "Bin this column even if it looks like a key.", COLUMNS)
    ] = None
    categorical: Annotated[
        Names, flag("--categorical", "NAME", "Give each value its own code, as text gets.", COLUMNS)
    ] = None
    max_bins: Annotated[int | None, flag("--max-bins", "N", "The most bins of a numeric column (255).")] = None
    bins: Annotated[
        str | None, flag("--bins", "PATH", "Use the bins of this store or JSON file, and fit none.")
    ] = None
    prepared: Prepared = None

    @property
    def mode(self) -> str:
        if self.append or self.extend:
            return "append"
        return "update" if self.update else "overwrite" if self.overwrite else "create"

    @property
    def most_bins(self) -> int:
        return 255 if self.max_bins is None else self.max_bins

    def check(self) -> None:
        super().check()
        appending = {"--extend" if self.extend else "--append": self.mode == "append"}
        at_most_one({**appending, "--update": self.update, "--overwrite": self.overwrite})
        of_fit = {"--max-bins": self.max_bins, "--categorical": self.categorical, "--feature": self.features}
        for name, value in of_fit.items():
            at_most_one({**appending, "--bins": self.bins is not None, name: value not in (None, [])})
        if (self.match is not None or self.by_position) and not self.update:
            idle = "--by-position" if self.by_position else "--match"
            raise typer.BadParameter(f"{idle} has no meaning without --update")
        if self.prepared is not None and self.bins is None and self.mode != "append":
            raise typer.BadParameter("--prepared and --no-prepared have no meaning without --bins or --append")
        if self.new_categories != "extend" and (self.new_categories != "missing" or not self.append or self.extend):
            raise typer.BadParameter("--new-categories goes with --append, and is extend or missing")


@dataclass(frozen=True, kw_only=True)
class Train(SiteFlags):
    store: Store
    model: ModelFile
    label: Annotated[str, flag("--label", "NAME", "The column to predict.")]
    features: Annotated[Names, flag("--features", "NAME", "Use only these columns.")] = None
    weight: Weight = None
    group: Group = None
    offset: Annotated[Name, flag("--offset", "NAME", "A column to add to the margin.")] = None
    skip_unlabelled: Annotated[bool, flag("--skip-unlabelled", None, "Leave out rows without a label.")] = False
    overwrite: Annotated[bool, flag("--overwrite", None, "Replace the model and the predictions.")] = False
    trainer: Annotated[Trainer, flag("--trainer", None, "By default the built-in one.", _MODEL)] = "coltile"
    task: Annotated[Task, flag("--task", None, "By default what the label looks like.", _MODEL)] = None
    params: Annotated[Names, flag("--param", "NAME=VALUE", "For the trainer. Repeatable.", _MODEL)] = None
    rounds: Annotated[int, flag("--rounds", "N", "The rounds of boosting (100).", _MODEL)] = 100
    seed: Annotated[int, flag("--seed", "N", "For the folds and the trainer (0).", _MODEL)] = 0
    folds: Annotated[int | None, flag("--folds", "K", "Cross-validate on K folds (5), or 0.", _VALIDATION)] = None
    fold_key: Annotated[Name, flag("--fold-key", "NAME", "Keep its equal values in a fold.", _VALIDATION)] = None
    fold_time: Annotated[Name, flag("--fold-time", "NAME", "Test on later rows by this.", _VALIDATION)] = None
    valid: Annotated[Name, flag("--valid", "STORE", "Validate on this store, not on folds.", _VALIDATION)] = None
    predictions: Annotated[
        Name, flag("--predictions", "DEST", "Write each row's out-of-fold score, as Parquet.", _VALIDATION)
    ] = None
    patience: Annotated[
        int | None, flag("--early-stop", "N", "Stop after N rounds without a gain.", _VALIDATION)
    ] = None
    open_ports: Annotated[
        bool, flag("--open-ports", None, "Train across workers even on a loopback or TLS cluster.", _MODEL)
    ] = False

    @property
    def fold_count(self) -> int:
        return 5 if self.folds is None else self.folds

    @property
    def given(self) -> dict[str, Any]:
        """The trainer's parameters."""
        return dict(map(_parameter, self.params or ()))

    def check(self) -> None:
        super().check()
        at_most_one({"--valid": self.valid is not None, "--folds": self.folds is not None})
        ways = {"--fold-key": self.fold_key is not None, "--fold-time": self.fold_time is not None}
        at_most_one({"--valid": self.valid is not None, "--folds 0": self.folds == 0, **ways})
        at_most_one({"--folds 0": self.folds == 0, "--early-stop": self.patience is not None})
        unfolded = {"--valid": self.valid is not None, "--folds 0": self.folds == 0}
        at_most_one({**unfolded, "--predictions": self.predictions is not None})
        for name, count in {"--rounds": self.rounds, "--early-stop": self.patience}.items():
            if count is not None and count < 1:
                raise typer.BadParameter(f"{name} must be at least 1, not {count}")
        if self.folds and self.folds < (least := 1 if self.fold_time else 2):
            raise typer.BadParameter(f"--folds must be 0 or at least {least}, not {self.folds}")
        if self.open_ports and self.scheduler is None and self.workers is None:
            raise typer.BadParameter("--open-ports is for a cluster: add --scheduler or --workers")
        for name, value in map(_parameter, self.params or ()):
            if self.given[name] != value:
                raise typer.BadParameter(f"--param {name} is given twice: several values go in one JSON list")


def _parameter(pair: str) -> tuple[str, Any]:
    """The value is JSON where it reads as that, and else text."""
    name, equals, text = pair.partition("=")
    if not equals:
        raise typer.BadParameter(f"--param takes NAME=VALUE, not {pair!r}")
    with suppress(ValueError):
        return name, json.loads(text)
    return name, text


@dataclass(frozen=True, kw_only=True)
class Score(SourceFlags):
    model: ModelFile
    sources: Rows
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The folder or URL to write.")]
    keep: Annotated[Names, flag("--keep", "NAME", "Write only these beside the scores.", COLUMNS)] = None
    name: Annotated[str, flag("--name", "NAME", "The column of scores (prediction).")] = "prediction"
    margin: Annotated[bool, flag("--margin", None, "Give the scores from before the link function.")] = False
    overwrite: Annotated[bool, flag("--overwrite", None, "Replace the scores at DEST.")] = False
    binned: Binned = None
    prepared: Prepared = None


@dataclass(frozen=True, kw_only=True)
class Evaluate(SourceFlags):
    model: ModelFile
    sources: Rows
    label: Annotated[str, flag("--label", "NAME", "The column of true values.")]
    metrics: Annotated[Names, flag("--metric", "NAME", "By LightGBM's name. Repeatable.")] = None
    by: Annotated[Name, flag("--by", "NAME", "Give a line for each value of this column.")] = None
    weight: Weight = None
    group: Group = None
    binned: Binned = None
    prepared: Prepared = None
    as_json: Annotated[bool, flag("--json", None, "Print JSON.")] = False


@dataclass(frozen=True, kw_only=True)
class OnStore(SiteFlags):
    store: Store


@dataclass(frozen=True, kw_only=True)
class Info(SiteFlags):
    store: Annotated[str, typer.Argument(metavar="PATH", help="A store's folder or URL, or a model's file.")]
    as_json: Annotated[bool, flag("--json", None, "Print JSON, with the count of every code.")] = False


@dataclass(frozen=True, kw_only=True)
class Drift(SourceFlags):
    store: Store
    sources: Rows
    threshold: Annotated[
        float, flag("--threshold", "PSI", "The stability index, above its noise, that counts as drift (0.25).")
    ] = 0.25
    drop: Annotated[Names, flag("--drop", "NAME", "Do not compare this column.", COLUMNS)] = None
    prepared: Prepared = None
    as_json: Annotated[bool, flag("--json", None, "Print JSON.")] = False

    def check(self) -> None:
        super().check()
        if not 0 <= self.threshold < math.inf:
            raise typer.BadParameter(f"--threshold must be a number from 0 up, not {self.threshold}")


def _add(name: str, kind: type[SiteFlags], help: str, file: str | None = None) -> None:
    """The command that calls the function of its name, in `file` or the file of its name, with its flags."""

    def run(**given: Any) -> None:
        flags = kind(**given)
        flags.check()
        getattr(import_module(f"coltile.cli.{file or name}"), name)(flags)

    # Typer reads the flags from a signature, and lists them in its order: the command's own come first.
    parameters = inspect.signature(kind).parameters
    names = dict.fromkeys(name for each in kind.__mro__ for name in inspect.get_annotations(each))
    run.__signature__ = inspect.Signature([parameters[name] for name in names])  # type: ignore[attr-defined]
    app.command(name, help=help)(run)


_add("build", Build, "Fit bins to Parquet or CSV files, and save the binned rows as a store.")
_add("plan", Build, "Show what build would do with the same arguments. Runs no job and writes nothing.", "build")
_add("train", Train, "Train on a store and save the model. Prints its metric and leading features.")
_add("score", Score, "Write a model's scores for files or a store, as a folder of Parquet files.")
_add("evaluate", Evaluate, "Print a model's metrics on files or a store, for all rows or by segment.", "score")
_add("info", Info, "Show a store's sizes and the bins and histogram of each column, or a model's features.")
_add("verify", OnStore, "Read every column of a store under its checksums.", "stores")
_add(
    "compact", OnStore, "Merge a store's small parts, and clear the columns that updates have left dead.", "stores"
)
_add(
    "drift",
    Drift,
    f"Compare new rows with a store's. The exit status is {DRIFTED} if a column has drifted.",
    "stores",
)


@app.command("compile", help="Compile the CPU's kernels on all cores, so that no later job waits for them.")
def _compile() -> None:
    from coltile.cli.compile import compile_kernels

    typer.echo(compile_kernels())
