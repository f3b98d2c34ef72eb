"""The names, types and bins of a table's columns."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from coltile.errors import LEAVE_OUT, ArgumentError, ColumnNotFoundError, ColumnTypeError, DataError, Message
from coltile.limits import MAX_COLUMNS, check_limit
from coltile.types.bins import Bins, FeatureBins
from coltile.types.display import Summary
from coltile.types.dtypes import STRINGS, admit, arrow_type, kind_of, value_type
from coltile.types.lineage import Lineage, Recipe
from coltile.types.scalars import comparable
from coltile.types.text import plural

_UNKNOWN = Lineage()


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Column names as a tuple without repeats. A lone string is one name."""
    found = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    for name in found:
        if not isinstance(name, str):
            raise ColumnTypeError(f"a column name must be a string, not {name!r}")
    if len(set(found)) < len(found):
        raise ArgumentError(f"column {Counter(found).most_common(1)[0][0]!r} is named more than once")
    return found


def joined_names(given: Iterable[str | Iterable[str]]) -> tuple[str, ...]:
    """From arguments that are each a name or a list of names."""
    return as_names([name for each in given for name in as_names(each)])


def require(name: str, known: Collection[str]) -> None:
    """Refuse an unknown column, naming the ones that may have been meant."""
    if not known:
        raise ColumnNotFoundError(f"no column {name!r}; there are no columns")
    if name not in known:
        close = difflib.get_close_matches(str(name), known)
        hint = "did you mean" if close else "the columns include"
        listed = ", ".join(map(repr, close or list(known)[:12]))
        raise ColumnNotFoundError(f"no column {name!r}; {hint} {listed}{'?' if close else ''}")


def require_flat(name: str, type: pa.DataType) -> None:
    if kind_of(type) == "nested":
        raise ColumnTypeError(
            Message(
                f"column {name!r} has type {type}, and coltile holds only flat types: leave it out with ", LEAVE_OUT
            )
        )


def _zoned(type: pa.DataType) -> bool:
    return getattr(value_type(type), "tz", None) is not None


@dataclass(frozen=True)
class Schema:
    """Columns in order. A binned column has the type of its codes."""

    types: Mapping[str, pa.DataType]
    bins: Mapping[str, FeatureBins] = field(default_factory=dict)
    lineage: Mapping[str, Lineage] = field(default_factory=dict, compare=False)
    """For the columns of which anything is known."""

    def __post_init__(self) -> None:
        check_limit("columns", len(self.types), MAX_COLUMNS)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.types)

    def type_of(self, name: str) -> pa.DataType:
        """The type of a column that is about to be used."""
        require(name, self.types)
        require_flat(name, self.types[name])
        return self.types[name]

    def bins_of(self, name: str) -> FeatureBins:
        require(name, self.types)
        if name not in self.bins:
            raise ColumnTypeError(f"column {name!r} is not binned: call bin() first")
        return self.bins[name]

    def lineage_of(self, name: str) -> Lineage:
        return self.lineage.get(name, _UNKNOWN)

    def raw_type_of(self, name: str) -> pa.DataType:
        """The type of a column's values, even if it is binned."""
        if name not in self.bins:
            return self.types[name]
        raw_type = self.lineage_of(name).raw_type
        return self.bins[name].type if raw_type is None else raw_type

    @property
    def recipes(self) -> dict[str, Recipe]:
        """The recipes of the columns that have one."""
        return {name: each.recipe for name, each in self.lineage.items() if each.recipe and name in self.types}

    def may_be_raw(self, recipes: Mapping[str, Recipe]) -> list[str]:
        """The columns that show no sign of the steps by which these records put others in their place."""
        own = self.recipes
        return [
            name
            for name, recipe in recipes.items()
            if name in self.types and recipe.hides_input(name)
            if name not in own or (own[name].keeps_scale and own[name].key != recipe.key)
        ]

    def recipe_or_input(self, name: str) -> Recipe:
        return self.lineage_of(name).recipe or Recipe.leaf("input", name, self.raw_type_of(name))

    def with_recipes(self, recipes: Mapping[str, Recipe | None]) -> "Schema":
        changed = {name: each for name, each in recipes.items() if each is not self.lineage_of(name).recipe}
        lineage = {name: replace(self.lineage_of(name), recipe=each) for name, each in changed.items()}
        return self.noting(lineage) if lineage else self

    def lineage_under(self, name: str, feature: FeatureBins | None) -> Lineage:
        """Of a column that goes beside others under bins which are equal to its own, or extend them."""
        known, own = self.lineage_of(name), self.bins.get(name)
        if own is None or feature is None:
            return known
        if own.categorical:
            return known.with_categories(len(own.points))
        # Equal bins can have been fitted on other values.
        return known if own.fitted_alike(feature) else replace(known, folded=None)

    def version_of(self, name: str) -> str:
        """A name for a column's values that changes when they do. A source's column has its own name."""
        return self.lineage_of(name).version or name

    def has_raw(self, name: str) -> bool:
        """Whether the plan still has the values of a column that it has binned."""
        return self.lineage_of(name).raw_type is not None

    def without_raw(self) -> "Schema":
        """Of rows that have been computed, and so have only the columns that can be seen."""
        return self.noting({n: replace(each, raw_type=None) for n, each in self.lineage.items() if self.has_raw(n)})

    def of_subset(self) -> "Schema":
        counted = {name: each.of_subset() for name, each in self.lineage.items() if each.folded}
        return self.noting(counted) if counted else self

    def can_respell(self, name: str, wanted: pa.DataType) -> bool:
        """Whether a column is a hive key of digits, which is text where `wanted` is integers or the reverse."""
        is_key = self.lineage_of(name).is_digit_key and name not in self.bins
        return is_key and {kind_of(self.types[name]), kind_of(wanted)} == {"int", "text"}

    def noting(self, lineage: Mapping[str, Lineage]) -> "Schema":
        return replace(self, lineage={**self.lineage, **lineage})

    def select(self, names: Collection[str]) -> "Schema":
        for name in names:
            require(name, self.types)
        bins = {name: self.bins[name] for name in names if name in self.bins}
        lineage = {name: self.lineage[name] for name in names if name in self.lineage}
        return Schema({name: self.types[name] for name in names}, bins, lineage)

    def adding(self, types: Mapping[str, pa.DataType]) -> "Schema":
        """With new plain columns at the end, or in the place of those of the same name."""
        bins = {name: feature for name, feature in self.bins.items() if name not in types}
        lineage = {name: known for name, known in self.lineage.items() if name not in types}
        return Schema({**self.types, **types}, bins, lineage)

    def unbinned(self, bins: Bins) -> dict[str, FeatureBins]:
        """Those of `bins` whose columns are raw, after checking that they fit them."""
        if not isinstance(bins, Bins):
            raise ColumnTypeError(f"bin() takes the Bins that fit_bins() returned, not {type(bins).__name__}")
        for name, feature in bins.items():
            found = self.type_of(name)
            if name in self.bins or self.can_respell(name, feature.type):
                continue
            if "null" not in (kind_of(found), kind_of(feature.type)) and not comparable(found, feature.type):
                raise ColumnTypeError(
                    f"column {name!r} has type {found}, but its bins were fitted on {feature.type}"
                )
            known, fitted_on = self.lineage_of(name), feature.fitted and feature.fitted.version
            if known.from_codes and known.was_feature and fitted_on != self.version_of(name):
                raise ColumnTypeError(
                    f"column {name!r} holds codes, which bins would take for values: leave out the call of codes()"
                )
            if known.told_by and known.told_by != feature.digest and fitted_on != self.version_of(name):
                raise ColumnTypeError(
                    f"column {name!r} comes from other bins, which left words or nulls in place of some of its "
                    "values: take it from the raw rows"
                )
            if kind_of(found) == kind_of(feature.type) == "instant" and _zoned(found) != _zoned(feature.type):
                raise ColumnTypeError(
                    f"column {name!r} has type {found}, but its bins were fitted on {feature.type}: "
                    "only one has a time zone, so give the column's times one, or take it away"
                )
        return {name: feature for name, feature in bins.items() if name not in self.bins}

    def binned(self, bins: Mapping[str, FeatureBins]) -> "Schema":
        types = {**self.types, **{name: arrow_type(feature.dtype) for name, feature in bins.items()}}
        merged = {**self.bins, **bins}
        return Schema(types, {name: merged[name] for name in types if name in merged}, self.lineage)

    def with_longer_bins(self, other: "Schema") -> "Schema":
        """With the other's bins wherever those extend its own."""
        shared = (name for name in self.bins if name in other.bins)
        return self.binned({n: other.bins[n] for n in shared if other.bins[n].is_longer_than(self.bins[n])})

    def coded(self, bins: Mapping[str, FeatureBins], ancestry: tuple[str, ...]) -> "Schema":
        """Once some raw columns have been binned. `ancestry` names the rows, as in `Plan`."""
        return self.binned(bins).noting({name: self._coded(name, each, ancestry) for name, each in bins.items()})

    def is_among_fitted(self, name: str, feature: FeatureBins, ancestry: tuple[str, ...]) -> bool:
        """Whether the bins were fitted on these rows of this column, or on more."""
        fitted = feature.fitted
        return fitted is not None and fitted[:2] == (ancestry[: len(fitted.ancestry)], self.version_of(name))

    def _coded(self, name: str, feature: FeatureBins, ancestry: tuple[str, ...]) -> Lineage:
        fitted, type, raw = feature.fitted, value_type(self.types[name]), self.lineage_of(name)
        covered = fitted is not None and fitted.stamps is None and self.is_among_fitted(name, feature, ancestry)
        kinds = {kind_of(type), kind_of(feature.type)}
        same_scale = type == feature.type or kinds == {"int"} or "null" in kinds or kinds <= set(STRINGS)
        return Lineage(
            folded={} if covered else None,
            late_from=len(feature.points) if feature.extended and not covered else None,
            retyped=not same_scale,
            draws=raw.draws,
            recipe=raw.recipe,
            raw_type=self.types[name],
            version=raw.version,
        )

    def recoded(self, bins: Mapping[str, FeatureBins]) -> "Schema":
        """Once a table has given some binned columns the codes of other bins."""
        return self.binned(bins).noting({name: self._recoded(name, each) for name, each in bins.items()})

    def _recoded(self, name: str, feature: FeatureBins) -> Lineage:
        old, known = self.bins[name], self.lineage_of(name)
        held = old.listed.points if old.categorical else old.values
        listed = feature.listed.points if feature.categorical else feature.values
        if not feature.lists_values:
            keeps_all = old.extent is not None and np.array_equal(old.extent, feature.extent)
        else:
            keeps_all = held is not None and listed is not None and set(held.tolist()) <= set(listed.tolist())
        has_gaps = known.late_from is not None and known.late_from < len(old.points)
        late_from = known.late_from if old.extends(feature) else 0 if has_gaps else len(feature.points)
        return replace(known, folded={} if known.covered and keeps_all else None, late_from=late_from)

    def summary(self, what: str, rows: int | None, place: str) -> Summary:
        """The display of a table that has this schema."""
        size = "an unknown number of rows" if rows is None else plural(rows, "row")
        lines = (
            (name, type, repr(self.bins[name])[1:-1] if name in self.bins else "")
            for name, type in self.types.items()
        )
        title = f"{what} of {size} and {plural(len(self.types), 'column')}, {place}"
        return Summary(title, ("column", "type", "bins"), lines, len(self.types))


def flat_types(schema: pa.Schema, origin: str) -> dict[str, pa.DataType]:
    """The types that an outside table's columns have in coltile."""
    check_limit(f"columns in {origin}", len(schema), MAX_COLUMNS)
    types: dict[str, pa.DataType] = {}
    try:
        names, _ = schema.names, list(map(_zoned, schema.types))
    except UnicodeDecodeError as error:
        raise DataError(f"{origin} is damaged: a column's name or time zone is not UTF-8") from error
    for name, type in zip(names, schema.types, strict=True):
        if name in types:
            raise DataError(f"{origin} has two columns named {name!r}: rename one")
        types[name] = admit(type)
    return types
