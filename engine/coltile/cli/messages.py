"""Say errors, warnings and notes as one line on stderr, in the terms of the command line."""

import logging
import re
import shlex
import sys
import warnings
from ast import literal_eval
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from coltile.errors import ColtileError
from coltile.present.text import escaped

_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# The engine words its remedies for Python. The first pattern passes over a user's own names and values.
_IN_FLAGS: dict[str, str | Callable[[str], str]] = {
    rf"(?<!\w){_STRING}": str,
    r"with select\(\)": "with --drop",
    r"`memory`|^memory(?= must)": "--memory",
    r"^max_bins": "--max-bins",
    r"max_categories=": "",
    r"overwrite it, append to it,": "add --overwrite or --append,",
    r"bin the new rows with open_store\(path\)\.bins": "leave it out of --keep",
    r", or wait for them with client\.wait_for_workers\(\)": "",
    r"call (?:read_parquet|open_store)\(\) again": "run the command again",
    r"\bheader=True": "--header",
    r"\bheader=False": "--no-header",
    rf"\bnull_values=\[{_STRING}(?:, {_STRING})*\]": lambda text: " ".join(
        f"--null {shlex.quote(value)}" for value in literal_eval(text.partition("=")[2])
    ),
    rf"\btypes=\{{{_STRING}: {_STRING}\}}": lambda text: (
        "--type " + shlex.quote("=".join(literal_eval(text.partition("=")[2]).popitem()))
    ),
    r"(?<=value to )null_values": "--null",
    r"\btypes=|(?<=type in )types|^types(?= gives)": "--type",
    r"(?<!\S)(?:separator|decimal|header|skip_rows|encoding|memory|device)=(?![^\d'\"\s,])": lambda text: (
        f"--{text[:-1].replace('_', '-')} "
    ),
    r"^(?:separator|decimal|skip_rows|encoding)(?= must)": lambda text: f"--{text.replace('_', '-')}",
}
_PYTHON_WORDS = re.compile("|".join(f"({pattern})" for pattern in _IN_FLAGS))


def in_flags(message: str) -> str:
    def reworded(match: re.Match[str]) -> str:
        words = list(_IN_FLAGS.values())[(match.lastindex or 1) - 1]
        text = words if isinstance(words, str) else words(match[0])
        return text.rstrip() if message[match.end() : match.end() + 1] in ("", ",", " ") else text

    return _PYTHON_WORDS.sub(reworded, message)


def say(kind: str, message: str) -> None:
    line = re.sub(r"\s*\n\s*", " ", in_flags(message).strip())
    print(f"coltile: {kind}: {escaped(line)}", file=sys.stderr)


def describe(error: Exception) -> str:
    if isinstance(error, ColtileError):
        return str(getattr(error, "strerror", None) or error)
    if isinstance(error, OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (set COLTILE_TRACEBACK=1 to see where)"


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
            warnings.showwarning = lambda message, *_, **__: say("warning", str(message))
            yield
    finally:
        logger.removeHandler(notes)
        logger.setLevel(level)
