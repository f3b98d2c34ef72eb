"""What is known of where a column's values came from. It decides what can be asked of them, never what they are."""

import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from coltile.types.recipes import Recipe

ROUNDED = -1
"""In `Lineage.folded`, stands for the rows whose value the bins list only once it is rounded to their type."""
_FLAGS = ("from_codes", "was_feature", "retyped")


def raw_name(name: str) -> str:
    """The hidden column in which a plan keeps the values that it has binned. Only a job that needs it reads it."""
    return f"\0raw {name}"


def shown_name(name: str) -> str:
    """The inverse of `raw_name`, for messages."""
    return name.removeprefix(raw_name(""))


class Fitted(NamedTuple):
    """What a feature's bins were fitted on. It lasts as long as the process, and is never stored."""

    ancestry: tuple[str, ...]
    """The rows, as `Plan.ancestry` names them."""
    version: str
    """The column, as `Schema.version_of` names it."""
    stamps: list[object] | None = None
    """Of a source that may change. Only a job can tell whether it still has them."""


@dataclass(frozen=True)
class Lineage:
    from_codes: bool = False
    """The column is not binned, but holds codes or was computed from some."""
    was_feature: bool = False
    """The column is not binned, but has taken the place of one that was."""
    folded: Mapping[int, int] | None = None
    """By code, the rows whose value the bins do not list, or that lie outside their range. None if not known."""
    late_from: int | None = None
    """The categories from this place on came after rows with such values may have been given the missing code."""
    retyped: bool = False
    """The values that were binned lay on a finer or coarser scale than those that the bins were fitted on."""
    draws: frozenset[int] = frozenset()
    """The salts of the samples and folds that have had these values for their key."""
    recipe: Recipe | None = field(default=None, compare=False)
    """How the values were made from the source's columns. None if they are the source's own, or an input."""
    is_digit_key: bool = field(default=False, compare=False)
    """The column is a hive key whose folders spell distinct whole numbers. It is never stored."""
    told_by: str | None = field(default=None, compare=False)
    """The `digest` of the bins whose words or nulls the column has in place of some values. It is never stored."""
    raw_type: pa.DataType | None = field(default=None, compare=False)
    """Of the column `raw_name`, while the plan has one. It is never stored."""
    version: str | None = field(default=None, compare=False)
    """A name for the values of a column that was computed or renamed. It is never stored."""

    @property
    def covered(self) -> bool:
        """Whether the bins are known to have a place for every row's value."""
        return self.folded == {}

    def of_subset(self) -> "Lineage":
        return replace(self, folded=None) if self.folded else self

    def of_values(self) -> "Lineage":
        """Of a binned column's values. Only the raw ones are still those that bins may have been fitted on."""
        version = self.version if self.raw_type is not None else uuid.uuid4().hex
        return Lineage(draws=self.draws, recipe=self.recipe, version=version)

    def of_codes(self) -> "Lineage":
        """Of its codes, as plain integers in its place."""
        return Lineage(from_codes=True, was_feature=True, draws=self.draws, version=uuid.uuid4().hex)

    def with_categories(self, count: int) -> "Lineage":
        """Of rows that were binned with this many categories, whatever their bins gain later."""
        if self.covered:
            return replace(self, late_from=None)
        return replace(self, late_from=count if self.late_from is None else min(count, self.late_from))

    def beside(self, other: "Lineage") -> "Lineage":
        """Of a column that has the rows of both."""
        is_known = self.folded is not None and other.folded is not None
        return Lineage(
            from_codes=self.from_codes or other.from_codes,
            was_feature=self.was_feature or other.was_feature,
            folded=dict(Counter(self.folded) + Counter(other.folded)) if is_known else None,
            late_from=min((each.late_from for each in (self, other) if each.late_from is not None), default=None),
            retyped=self.retyped or other.retyped,
            draws=self.draws | other.draws,
            told_by=self.told_by or other.told_by,
        )

    def to_dict(self) -> dict[str, Any]:
        """Keys for a column's record in a manifest. Those with their default are left out."""
        record: dict[str, Any] = {flag: True for flag in (*_FLAGS, "covered") if getattr(self, flag)}
        if self.folded:
            record["folded"] = sorted(self.folded.items())
        if self.draws:
            record["draws"] = [f"{salt:016x}" for salt in sorted(self.draws)]
        if self.recipe:
            record["preparation"] = self.recipe.to_dict()
        return record if self.late_from is None else record | {"late_from": self.late_from}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Lineage":
        flags: dict[str, Any] = {flag: record.get(flag) is True for flag in _FLAGS}
        covered = record.get("covered") is True
        folded = {} if covered else {int(code): int(rows) for code, rows in record.get("folded", ())} or None
        # Without the key, nothing tells which of the categories an append has added.
        late_from = record.get("late_from", 0 if record.get("bins", {}).get("extended") and not covered else None)
        draws = frozenset(int(salt, 16) for salt in record.get("draws", ()))
        recipe = Recipe.from_dict(record["preparation"]) if "preparation" in record else None
        late_from = None if late_from is None else int(late_from)
        return cls(**flags, folded=folded, late_from=late_from, draws=draws, recipe=recipe)
