"""Fitted bins: for each feature, the rule that turns a value into a code, and its form in JSON."""

import base64
import hashlib
import json
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from coltile.errors import ColumnNotFoundError, DataError
from coltile.limits import MAX_BINS, MAX_COLUMNS, check_limit
from coltile.types.display import Displayed, Summary
from coltile.types.dtypes import (
    STRINGS,
    TEMPORAL,
    arrow_type,
    dictionary_type,
    kind_of,
    storage_dtype,
    time_unit,
    type_from_json,
    type_to_json,
)
from coltile.types.lineage import Fitted, Lineage, Recipe, recipes_from_json
from coltile.types.scalars import texts
from coltile.types.text import plural

VERSION = 2


def code_bits(num_codes: int) -> int:
    """The least of 4, 8, 16 and 32 bits that tells `num_codes` codes apart."""
    return 4 if num_codes <= 1 << 4 else 8 if num_codes <= 1 << 8 else 16 if num_codes <= 1 << 16 else 32


def code_dtype(num_codes: int) -> np.dtype[Any]:
    """The dtype of codes in memory, where 4-bit codes take a byte."""
    return np.dtype(np.uint8 if num_codes <= 1 << 8 else np.uint16 if num_codes <= 1 << 16 else np.uint32)


class Categories(NamedTuple):
    """Categories, held as `FeatureBins.points` are, and the code of each."""

    points: Any
    codes: Any


def joined_points(first: Any, second: Any) -> Any:
    return pa.concat_arrays([first, second]) if isinstance(first, pa.Array) else np.concatenate([first, second])


@dataclass(frozen=True, eq=False, repr=False)
class FeatureBins:
    """One feature's bins. Code 0 is missing.

    A numeric value x has code i + 1 where ``edges[i - 1] <= x < edges[i]``. Category i has code i + 1.
    """

    type: pa.DataType
    """The type of the values that the bins were fitted on."""
    categorical: bool
    points: Any
    """The edges or categories as a column holds them: an Arrow array of strings, or else a NumPy array."""
    zero_as_missing: bool = False
    values: Any = None
    """For a discrete feature, which got a bin for each fitted value, those values as a column holds them.

    They do not change any code, so bins that differ only in them are equal.
    """
    fitted: Fitted | None = None
    """None for bins that were read back, or that gave some categories no code."""
    extent: Any = None
    """The least and the greatest value that a numeric feature's edges were made from. They change no code."""
    extended: bool = False
    """Whether the categories need not be sorted: an append has added some, or they have an order of their own."""
    ordered: bool = False
    """Whether the categories rise with their codes, as those of an ordered pandas category do."""
    shared: Categories | None = None
    """After categories have been merged: those that have the code of one of `points`."""
    other: int = 0
    """The code of every category that is not listed. It may be one past the categories'."""

    def __post_init__(self) -> None:
        if isinstance(self.points, np.ndarray):
            self.points.flags.writeable = False

    @property
    def edges(self) -> Any:
        """A strictly increasing NumPy array in the column's type, or None for a categorical feature."""
        return None if self.categorical else self._as_numpy()

    @property
    def categories(self) -> Any:
        """The categories as a NumPy array, sorted unless `extended`, or None for a numeric feature."""
        return self._as_numpy() if self.categorical else None

    @property
    def groups(self) -> list[Any] | None:
        """For each of `categories`, all those that have its code. None for a numeric feature."""
        if not self.categorical:
            return None
        points, codes = self.listed
        order = np.argsort(codes, kind="stable")
        categories = replace(self, points=points).categories[order]
        starts = np.searchsorted(codes[order], np.arange(2, len(self.points) + 1))
        return np.split(categories, starts)[: len(self.points)]

    @property
    def listed(self) -> Categories:
        """Every category of a categorical feature that has a code by name."""
        own = Categories(self.points, np.arange(1, len(self.points) + 1))
        if self.shared is None:
            return own
        return Categories(
            joined_points(own.points, self.shared.points), np.concatenate([own.codes, self.shared.codes])
        )

    @property
    def nominal(self) -> bool:
        """Whether trees split it by sets of categories. An ordered one is a number to them: its position."""
        return self.categorical and not self.ordered

    @property
    def merges_categories(self) -> bool:
        """Whether some code other than 0 can stand for several categories."""
        return self.shared is not None or self.other > 0

    @property
    def unlisted_are_missing(self) -> bool:
        """Whether a value that the bins do not list gets the missing code."""
        return (self.categorical and not self.other) or kind_of(self.type) == "null"

    @property
    def lists_values(self) -> bool:
        """Whether the bins were made to give each value a code of its own."""
        return self.categorical or self.values is not None or self.saw_no_value

    @property
    def saw_no_value(self) -> bool:
        """Whether numeric bins have neither an edge nor a range, as when every fitted row was missing."""
        return not self.categorical and self.extent is None and not len(self.points)

    def tells_values(self, lineage: Lineage) -> bool:
        """Whether each code but the missing one stands for one known value, in a column of this lineage."""
        if self.categorical:
            return self.shared is None and (lineage.covered or not self.other)
        if self.values is None:
            return kind_of(self.type) == "null" or (self.saw_no_value and lineage.covered)
        has_both_booleans = kind_of(self.type) == "bool" and len(self.values) == 2 and not lineage.retyped
        return lineage.covered or has_both_booleans

    def hides_values(self, lineage: Lineage) -> bool:
        """Whether the missing code may stand for zeros or unlisted values too, in a column of this lineage."""
        return self.zero_as_missing or (self.unlisted_are_missing and not lineage.covered)

    @cached_property
    def digest(self) -> str:
        """The same for equal bins."""
        return hashlib.sha256(json.dumps(self._meaning()).encode()).hexdigest()[:16]

    def has_type_of_codes(self, type: pa.DataType) -> bool:
        """Whether a column that is not binned looks more like these codes than like their values."""
        return bool(type == arrow_type(self.dtype) != self.type)

    @property
    def value_type(self) -> pa.DataType:
        """The type of the values that the codes are read as."""
        return pa.dictionary(pa.int32(), self.type, ordered=True) if self.ordered else self.type

    @cached_property
    def group_names(self) -> list[str]:
        """For each code from 1 on of a categorical feature, all its categories as one text."""
        points, codes = self.listed
        if not isinstance(points, pa.Array):
            points = pa.array(points).view(self.type)
        groups: list[list[str]] = [[] for _ in range(self.num_codes)]
        for code, category in zip(codes, texts(points), strict=True):
            groups[code].append(str(category))
        groups[self.other].append("(other)")
        return [", ".join(group) for group in groups[1:]]

    @property
    def spellings(self) -> Categories:
        """`listed`, and for merged text each group's name too, which is how a table that left coltile has it."""
        listed = self.listed
        if self.shared is None or kind_of(self.type) != "text":
            return listed
        names = pa.array(self.group_names, listed.points.type)
        return Categories(
            joined_points(listed.points, names), np.append(listed.codes, np.arange(1, self.num_codes))
        )

    @cached_property
    def num_codes(self) -> int:
        """How many codes there are, the missing code included."""
        return max(len(self.points), self.other) + 1 if self.categorical else len(self.points) + 2

    @property
    def bits(self) -> int:
        return code_bits(self.num_codes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return code_dtype(self.num_codes)

    def extending(self, categories: Any) -> "FeatureBins":
        """With new categories, held as `points` are, whose codes follow all the old ones."""
        if not len(categories):
            return self
        check_limit("bins of one feature", len(self.points) + len(categories), MAX_BINS)
        return replace(self, points=joined_points(self.points, categories), fitted=None, extended=True)

    def extends(self, older: "FeatureBins") -> bool:
        """Whether these are the same bins, or the same with more categories."""
        if not (self.categorical and older.categorical):
            return self == older
        return replace(self, points=self.points[: len(older.points)]) == older

    def is_longer_than(self, older: "FeatureBins") -> bool:
        return len(self.points) > len(older.points) and self.extends(older)

    def fitted_alike(self, other: "FeatureBins") -> bool:
        """Whether equal bins also have the same fitted values and range, and so fold the same rows away."""
        return np.array_equal(self.values, other.values) and np.array_equal(self.extent, other.extent)

    def shown_edges(self) -> Any:
        """The edges for display: one on a float32 rounding boundary stands as the float32 that it rounds to."""
        if self.categorical or self.points.dtype != np.float64:
            return self.edges
        with np.errstate(over="ignore"):
            narrow = self.points.astype(np.float32)
            boundary = np.nextafter(self.points, -np.inf).astype(np.float32) < narrow
        return np.where(boundary & np.isfinite(narrow), narrow.astype(str).astype(np.float64) + 0.0, self.points)

    def _as_numpy(self) -> Any:
        kind = kind_of(self.type)
        if kind in STRINGS:
            return self.points.to_numpy(zero_copy_only=False)
        if kind in TEMPORAL:
            return self.points.astype(f"{'M' if kind == 'instant' else 'm'}8[{time_unit(self.type)}]")
        return self.points

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, FeatureBins) and self._meaning() == other._meaning())

    def _meaning(self) -> tuple[str, dict[str, Any]]:
        """Categories are the same whichever of Arrow's types for strings they came in."""
        kind = kind_of(self.type)
        return kind, (replace(self, type=pa.large_binary()) if kind in STRINGS else self)._rule()

    def __repr__(self) -> str:
        what = "categories" if self.categorical else "bins"
        return f"<{self.num_codes - 1:,} {what} of {self.type}, {self.bits} bits>"

    def preview(self) -> str:
        """The first few and the last of the edges or categories."""
        count = len(self.points)
        few = replace(
            self, points=self.points.take(np.arange(count) if count <= 4 else np.array([0, 1, 2, count - 1]))
        )
        if kind_of(self.type) in STRINGS:
            shown = list(map(str, texts(few.points)))
        else:
            shown = list(map(str, few.categories if self.categorical else few.shown_edges()))
        if count > 4:
            shown.insert(3, "…")
        return ", ".join(shown)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        arrays = {"values": self.values, "range": self.extent}
        known = {key: points_to_json(each, self.type) for key, each in arrays.items() if each is not None}
        return self._rule() | known | ({"extended": True} if self.extended else {})

    def _rule(self) -> dict[str, Any]:
        key, points = "categories" if self.categorical else "edges", points_to_json(self.points, self.type)
        rule = {"type": type_to_json(self.type), key: points, "zero_as_missing": self.zero_as_missing}
        if self.shared is not None:
            categories = points_to_json(self.shared.points, self.type)
            rule["shared"] = {"labels": categories, "codes": self.shared.codes.tolist()}
        return rule | ({"other": self.other} if self.other else {}) | ({"ordered": True} if self.ordered else {})

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "FeatureBins":
        """The inverse of `to_dict`. Raises a built-in error on anything that `to_dict` cannot have written."""
        type = type_from_json(record["type"])
        categorical = "categories" in record or kind_of(type) in STRINGS
        points = points_from_json(record["categories" if categorical else "edges"], type)
        extended = categorical and record.get("extended") is True
        if not (are_distinct if extended else are_rising)(points):
            raise ValueError("edges or categories are not strictly increasing")
        check_limit("bins of one feature", len(points), MAX_BINS)
        feature = cls(type, categorical, points, bool(record["zero_as_missing"]), extended=extended)
        if categorical:
            return replace(feature._merged_as(record), ordered=record.get("ordered") is True)
        values = fitted_values(record["values"], points) if "values" in record else None
        return replace(
            feature, values=values, extent=fitted_extent(record["range"], type) if "range" in record else None
        )

    def _merged_as(self, record: Mapping[str, Any]) -> "FeatureBins":
        feature = replace(self, other=operator.index(record.get("other", 0)))
        if not 0 <= feature.other <= len(self.points) + 1:
            raise ValueError("the code for other categories is out of range")
        if "shared" not in record:
            return feature
        categories = points_from_json(record["shared"]["labels"], self.type)
        codes = [operator.index(code) for code in record["shared"]["codes"]]
        if len(codes) != len(categories) or not all(0 < code <= len(self.points) for code in codes):
            raise ValueError("a merged category does not have a listed one's code")
        feature = replace(feature, shared=Categories(categories, np.array(codes, np.int64)))
        if not are_distinct(feature.listed.points):
            raise ValueError("a category has two codes")
        return feature


def check_categories(features: Mapping[str, FeatureBins]) -> None:
    """Refuse bins that JSON cannot hold."""
    for name, feature in features.items():
        if kind_of(feature.type) == "text":
            check_text(name, feature.listed.points)


class Bins(Displayed, Mapping[str, FeatureBins]):
    """The bins of several features, by column name."""

    def __init__(self, features: Mapping[str, FeatureBins], recipes: Mapping[str, Recipe] | None = None) -> None:
        """`recipes` says how the columns were made on which they were fitted."""
        self._features = dict(features)
        self._recipes = {n: each for n, each in (recipes or {}).items() if n in features}

    def __getitem__(self, name: str) -> FeatureBins:
        if name not in self._features:
            raise ColumnNotFoundError(f"there are no bins for column {name!r}")
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __or__(self, more: "Bins") -> "Bins":
        """The features of both. As with dicts, the right side wins where both have one."""
        if not isinstance(more, Bins):
            return NotImplemented
        kept = {name: each for name, each in self._recipes.items() if name not in more}
        return Bins(self._features | more._features, kept | more._recipes)

    def _summary(self) -> Summary:
        rows = (
            (name, f.type, "categorical" if f.categorical else "numeric", f.num_codes - 1, f.bits, f.preview())
            for name, f in self._features.items()
        )
        header = ("column", "type", "kind", "bins", "bits", "edges or categories")
        return Summary(f"Bins for {plural(len(self), 'column')}", header, rows, len(self))

    def to_json(self) -> str:
        """JSON text that `from_json` turns back into exactly these bins."""
        check_categories(self)
        features = [{"name": name, **feature.to_dict()} for name, feature in self._features.items()]
        for name, record in zip(self, features, strict=True):
            # Only such a column could be taken for the source's.
            if name in self._recipes and self._recipes[name].hides_input(name):
                record["preparation"] = self._recipes[name].to_dict()
        return json.dumps({"format": "coltile-bins", "version": VERSION, "features": features})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Bins":
        try:
            document = json.loads(text)
            if document["format"] != "coltile-bins":
                raise ValueError(f"its format is {document['format']!r}")
            if document["version"] not in range(1, VERSION + 1):
                raise ValueError(f"it has version {document['version']}, which needs a newer coltile")
            check_limit("features", len(document["features"]), MAX_COLUMNS)
            records = {record["name"]: record for record in document["features"]}
            features = {name: FeatureBins.from_dict(each) for name, each in records.items()}
            written = {name: each["preparation"] for name, each in records.items() if "preparation" in each}
            return cls(features, recipes_from_json(written))
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise DataError(f"cannot read this text as bins from Bins.to_json(): {error!r}") from error


def recipes_of(bins: Bins) -> dict[str, Recipe]:
    """The recipes of their features. It is no part of the public API."""
    return bins._recipes if isinstance(bins, Bins) else {}


def check_text(name: str, strings: pa.Array) -> None:
    """Refuse to write strings as text that could not be read back. Parquet's readers let it through."""
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid:
        raise DataError(
            f"column {name!r} has text that is not UTF-8: rewrite it as UTF-8 or as binary, or leave it out"
        ) from None


def points_to_json(points: Any, type: pa.DataType) -> Any:
    """Numbers go as bytes, since JSON has no infinities and no dependable 64-bit integers."""
    if kind_of(type) == "text":
        return points.to_pylist()
    if kind_of(type) == "binary":
        return [base64.b64encode(category).decode() for category in points.view(pa.large_binary()).to_pylist()]
    return base64.b64encode(points.tobytes()).decode()


def points_from_json(written: Any, type: pa.DataType) -> Any:
    if kind_of(type) not in STRINGS:
        return np.frombuffer(base64.b64decode(written, validate=True), storage_dtype(type))
    if not isinstance(written, list) or None in written:
        raise ValueError("the categories are not a list without nulls")
    categories = written if kind_of(type) == "text" else [base64.b64decode(each, validate=True) for each in written]
    return pa.array(categories, dictionary_type(type))


def are_rising(points: Any) -> bool:
    if isinstance(points, pa.Array):
        categories = points.to_pylist()
        return bool(categories == sorted(set(categories)))
    return bool((points[1:] > points[:-1]).all() and (points[:1] == points[:1]).all())


def are_distinct(points: Any) -> bool:
    return are_rising(points.sort() if isinstance(points, pa.Array) else np.sort(points))


def fitted_extent(text: str, type: pa.DataType) -> Any:
    extent = points_from_json(text, type)
    if len(extent) != 2 or not extent[0] <= extent[1]:
        raise ValueError("the fitted range is not two values in order")
    return extent


def fitted_values(text: str, edges: Any) -> Any:
    values = np.frombuffer(base64.b64decode(text, validate=True), edges.dtype)
    if len(values) != len(edges) + 1 or not ((values[:-1] < edges) & (edges <= values[1:])).all():
        raise ValueError("the fitted values are not one for each bin")
    return values
