"""Make a model's features from the source's columns, by their recipes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.columns.arrow import single_column, to_arrow
from coltile.columns.batch import Batch, batch_from_arrow
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.errors import (
    ArgumentError,
    ColtileError,
    ColumnNotFoundError,
    ColumnTypeError,
    DataError,
    Message,
    Remedy,
)
from coltile.expr import Expr, Term, bind, col
from coltile.expr.recording import expression_of, reads_alike
from coltile.models.records import Record
from coltile.models.tables import column_names, readable_again, table_columns
from coltile.table.column_store import ColumnStore, batch_of, held_schema
from coltile.table.exchange import noted_recipes, reaches_of, settle
from coltile.types.dtypes import (
    NUMBERS,
    TEMPORAL,
    admit,
    kind_of,
    storage_dtype,
    value_type,
)
from coltile.types.lineage import MALFORMED, Recipe, Step
from coltile.types.scalars import as_scalar
from coltile.types.schema import Schema, flat_types

_PREPARED, _RAW = Remedy("prepared", True), Remedy("prepared", False)
_BATCH_ROWS = 1 << 16
_KINDS_OF_RECORD = 256


@dataclass(frozen=True, eq=False, repr=False)
class Preparation:
    """The records of the columns that a model reads. Those that are the source's own have none."""

    recipes: Mapping[str, Recipe]
    advice: str | None = None
    """The remedy of a refusal, for a caller that takes no `prepared`."""

    def with_labels(self, labels: Mapping[str, Recipe], schema: Schema) -> "Preparation":
        """That also makes the labels which the rows have raw: with no record, and of the source's kind."""
        raw = {
            name: recipe
            for name, recipe in labels.items()
            if name in schema.types and name not in schema.recipes
            if name not in recipe.inputs or _are_of_a_kind(schema.raw_type_of(name), recipe.inputs[name])
        }
        return Preparation({**raw, **self.recipes}, self.advice)

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        """Of the inputs, as they were when the features were made."""
        return {name: value_type(type) for each in self.recipes.values() for name, type in each.inputs.items()}

    def inputs(self, names: Iterable[str]) -> list[str]:
        """The columns from which these can be had."""
        each = (self.recipes[name].inputs if name in self.recipes else [name] for name in names)
        return list(dict.fromkeys(name for inputs in each for name in inputs))

    def check(self, origin: str) -> None:
        """Refuse the file that they came from unless every record can be computed."""
        for name, recipe in self.recipes.items():
            try:
                _type_made_by(recipe)
                recipe.is_idempotent(name)
            except (ColtileError, *MALFORMED) as error:
                raise DataError(f"{origin} has a damaged recipe for {name!r}: {error}") from error

    @cached_property
    def _replacing(self) -> set[str]:
        """The features whose name a column of the source has too."""
        return {name for name, recipe in self.recipes.items() if recipe.replaces or name in self.types}

    @cached_property
    def _replaced_on_the_way(self) -> set[str]:
        """The inputs that are no features, and whose name a later step had too."""
        return {name for each in self.recipes.values() for name in each.through if name not in self.recipes}

    def expressions(self, schema: Schema, prepared: bool | None, keeps_records: bool = True) -> dict[str, Expr]:
        """For the features that some rows lack or have raw. Unlike a Dataset, a table may have lost its records."""
        if not self.recipes:
            return {}
        made_elsewhere = (name for name in self.recipes if name in schema.types and name not in self._replacing)
        # A derived feature without its record shows that the rows have been outside coltile, and lost theirs.
        keeps_records = keeps_records and all(schema.lineage_of(name).recipe for name in made_elsewhere)
        held = {name: self._held(name, schema, prepared, keeps_records) for name in self.recipes}
        if all(held.values()):
            return {}
        given = self._given(schema, held, prepared, keeps_records)
        return {
            name: expression_of(recipe, given, partial(self._read, schema, prepared, name))
            for name, recipe in self.recipes.items()
            if not held[name]
        }

    def _given(
        self, schema: Schema, held: Mapping[str, bool], prepared: bool | None, keeps_records: bool
    ) -> dict[str, str]:
        """By the key of a step, the column that has its result."""
        records = {name: each for name, each in schema.recipes.items() if self._is_on_the_way(each)}
        records |= {name: self.recipes[name] for name in self._replacing if held[name]}
        not_raw = set(records) if prepared is False else {*records, *schema.recipes}
        if prepared or (prepared is None and not keeps_records):
            not_raw |= self._replaced_on_the_way
        inputs = [name for name in self.types if name in schema.types and name not in not_raw]
        leaves = ("input", "opaque") if prepared else ("input",)
        given = {Step.of(leaf, (), name).key: name for name in inputs for leaf in leaves}
        return given | {recipe.key: name for name, recipe in records.items() if _has_values(schema, name)}

    def _is_on_the_way(self, theirs: Recipe) -> bool:
        """Whether a column is a feature or a step towards one."""
        return any(theirs.key in each.steps for each in self.recipes.values()) and reads_alike(theirs, self.types)

    def _held(self, name: str, schema: Schema, prepared: bool | None, keeps_records: bool) -> bool:
        """Whether the rows have the feature as the model wants it."""
        if name not in schema.types:
            return False
        recipe, theirs = self.recipes[name], schema.lineage_of(name).recipe
        if prepared or (theirs is not None and theirs.key == recipe.key and reads_alike(theirs, self.types)):
            return True
        if name not in self._replacing and theirs is None:
            # Among rows that are said to be raw it may be stale, so it serves only where it cannot be made.
            can_be_made = recipe.inputs and recipe.inputs.keys() <= schema.types.keys() and not recipe.is_opaque
            return not (prepared is False and can_be_made)
        if name not in self._replacing and theirs is not None and _may_stand_for(name, theirs, recipe):
            return True
        if prepared is None and theirs is not None:
            problem = f"column {name!r} was prepared otherwise than the model's feature"
            remedy = "pass the raw rows, or ", _RAW, " to prepare these, or ", _PREPARED, " to score it as it is"
            raise ArgumentError(self._refusal(problem, *remedy))
        if prepared is None and not keeps_records and not recipe.is_idempotent(name):
            doubt = f"the feature {name!r} took the place of a column of that name, and this may be either"
            raise ArgumentError(
                self._refusal(doubt, "pass ", _RAW, " for the source's values, or else ", _PREPARED)
            )
        return False

    def _read(self, schema: Schema, prepared: bool | None, feature: str, step: Step, name: str | None) -> Expr:
        if name is not None and step.op != "input":
            return col(name)
        if name is not None and (name != feature or _has_values(schema, name)):
            found = bind(col(name), schema).type
            recipe = self.recipes[feature]
            is_made = pa.types.is_date(found) and recipe.is_idempotent(name) and _type_made_by(recipe) == found
            return col(name) if is_made else _in_type(name, found, self.types[step.option])
        name = step.option
        if name not in schema.types:
            problem = f"no column {name!r}, from which the model makes its feature {feature!r}"
            with_word = (", with ", _PREPARED) if feature in schema.types else ()
            raise ColumnNotFoundError(self._refusal(problem, "add one of them", *with_word))
        if step.op == "opaque":
            problem = f"the model's {name!r} was changed in a way that it cannot repeat"
            raise ArgumentError(self._refusal(problem, "do that first, and pass ", _PREPARED))
        problem = f"{feature!r} is made from the raw {name!r}, which these rows may no longer have"
        if_raw = () if prepared is False else (" with ", _RAW)
        remedy = "pass the source's values", *if_raw, f", or rows that have {feature!r} with ", _PREPARED
        raise ArgumentError(self._refusal(problem, *remedy))

    def _refusal(self, problem: str, *remedy: str | Remedy) -> Message:
        return Message(f"{problem}: ", *([self.advice] if self.advice else remedy))

    def of_store(self, store: ColumnStore, prepared: bool | None) -> ColumnStore:
        batch, schema = batch_of(store), held_schema(store)
        if not (terms := _bound(self.expressions(schema, prepared), schema)):
            return store
        with batch.backend.activate():
            made = {name: term.compute(batch) for name, term in terms.items()}
        return ColumnStore(batch.adding(made), schema.adding({name: term.type for name, term in terms.items()}))

    def of_table(self, data: Any, names: Collection[str], prepared: bool | None) -> Any:
        """With the features made. `names` are all columns that the model reads."""
        if not self.recipes:
            return data
        present = column_names(data := readable_again(data))
        table = table_columns(data, [name for name in dict.fromkeys([*names, *self.types]) if name in present])
        settle(types := flat_types(table.schema, "the table"), reaches_of(table))
        schema = Schema(types).with_recipes(noted_recipes(table.schema))
        terms = _bound(self.expressions(schema, prepared, keeps_records=False), schema)
        read = table.select(list({name: None for term in terms.values() for name in term.reads}))
        chunks: dict[str, list[pa.Array]] = {name: [] for name in terms}
        for records in read.to_batches(_BATCH_ROWS):
            batch = batch_from_arrow(records, types, backend_for("cpu"), "the table")
            for name, term in terms.items():
                chunks[name].append(to_arrow(term.compute(batch)))
        for name, arrays in chunks.items():
            table = table.drop_columns([name] if name in types else [])
            table = table.append_column(name, pa.chunked_array(arrays, None if arrays else terms[name].type))
        return table

    def of_records(self, records: Sequence[Record], prepared: bool | None) -> Sequence[Record]:
        """Each value goes through the very terms that a column does, as a column of one row."""
        return [self._of_record(record, prepared) for record in records] if self.recipes else records

    def _of_record(self, record: Record, prepared: bool | None) -> Record:
        columns = {name: _single(name, record[name], type) for name, type in self.types.items() if name in record}
        features = tuple(name for name in self.recipes if name in record)
        terms = self._record_terms(features, tuple((name, each.type) for name, each in columns.items()), prepared)
        batch = Batch(backend_for("cpu"), 1, columns)
        return {**record, **{name: _value(term.compute(batch)) for name, term in terms.items()}}

    @cached_property
    def _record_terms(self) -> Any:
        @lru_cache(_KINDS_OF_RECORD)
        def terms(features: tuple[str, ...], types: Any, prepared: bool | None) -> dict[str, Term]:
            schema = Schema(dict.fromkeys(features, pa.null()) | dict(types))
            return _bound(self.expressions(schema, prepared, keeps_records=False), schema)

        return terms


def repeated(name: str, recipe: Recipe, found: pa.DataType) -> Expr:
    """An idempotent recipe on values that are to be stored. They must lose nothing to a narrower input's type."""
    made = value_type(_type_made_by(recipe))
    has_zone = {getattr(value_type(type), "tz", None) is not None for type in (found, made)}
    is_like_result = kind_of(found) == kind_of(made) and len(has_zone) == 1
    values = col(name) if is_like_result else _in_type(name, found, value_type(recipe.inputs[name]))
    return expression_of(recipe, {}, lambda *_: values)


def _type_made_by(recipe: Recipe) -> pa.DataType:
    return bind(expression_of(recipe, {}, lambda step, _: col(step.option)), Schema(recipe.inputs)).type


def _bound(expressions: Mapping[str, Expr], schema: Schema) -> dict[str, Term]:
    return {name: bind(expression, schema) for name, expression in expressions.items()}


def _are_of_a_kind(first: pa.DataType, second: pa.DataType) -> bool:
    return len(kinds := {kind_of(first), kind_of(second)}) == 1 or kinds == set(NUMBERS)


def _may_stand_for(name: str, theirs: Recipe, ours: Recipe) -> bool:
    """Of a feature with a new name: a constant, one that came from outside, or a join with a newer table."""
    if not ours.inputs or theirs.inputs.keys() <= {name}:
        return True
    return theirs.key != ours.key and _without_tables(theirs) == _without_tables(ours)


def _without_tables(recipe: Recipe) -> list[Any]:
    return [step[:2] if step[0] == "lookup" else step for step in recipe.to_dict()["steps"]]


def _has_values(schema: Schema, name: str) -> bool:
    return (
        name not in schema.bins or schema.has_raw(name) or schema.bins[name].tells_values(schema.lineage_of(name))
    )


def _in_type(name: str, found: pa.DataType, wanted: pa.DataType) -> Expr:
    """An input with the precision, unit and time zone that it had in training, which decide what is made of it."""
    found = value_type(found)
    kinds = kind_of(found), kind_of(wanted)
    if found == wanted:
        return col(name)
    if kinds[0] == "null":
        return col(name).fill_null(Expr("literal", (), (pa.scalar(None, wanted),)))
    if (kinds[0] in NUMBERS and kinds[1] == "float") or kinds == ("text", "instant"):
        return col(name).cast(wanted)
    if kinds == ("int", "int") and np.can_cast(storage_dtype(found), storage_dtype(wanted)):
        return col(name).cast(wanted)
    if kinds[0] != kinds[1] or kinds[0] not in TEMPORAL:
        return col(name)
    if pa.types.is_timestamp(wanted) and (getattr(found, "tz", None) is None) != (wanted.tz is None):
        raise ColumnTypeError(
            f"column {name!r} has type {found}, but had {wanted} in training: only one has a time zone, so "
            "give the column's times one, or take it away"
        )
    return col(name).cast(wanted)


def _single(name: str, value: Any, type: pa.DataType) -> Column:
    """A record's value as a column: of the input's type if that holds it, and else of its own."""
    host, kind = backend_for("cpu"), kind_of(type)
    if isinstance(value, np.number) and not isinstance(value, np.timedelta64):
        value = value.item()
    is_nan = isinstance(value, float | np.datetime64 | np.timedelta64) and value != value
    if value is None or is_nan or value.__class__.__name__ in ("NAType", "NaTType"):
        return Column.nulls(host, type, 1)
    if kind == "float" and isinstance(value, float):
        return Column(host, pa.float64(), np.array([value]))
    if kind == "text" and isinstance(value, str):
        return Column(host, type, np.zeros(1, np.int32), None, pa.array([value], pa.large_string()))
    if kind == "int" and isinstance(value, int | float):
        with suppress(OverflowError):
            if (values := np.array([int(value)]).astype(storage_dtype(type))).item() == value:
                return Column(host, type, values)
    scalar = as_scalar(value)
    if kind_of(own := admit(scalar.type)) == "nested":
        raise ColumnTypeError(
            f"a record has one value for each input, but {name!r} has several: "
            "pass a list of dicts, or pyarrow.table(columns)"
        )
    if kind_of(own) in TEMPORAL and scalar.is_valid:
        return Column(host, own, np.array([scalar.value], storage_dtype(own)))
    return single_column(scalar, own)


def _value(column: Column) -> Any:
    """That of a column of one row, as a record would hold it."""
    if column.valid is not None and not column.valid[0]:
        return None
    if column.labels is not None:
        return column.labels[int(column.values[0])].as_py()
    if kind_of(column.type) in TEMPORAL:
        return pa.scalar(column.values.item(), column.type)
    return column.values[0] if column.values.dtype in (np.float16, np.float32) else column.values.item()
