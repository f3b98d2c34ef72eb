"""The `coltile` command, which says errors, warnings and notes as one line on stderr, in its own terms.

The engine is imported only once a command runs, so that help comes at once.
"""

import io
import logging
import os
import re
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from coltile.cli.commands import app
from coltile.errors import ColtileError, Message, Remedy, pieces_of
from coltile.types.text import escaped

_INTERRUPTED = 128 + signal.SIGINT
_LIKE_THEIR_FLAGS = (
    "binned by_position categorical decimal delta device drop encoding header match max_bins memory "
    "missing_columns open_ports prepared quote separator skip_footer skip_rows trainer"
)
_FLAGS = {option: "--" + option.replace("_", "-") for option in _LIKE_THEIR_FLAGS.split()}
_FLAGS |= {"key": "--fold-key", "null_values": "--null", "types": "--type"}
_WITHOUT_A_FLAG = {
    "max_categories": "the limit",
    "reopen": "run the command again",
    "sample_rows": "give --bins that were fitted in Python on a smaller sample",
    "wait": "run the command again when they are there",
}


def main(args: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = sys.argv[1:] if args is None else args
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every encoding has the bars of a histogram, or the letters of a user's names.
        sys.stdout.reconfigure(errors="replace")
    # A batch system ends a job with SIGTERM, which must clear temporary files as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with one_line_messages():
            status = app(args or ["--help"], prog_name="coltile", standalone_mode=False) or 0
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except typer.TyperException as error:
        # A lone path is taken for DEST, though DEST is what was forgotten.
        text = error.format_message()
        if "drift" not in args[:1]:
            text = text.replace("argument 'SOURCE'.", "argument: give SOURCE, and then DEST.")
        say("error", f"{text} (see --help)")
        status = error.exit_code
    except Exception as error:
        if os.environ.get("COLTILE_TRACEBACK"):
            raise
        say("error", describe(error))
        status = 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    if status == _INTERRUPTED:
        say("error", "interrupted")
    return status


def in_flags(message: str) -> str:
    """A message with its remedies as the command line takes them. The rest, users' own text too, stays as it is."""
    return "".join(_worded(piece) if isinstance(piece, Remedy) else piece for piece in pieces_of(message))


def _worded(remedy: Remedy) -> str:
    if remedy.option == "mode":
        return f"add --{remedy.value}"
    if remedy.option == "new_categories":
        return f"add --new-categories {remedy.value}"
    if (flag := _FLAGS.get(remedy.option)) is None:
        return _WITHOUT_A_FLAG.get(remedy.option, str(remedy))
    match remedy.value:
        case None | True:
            return flag
        case False:
            return flag.replace("--", "--no-")
        case dict():
            values = [f"{key}={value}" for key, value in remedy.value.items()]
        case list():
            values = remedy.value
        case _:
            values = [str(remedy.value)]
    return " ".join(f"{flag} {shlex.quote(value)}" for value in values)


def _message_of(problem: BaseException | str) -> str:
    """The text of an error or a warning, as the object that has its remedies."""
    arguments = problem.args if isinstance(problem, BaseException) else [problem]
    return next((each for each in arguments if isinstance(each, Message)), str(problem))


def say(kind: str, message: str) -> None:
    line = re.sub(r"\s*\n\s*", " ", in_flags(message).strip())
    print(f"coltile: {kind}: {escaped(line)}", file=sys.stderr)


def describe(error: Exception) -> str:
    if isinstance(error, ColtileError):
        return getattr(error, "strerror", None) or _message_of(error)
    if isinstance(error, OSError):
        return str(error)
    # XGBoost adds the stack of its library.
    cause = str(error).partition("\nStack trace:")[0]
    return f"{type(error).__name__}: {cause} (set COLTILE_TRACEBACK=1 to see where)"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say("note" if record.levelno < logging.WARNING else "warning", record.getMessage())


@contextmanager
def one_line_messages() -> Iterator[None]:
    """Pass on warnings, and what the engine logs."""
    logger, notes = logging.getLogger("coltile"), _Notes()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", _message_of(message))
            yield
    finally:
        logger.removeHandler(notes)
        logger.setLevel(level)
