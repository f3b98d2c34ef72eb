"""The errors and the warning that coltile raises. Each error is also the fitting built-in.

Remedies in their messages are data, so that Python and the command line can each put them into words.
"""

import importlib
import inspect
import warnings
from typing import Any, NamedTuple, Self

__all__ = [
    "ArgumentError",
    "BudgetError",
    "ClusterError",
    "ColtileError",
    "ColtileWarning",
    "ColumnNotFoundError",
    "ColumnTypeError",
    "DataError",
    "DependencyError",
    "DestinationExistsError",
    "DeviceError",
    "ExportError",
    "LimitError",
    "RowIndexError",
    "SourceNotFoundError",
    "StorageError",
]


class ColtileError(Exception):
    """Base of every error that coltile raises on purpose."""

    def __reduce__(self) -> tuple[object, ...]:
        # Otherwise tblib, which distributed installs, unpickles by a `__new__` that some mixed bases refuse.
        return type(self), self.args, vars(self)


class ArgumentError(ColtileError, ValueError):
    """An argument has a value that the call cannot use."""


class ColumnTypeError(ColtileError, TypeError):
    """A column or argument has a type that the operation does not accept."""


class ColumnNotFoundError(ColtileError, KeyError, ValueError):
    """A table, a file or a set of bins lacks a column."""

    # KeyError would print the message as a quoted literal.
    __str__ = Exception.__str__


class RowIndexError(ColtileError, IndexError):
    """A row number lies outside the table, or is no row number."""


class BudgetError(ColtileError, MemoryError, ValueError):
    """The work cannot fit the memory budget."""


class LimitError(ColtileError, ValueError):
    """The input is past one of the stated limits."""


class SourceNotFoundError(ColtileError, FileNotFoundError):
    """A path names no file or no store."""


class DataError(ColtileError, ValueError, OSError):
    """A file is damaged, is of another format, or changed after it was opened."""


class DestinationExistsError(ColtileError, FileExistsError):
    """The destination is taken, or another writer published to it first."""


class StorageError(ColtileError, OSError):
    """The file system refused a read or a write."""


class DeviceError(ColtileError, RuntimeError):
    """The device that was asked for cannot be used."""


class ClusterError(ColtileError, RuntimeError):
    """The cluster cannot run or finish the job."""


class LostWorkerError(ClusterError):
    """A worker has gone, and the rows that it was training on with it."""


class ExportError(ColtileError, BufferError, ValueError, TypeError):
    """A column cannot be handed over in the form that was asked for."""


class DependencyError(ColtileError, ImportError):
    """An optional package is not installed."""


class ColtileWarning(UserWarning):
    """The job ran, but its result may not be what was meant."""


def warn(message: str) -> None:
    """Give a ColtileWarning at the user's own line, however deep in coltile the cause was found."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "coltile":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ColtileWarning, stacklevel=level)


def optional_module(name: str, extra: str) -> Any:
    """A module that the named extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DependencyError(
            f'this needs {name} ({error}): run pip install ".[{extra}]" in a checkout of coltile'
        ) from error


class Remedy(NamedTuple):
    """An option to change, and the value to give it if one is known."""

    option: str
    value: Any = None
    wording: str | None = None
    """How Python says it, where that is not as a keyword argument."""

    def __str__(self) -> str:
        if self.wording is not None:
            return self.wording
        return f"{self.option}=" if self.value is None else f"{self.option}={self.value!r}"


class Message(str):
    """Text in Python's words, for an error or a warning, that remembers the pieces that it was made of."""

    pieces: tuple[str | Remedy, ...]

    def __new__(cls, *pieces: str | Remedy) -> Self:
        message = super().__new__(cls, "".join(map(str, pieces)))
        message.pieces = tuple(flat for piece in pieces for flat in pieces_of(piece))
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, self.pieces


def pieces_of(text: str | Remedy) -> tuple[str | Remedy, ...]:
    return text.pieces if isinstance(text, Message) else (text,)


def argument(option: str) -> Remedy:
    """An option by its bare name."""
    return Remedy(option, wording=option)


def must_be(option: str, wanted: str, given: object) -> Message:
    return Message(argument(option), f" must be {wanted}, not {given!r}")


LEAVE_OUT = Remedy("drop", wording="select()")
"""The way to leave a column out."""
