"""The values that a reader finds in a file before it makes rows of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
from numpy.typing import NDArray

from coltile.columns.column import Column


@dataclass(eq=False, slots=True)
class Entries:
    """A dictionary, or the values of some plain pages. They are on the host and hold no nulls.

    Many batches can refer to them, so what has been worked out about them is kept here.
    """

    name: str
    type: pa.DataType
    is_dictionary: bool
    values: Any
    """An Arrow array of labels, or else a NumPy array."""
    address: int
    """Of the NumPy array."""
    codes: NDArray[Any] | None = None
    settled: bool = False
    """Whether a fit needs to know no more of the rows that refer to them than how many they are."""


class Usage(NamedTuple):
    """The rows that refer to some entries."""

    entries: Entries
    rows: int
    first: int
    """Of plain entries, the one that the first of those rows has."""
    counts: NDArray[Any] | None
    """For a dictionary that is not `settled`, the uint32 rows of each entry."""


class Pages(Protocol):
    """Some columns whose rows have not been made yet. Rows are asked for in rising order."""

    names: Sequence[str]

    def entries(self, rows: range) -> list[Entries]:
        """Those among which all values of these rows are."""

    def usage(self, rows: range) -> list[Usage]:
        """For each of those that some row refers to."""

    def picked(self, rows: range, names: Collection[str], places: NDArray[Any]) -> dict[str, Column]:
        """Host columns of the rows at some rising int64 places among `rows`."""

    def release(self, row: int) -> None:
        """Let go of all that lies before a row."""
