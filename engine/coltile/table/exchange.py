"""Tables as they come in and as they leave.

A binned column leaves as values or words, never as codes. Decimals come in as float64, unless that would merge
whole numbers such as long ids. This only chooses their type: each value is checked as it is read, and one that
the type would change is refused.
"""

import json
import uuid
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from coltile.binning.names import bin_names
from coltile.columns.arrow import EXACT_FLOAT, whole_ends
from coltile.columns.batch import Batch
from coltile.devices import backend_for
from coltile.errors import DataError
from coltile.expr import Term, elementwise
from coltile.expr.raw import Binned
from coltile.types.dtypes import kind_of, value_type
from coltile.types.lineage import Lineage, Recipe, recipes_from_json, recipes_to_json
from coltile.types.schema import Schema

_NOTE, _BINS_NOTE, _RECIPE_NOTE = b"coltile", b"coltile.bins", b"coltile.preparation"
_CODES, _VALUES = b"codes", b"values"

_SAFE_DIGITS = 15


def noted_codes(fields: pa.Schema) -> dict[str, Lineage]:
    """The columns of an outside table that left coltile as codes, or as what codes tell of their values."""
    noted = {}
    for field in fields:
        notes = field.metadata or {}
        if notes.get(_NOTE) == _CODES:
            noted[field.name] = Lineage().of_codes()
        elif _BINS_NOTE in notes:
            digest = notes[_BINS_NOTE].decode(errors="replace")
            noted[field.name] = Lineage(told_by=digest, version=uuid.uuid4().hex)
    return noted


def noted_recipes(fields: pa.Schema) -> dict[str, Recipe]:
    """The records of those that had taken the place of a source's column, and still have its name."""
    noted: dict[str, Recipe] = {}
    for field in (field for field in fields if _RECIPE_NOTE in (field.metadata or {})):
        try:
            recipes = recipes_from_json(json.loads(field.metadata[_RECIPE_NOTE]))
        except (RecursionError, ValueError) as error:
            raise DataError(f"column {field.name!r} has a damaged recipe: {error}") from error
        noted |= {name: recipe for name, recipe in recipes.items() if name == field.name}
    return noted


def with_notes(schema: Schema, fields: pa.Schema) -> Schema:
    """Of an outside table, with all that coltile has noted of its columns."""
    return schema.noting(noted_codes(fields)).with_recipes(noted_recipes(fields))


def noted_values(fields: pa.Schema) -> set[str]:
    """Those that left as values, although they have the type of their codes."""
    return {field.name for field in fields if (field.metadata or {}).get(_NOTE) == _VALUES}


def is_worded(schema: Schema, name: str) -> bool:
    """Whether a column leaves as text that names each row's bin."""
    return name in schema.bins and not schema.bins[name].tells_values(schema.lineage_of(name))


@dataclass(frozen=True)
class Export:
    """Turns the batches of one schema into Arrow tables."""

    held: Schema

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([self._field(name) for name in self.held.types])

    def _field(self, name: str) -> pa.Field:
        type, feature, lineage = self.held.types[name], self.held.bins.get(name), self.held.lineage_of(name)
        notes, told_by = {_NOTE: _CODES} if lineage.from_codes else {}, lineage.told_by
        if feature is not None and is_worded(self.held, name):
            type = pa.dictionary(pa.int32(), pa.string(), ordered=not feature.categorical)
            told_by = feature.digest if feature.categorical else None
        elif feature is not None:
            notes, type = {_NOTE: _VALUES} if feature.type == type else {}, feature.value_type
            told_by = feature.digest if feature.hides_values(lineage) else None
        elif lineage.was_feature and not notes and pa.types.is_unsigned_integer(type):
            notes = {_NOTE: _VALUES}
        if told_by:
            notes[_BINS_NOTE] = told_by.encode()
        # Without its record, such a column would be prepared again if it came back.
        if (recipe := lineage.recipe) and recipe.hides_input(name) and not is_worded(self.held, name):
            notes[_RECIPE_NOTE] = json.dumps(recipes_to_json({name: recipe})).encode()
        return pa.field(name, type, metadata=notes or None)

    @cached_property
    def _terms(self) -> Mapping[str, Term]:
        return {name: self._term(name) for name in self.held.bins}

    def _term(self, name: str) -> Term:
        feature, lineage = self.held.bins[name], self.held.lineage_of(name)
        column = Binned(name, feature, lineage)
        if not is_worded(self.held, name):
            return column.values(missing_matters=False)
        words = _distinct(bin_names(feature, np.arange(1, feature.num_codes), lineage))
        type = self.schema.field(name).type
        return Term(type, elementwise.uncoded, (column.codes(),), (pa.array(words, pa.large_string()), type))

    def decoded(self, batch: Batch) -> Batch:
        """On the host."""
        host = batch.to_backend(backend_for("cpu"))
        return host.adding({name: term.compute(host) for name, term in self._terms.items()})

    def __call__(self, batch: Batch) -> pa.Table:
        table = self.decoded(batch).to_arrow()
        if not any(field.metadata for field in self.schema):
            return table
        # A dictionary's index may have been widened.
        fields = [field.with_type(type) for field, type in zip(self.schema, table.schema.types, strict=True)]
        return pa.Table.from_arrays(table.columns, schema=pa.schema(fields))

    def __reduce__(self) -> tuple[type, tuple[Schema]]:
        return Export, (self.held,)


def _distinct(words: list[str | None]) -> list[str | None]:
    """A category can be spelled like a group of others, and a dictionary must not repeat itself."""
    counts = Counter(words)
    return [word if counts[word] == 1 else f"{word} (code {code})" for code, word in enumerate(words, 1)]


def frame_to_arrow(frame: Any) -> pa.Table:
    """A pandas or cuDF frame's columns, without its index."""
    if hasattr(type(frame), "to_arrow"):
        return frame.to_arrow(preserve_index=False)
    table = pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False, nthreads=1)
    for place, field in enumerate(table.schema):
        # pyarrow goes by the first object, and would cut later times down to their dates.
        are_date_objects = pa.types.is_date(field.type) and frame.dtypes.iloc[place] == "object"
        objects = frame.iloc[:, place] if are_date_objects else None
        if objects is not None and any(issubclass(kind, datetime) for kind in set(map(type, objects.dropna()))):
            table = table.set_column(place, field.name, pa.array(objects.astype("M8[us]")))
    return table


def with_named_index(frame: Any) -> Any:
    """A pandas or cuDF frame with the named levels of its index as its last columns, unless it has such columns."""
    index, columns = frame.index, [str(key) for key in frame.columns]
    names = [name for name in index.names if name is not None and str(name) not in columns]
    if not names:
        return frame
    levels = {str(name): index.get_level_values(name) if index.nlevels > 1 else index for name in names}
    # Under columns of several levels, a name would be filled up to a tuple.
    return (frame.set_axis(columns, axis=1) if frame.columns.nlevels > 1 else frame).assign(**levels)


class Reach(NamedTuple):
    """How far a column's values go in one file or table."""

    scale: int
    ends: tuple[int, ...] | None
    """Values that all the others lie between, or None if that is not known."""


def is_wide(type: pa.DataType) -> bool:
    values = value_type(type)
    return bool(pa.types.is_decimal(values) and values.precision - values.scale > _SAFE_DIGITS)


def reaches_of(table: pa.Table) -> dict[str, list[Reach]]:
    return {
        field.name: [Reach(value_type(field.type).scale, _ends(chunk)) for chunk in column.chunks]
        for field, column in zip(table.schema, table.columns, strict=True)
        if is_wide(field.type)
    }


def _ends(array: pa.Array) -> tuple[int, ...]:
    return whole_ends(array.dictionary if pa.types.is_dictionary(array.type) else array)


def unseen_reaches(schema: pa.Schema) -> dict[str, list[Reach]]:
    """For values that have yet to come."""
    return {field.name: [Reach(value_type(field.type).scale, None)] for field in schema if is_wide(field.type)}


def settle(
    types: dict[str, pa.DataType], reaches: Mapping[str, Sequence[Reach]], fractional: Collection[str] = ()
) -> None:
    """Make those columns int64 that need it, or that are whole and may need it.

    `fractional` names columns that have fractions in a file where they are no wide decimal.
    """
    for name, found in reaches.items():
        is_long = any(abs(end) > EXACT_FLOAT for reach in found for end in reach.ends or ())
        is_whole = name not in fractional and all(reach.scale <= 0 for reach in found)
        if kind_of(type := types[name]) == "float" and (
            is_long or (is_whole and any(r.ends is None for r in found))
        ):
            is_coded = pa.types.is_dictionary(type)
            types[name] = pa.dictionary(type.index_type, pa.int64(), type.ordered) if is_coded else pa.int64()
