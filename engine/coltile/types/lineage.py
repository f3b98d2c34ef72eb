"""What is known of where a column's values came from. It decides what can be asked of them, never what they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_FLAGS = ("from_codes", "covered", "retyped", "had_nan")


class Fitted(NamedTuple):
    """What a feature's bins were fitted on. It lasts as long as the process, and is never stored."""

    ancestry: tuple[str, ...]
    """The rows, as `Plan.ancestry` names them."""
    version: str
    """The column, as `Schema.version_of` names it."""
    had_nan: bool = False


@dataclass(frozen=True)
class Lineage:
    from_codes: bool = False
    """The column is not binned, but was computed from the codes of one that is."""
    covered: bool = False
    """The bins were fitted on these very values, or on more, and gave every label a code."""
    retyped: bool = False
    """The values that were binned lay on a finer or coarser scale than those that the bins were fitted on."""
    had_nan: bool = False
    """Code 0 is known to stand for NaN too."""
    draws: frozenset[int] = frozenset()
    """The salts of the samples and folds that have had these values for their key."""
    is_digit_key: bool = field(default=False, compare=False)
    """The column is a hive key whose folders spell distinct whole numbers. It is never stored."""
    version: str | None = field(default=None, compare=False)
    """A name for the values of a column that was computed or renamed. It is never stored."""

    def beside(self, other: "Lineage") -> "Lineage":
        """Of a column that has the rows of both."""
        return Lineage(
            from_codes=self.from_codes or other.from_codes,
            covered=self.covered and other.covered,
            retyped=self.retyped or other.retyped,
            had_nan=self.had_nan or other.had_nan,
            draws=self.draws | other.draws,
        )

    def to_dict(self) -> dict[str, Any]:
        """Keys for a column's record in a manifest. Those with their default are left out."""
        record: dict[str, Any] = {flag: True for flag in _FLAGS if getattr(self, flag)}
        if self.draws:
            record["draws"] = [f"{salt:016x}" for salt in sorted(self.draws)]
        return record

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Lineage":
        flags: dict[str, Any] = {flag: record.get(flag) is True for flag in _FLAGS}
        return cls(**flags, draws=frozenset(int(salt, 16) for salt in record.get("draws", ())))
