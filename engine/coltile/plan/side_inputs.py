"""What a source or step must be told before it can read a span on its own, such as the rows before that span.

A plan only declares these. A job has them made as it resolves the plan, and they then travel with the plan.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class Memo:
    """Where a side input is remembered. The plans that need the same one share this."""

    value: Any = None
    stamps: Any = None
    """Of the origins, when the value was made."""

    def for_data(self, stamps: Sequence[object]) -> "Memo":
        """This one, emptied if the data has changed."""
        if stamps != self.stamps:
            self.value, self.stamps = None, stamps
        return self


class SideInput(ABC, Generic[T]):
    """A request for a value of type T."""

    @property
    @abstractmethod
    def memo(self) -> Memo: ...


class Supply(Protocol):
    """Gives the value of a side input, by running a pass if it is not remembered."""

    def __call__(self, side_input: SideInput[T], /) -> T: ...


@dataclass(frozen=True)
class FrameSizes(SideInput[list[tuple[int, dict[str, int]]]]):
    """For each of some frames that Dask tasks make, its rows and the bytes in a row of some columns."""

    handles: Sequence[Any]
    names: Collection[str]

    @property
    def memo(self) -> Memo:
        return Memo()
