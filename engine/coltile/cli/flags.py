"""The flags that several commands take. A command's flags are the fields of a class that inherits these."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

COLUMNS, _CSV, _JOB = "Columns (repeat a flag, or separate names with commas)", "CSV", "Where it runs"
Name = str | None
Names = list[str] | None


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
