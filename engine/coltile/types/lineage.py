"""What is known of where a column's values came from. It decides what can be asked of them, never what they are.

A `Recipe` says how a column was made from the source's. docs/format.md specifies it.
"""

import base64
import hashlib
import json
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from coltile.types.dtypes import TEMPORAL, kind_of, type_from_json, type_to_json
from coltile.types.scalars import as_scalar

LEAVES = ("input", "opaque")
"""A source's column, and one that took its place in a way that cannot be recorded."""
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, pa.ArrowException)
_CLIPS = ("clip below", "clip above")
_ON_ONE_SCALE = ("input", "literal", "cast", "fill_null", *_CLIPS)

ROUNDED = -1
"""In `Lineage.folded`, stands for the rows whose value the bins list only once it is rounded to their type."""
_FLAGS = ("from_codes", "was_feature", "retyped")


class Step(NamedTuple):
    op: str
    operands: tuple[str, ...]
    """The keys of earlier steps."""
    options: str
    """A list in JSON."""

    @classmethod
    def of(cls, op: str, operands: Iterable[str], *options: Any) -> "Step":
        return cls(op, tuple(operands), json.dumps(options))

    @property
    def key(self) -> str:
        """Equal for steps that make the same from the same columns."""
        return hashlib.sha256("\0".join((self.op, *self.operands, self.options)).encode()).hexdigest()[:32]

    @property
    def option(self) -> Any:
        return json.loads(self.options)[0]


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    steps: dict[str, Step]
    """By key, each after its operands. The last gives the column."""
    inputs: Mapping[str, pa.DataType] = field(default_factory=dict)
    """The columns that the leaves name, with the types that they had."""
    replaces: bool = False
    """Whether the source has another column of this one's name."""
    through: frozenset[str] = frozenset()
    """The columns that it read after they had taken the place of the source's."""

    @classmethod
    def leaf(cls, op: str, name: str, type: pa.DataType) -> "Recipe":
        step = Step.of(op, (), name)
        return cls({step.key: step}, {name: type}, op == "opaque")

    @property
    def key(self) -> str:
        return next(reversed(self.steps))

    def named(self, name: str, replaces: bool) -> "Recipe | None":
        """For a column of this name. None if that is just the source's own."""
        if self.key == Step.of("input", (), name).key:
            return None
        return Recipe(self.steps, self.inputs, replaces or name in self.inputs, self.through)

    def hides_input(self, name: str) -> bool:
        """Whether a column of this name could be the source's or this one, and it matters which."""
        return self.replaces and not self.is_idempotent(name)

    @property
    def keeps_scale(self) -> bool:
        """Whether it is a source's column that was at most renamed, cast, filled and clipped."""
        return len(self.inputs) == 1 and all(step.op in _ON_ONE_SCALE for step in self.steps.values())

    @property
    def is_opaque(self) -> bool:
        return any(step.op == "opaque" for step in self.steps.values())

    def is_idempotent(self, name: str) -> bool:
        """Whether it only casts, fills and clips the column of this name, and changes nothing a second time."""
        step, casts, filled, literals = self.steps[self.key], [], [], []
        while step.op in ("cast", "fill_null", *_CLIPS):
            if step.op == "cast":
                casts.append(kind_of(type_from_json(step.option)))
            elif (operand := self.steps[step.operands[1]]).op != "literal":
                return False
            else:
                literals.append(value := literal_from_json(operand.option))
                if step.op == "fill_null":
                    filled.append(value)
                elif not all(_survives_clip(step.op, each, value) for each in filled):
                    return False
            step = self.steps[step.operands[0]]
        are_whole = all(isinstance(each, int | np.integer) for each in literals)
        keeps_literals = not casts or not literals or casts == ["float"] or (casts == ["int"] and are_whole)
        return step == Step.of("input", (), name) and len(casts) < 2 and keeps_literals

    def to_dict(self) -> dict[str, Any]:
        places = {key: place for place, key in enumerate(self.steps)}
        steps = [[op, [places[key] for key in keys], json.loads(text)] for op, keys, text in self.steps.values()]
        inputs = {name: type_to_json(type) for name, type in self.inputs.items()}
        record = {"steps": steps, "inputs": inputs, "replaces": self.replaces}
        return record | {"through": sorted(self.through)} if self.through else record

    @classmethod
    def from_dict(cls, record: Any) -> "Recipe":
        """Raises ValueError for what is no record. Whether its steps can be computed shows when they are bound."""
        try:
            inputs = {name: type_from_json(type) for name, type in record["inputs"].items()}
            steps, keys = {}, dict[int, str]()
            for place, (op, operands, options) in enumerate(record["steps"]):
                step = Step.of(op, [keys[each] for each in operands], *options)
                keys[place] = step.key
                steps[keys[place]] = step
            named = {step.option for step in steps.values() if step.op in LEAVES}
            if not steps or len(steps) < len(keys) or named != set(inputs) or type(record["replaces"]) is not bool:
                raise ValueError("its steps and inputs do not agree")
            through = frozenset(map(str, record.get("through", ())))
        except MALFORMED as error:
            raise ValueError(f"a recipe cannot be read: {error!r}") from error
        return cls(steps, inputs, record["replaces"], through)


def _survives_clip(op: str, value: Any, bound: Any) -> bool:
    if not all(isinstance(each, int | float | np.number) for each in (value, bound)):
        return False
    return bool(value >= bound if op == "clip below" else value <= bound)


def recipes_to_json(recipes: Mapping[str, Recipe]) -> dict[str, Any]:
    return {name: recipe.to_dict() for name, recipe in recipes.items()}


def recipes_from_json(records: Any) -> dict[str, Recipe]:
    if not isinstance(records, dict):
        raise ValueError("the recipes are not listed by name")
    return {name: Recipe.from_dict(record) for name, record in records.items()}


def literal_to_json(value: Any) -> Any:
    """It keeps apart what an expression does: a NumPy number has a type, and a Python number takes one."""
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        return {"number": literal_to_json(value.item()), "dtype": value.dtype.name}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, Decimal):
        return {"decimal": str(value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if kind_of((scalar := as_scalar(value)).type) not in TEMPORAL:
        raise ValueError(f"{value!r} cannot be recorded")
    return {"ticks": scalar.value, "type": type_to_json(scalar.type)}


def literal_from_json(written: Any) -> Any:
    match written:
        case None | int() | str():
            return written
        case {"number": number, "dtype": str(dtype)} if np.dtype(dtype).kind in "biuf":
            return np.dtype(dtype).type(literal_from_json(number))
        case {"float": str(text)}:
            return float(text)
        case {"decimal": str(text)}:
            return Decimal(text)
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"ticks": int() | None as ticks, "type": type}:
            return pa.scalar(ticks, type_from_json(type))
    raise ValueError(f"{written!r} is no literal")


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
